package execsync

import (
	"context"
	"os"
	osexec "os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"google.golang.org/grpc/codes"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

// kubeletDelay is the longest delay of kubelet's probes.
const kubeletDelay = 2*time.Minute - startReserve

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
		leaveStuckStarts(w, streakLength)
		time.AfterFunc(time.Minute, func() { want(t, "delayed by", w.Execs()[0].DelayedBy, StuckRuntime) })
		delay := w.probe().wantTimeout(timeouts.NeverStarted).after(kubeletDelay + 2*time.Second).detail().GetDelay()
		want(t, "cause", delay.GetCause(), criguardv1.DelayCause_DELAY_CAUSE_STUCK_RUNTIME)
		want(t, "delays", w.Totals().Delays[StuckRuntime], 1)

		w.script = passes
		w.send(time.Minute, w.encode("c1", 1, "another")).wantOutput("ok").after(passes.done)
		w.probe().wantOutput("ok").after(kubeletDelay + passes.done)
		w.probe().wantOutput("ok").after(passes.done)
	})
	inBubble(t, "leaves a caller with little time enough to run the command", func(w *world) {
		leaveStuckStarts(w, streakLength)
		w.script = script{starts: 100 * ms, exits: time.Second, done: time.Second, stdout: "ok"}
		w.send(3*time.Second, w.encode("c1", 1, "check", "--password=secret")).wantOutput("ok").after(2 * time.Second)
	})
	for name, event := range map[string]func(*world){
		"the cause goes":     func(w *world) { _ = w.started()[0].Kill(context.Background()) },
		"an upgrade":         (*world).HandOver,
		"the bypass goes on": func(w *world) { w.bypass.Store(true) },
	} {
		inBubble(t, "ends when "+name, func(w *world) {
			t := w.t
			leaveStuckStarts(w, streakLength)
			w.script = passes
			time.AfterFunc(10*time.Second, func() { event(w) })
			if a := w.probe(); a.err != nil || a.took.Round(time.Second) != 10*time.Second {
				t.Errorf("got %v after %s", a.err, a.took)
			}
		})
	}
	inBubble(t, "gives no verdict to a caller that leaves", func(w *world) {
		t := w.t
		leaveStuckStarts(w, streakLength)
		w.await(kubeletWaits, func(ctx context.Context) proxy.Reply {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(time.Second, cancel)
			return w.Handle(ctx, w.encode("c1", 1, "check", "--password=secret"), w.forward)
		}).wantCode(codes.Canceled)
		want(t, "timeouts", w.Probes()[0].Timeouts, streakLength)
		want(t, "in flight", w.Totals().InFlight, 0)
	})
	inBubble(t, "needs three runs in a row", func(w *world) {
		for range 3 {
			leaveStuckStarts(w, streakLength-1)
			w.script = passes
			w.probe().after(passes.done)
		}
	})
}

// zombie returns a child that has exited, and the function that reaps it.
func zombie(t *testing.T) (proc.ID, func()) {
	t.Helper()
	cmd := osexec.CommandContext(context.Background(), "true")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	reap := sync.OnceFunc(func() { _ = cmd.Wait() })
	t.Cleanup(reap)
	p, err := proc.Read(cmd.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	return p.ID, reap
}

func TestBackPressureOfZombies(t *testing.T) {
	inBubble(t, "begins at a tenth of the pid limit", func(w *world) {
		t := w.t
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "pids.max"), []byte("20\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		w.host = &index.Host{PodMeter: cgroup.Mounts{&mountinfo.Info{FSType: "cgroup2", Root: "/", Mountpoint: dir}}.Meter("/")}
		want(t, "the budget with no limit", zombieBudget(&index.Host{}), maxZombies)
		var reap func()
		for range 2 {
			w.probe().after(passes.done)
			var id proc.ID
			id, reap = zombie(t)
			recent := w.registry.containers["c1"].probes[0].recentResidue()
			recent[len(recent)-1].add(Zombies, []proc.ID{id})
			w.registry.zombiesOf(w.container("c1")).add([]proc.ID{id})
		}
		w.send(time.Minute, w.encode("c1", 1, "another")).after(passes.done)
		time.AfterFunc(time.Minute-ms, reap)
		w.probe().wantOutput("ok").after(time.Minute + passes.done)
		want(t, "delays", w.Totals().Delays[Zombies], 1)
	})
}
