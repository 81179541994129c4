package execsync

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

const (
	// kubeletDelay is the longest delay of kubelet's probes.
	kubeletDelay = 2*time.Minute - startReserve
	// maxOpen is how many runs that have not ended put a probe over budget.
	maxOpen = 3
)

// leaveStuckStarts has each of n probes leave a start that does not return.
func leaveStuckStarts(w *world, n int) {
	w.script, w.settings.StartAllowance = stuck, new(time.Second)
	for range n {
		w.probe().wantTimeout(timeouts.NeverStarted).after(2 * time.Second)
	}
}

func TestBackPressureOfStuckStarts(t *testing.T) {
	inBubble(t, "delays the fourth call, and then runs it", func(w *world) {
		t := w.t
		leaveStuckStarts(w, maxOpen)
		time.AfterFunc(time.Minute, func() { want(t, "delayed by", w.probes.Execs()[0].DelayedBy, stuckRuntime) })
		delay := w.probe().wantTimeout(timeouts.NeverStarted).after(kubeletDelay + 2*time.Second).detail().GetDelay()
		want(t, "cause", delay.GetCause(), criguardv1.DelayCause_DELAY_CAUSE_STUCK_RUNTIME)
		want(t, "delays", w.probes.Totals().Delays[stuckRuntime], 1)

		w.script = passes
		w.send(time.Minute, w.encode("c1", 1, "another")).wantOutput("ok").after(passes.done)
		w.probe().wantOutput("ok").after(kubeletDelay + passes.done)
		w.probe().wantOutput("ok").after(passes.done)
	})
	inBubble(t, "leaves a caller with little time enough to run the command", func(w *world) {
		leaveStuckStarts(w, maxOpen)
		w.script = script{starts: 100 * ms, exits: time.Second, done: time.Second, stdout: "ok"}
		w.send(3*time.Second, w.encode("c1", 1, "check", "--password=secret")).wantOutput("ok").after(2 * time.Second)
	})
	for name, event := range map[string]func(*world){
		"the cause goes":     func(w *world) { _ = w.started()[maxOpen-1].Kill(context.Background()) },
		"an upgrade":         (*world).Leave,
		"the bypass goes on": func(w *world) { w.bypass.Store(true) },
	} {
		inBubble(t, "ends when "+name, func(w *world) {
			t := w.t
			leaveStuckStarts(w, maxOpen)
			w.script = passes
			time.AfterFunc(10*time.Second, func() { event(w) })
			if a := w.probe(); a.err != nil || a.took.Round(time.Second) != 10*time.Second {
				t.Errorf("got %v after %s", a.err, a.took)
			}
		})
	}
	inBubble(t, "gives no verdict to a caller that leaves", func(w *world) {
		t := w.t
		leaveStuckStarts(w, maxOpen)
		w.await(kubeletWaits, func(ctx context.Context) proxy.Reply {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(time.Second, cancel)
			return w.Handle(ctx, w.encode("c1", 1, "check", "--password=secret"), w.forward)
		}).wantCode(codes.Canceled)
		want(t, "timeouts", w.probes.Probes()[0].Timeouts, maxOpen)
		want(t, "in flight", w.probes.Totals().InFlight, 0)
	})
	inBubble(t, "counts the runs that have not ended, whatever came between them", func(w *world) {
		for range maxOpen - 1 {
			leaveStuckStarts(w, 1)
			w.script = passes
			w.probe().after(passes.done)
		}
		leaveStuckStarts(w, 1)
		w.script = passes
		w.probe().wantOutput("ok").after(kubeletDelay + passes.done)
	})
	inBubble(t, "takes its length from the caller's deadline", func(w *world) {
		const aksWaits = 15*time.Minute + time.Second
		leaveStuckStarts(w, maxOpen)
		w.script = passes
		w.send(aksWaits, w.encode("c1", 1, "check", "--password=secret")).wantOutput("ok").after(15*time.Minute - startReserve + passes.done)
	})
	inBubble(t, "never holds a hook", func(w *world) {
		w.script, w.settings.HookTimeout, w.settings.StartAllowance = stuck, time.Second, new(time.Second)
		for range 2 * maxOpen {
			w.hook().wantTimeout(timeouts.NeverStarted).after(2 * time.Second)
		}
	})
}
