package execsync

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

var unavailable = status.Error(codes.Unavailable, "the runtime is away")

func TestEndings(t *testing.T) {
	const crictlWaits = 3 * time.Second
	held := script{starts: 500 * ms, exits: 750 * ms, done: never, stdout: "ok"}
	withheld := script{starts: 500 * ms, exits: 750 * ms, done: never, silent: true}
	allowance := new(2 * time.Second)
	for name, test := range map[string]struct {
		script    script
		waits     time.Duration
		allowance *time.Duration
		// reason is empty if the caller gets the command's own result.
		reason       timeouts.Reason
		took, killed time.Duration
	}{
		"passes":                      {script: passes, took: 40 * ms},
		"fails":                       {script: script{exits: ms, done: ms, code: 3}, took: ms},
		"passes at the last moment":   {script: script{starts: 500 * ms, exits: 1549 * ms, done: 1549 * ms}, took: 1549 * ms},
		"passes after a slow start":   {script: script{starts: time.Minute, exits: time.Minute + 900*ms, done: time.Minute + 900*ms}, took: time.Minute + 900*ms},
		"hangs":                       {script: hangs, reason: timeouts.RanTooLong, took: 1550 * ms, killed: 1550 * ms},
		"starts within the allowance": {script: script{starts: 2500 * ms, exits: never, done: never}, allowance: allowance, reason: timeouts.RanTooLong, took: 3550 * ms, killed: 3550 * ms},
		"a child holds the output":    {script: held, took: 1550 * ms},
		"held, the caller in a hurry": {script: held, waits: time.Second, took: 950 * ms},
		"no result":                   {script: withheld, reason: timeouts.NoReply, took: 120750 * ms},
		"no result in the allowance":  {script: withheld, allowance: allowance, reason: timeouts.NoReply, took: 4500 * ms},
		"never starts, for kubelet":   {script: stuck, reason: timeouts.NeverStarted, took: 120750 * ms},
		"never starts, for crictl":    {script: stuck, waits: crictlWaits, reason: timeouts.NeverStarted, took: 2850 * ms},
		"not within the allowance":    {script: stuck, allowance: allowance, reason: timeouts.NeverStarted, took: 3 * time.Second},
		"containerd gives up on the shim": {
			script: script{starts: never, exits: never, done: 2 * time.Second, err: status.Error(codes.DeadlineExceeded, "")}, reason: timeouts.NeverStarted, took: 2 * time.Second,
		},
	} {
		inBubble(t, name, func(w *world) {
			t := w.t
			w.script, w.settings.StartAllowance = test.script, test.allowance
			if test.waits == 0 {
				test.waits = kubeletWaits
			}
			a := w.send(test.waits, w.encode("c1", 1, "check")).after(test.took)
			if test.reason != "" {
				a.wantTimeout(test.reason)
			} else {
				want(t, "exit status", a.wantOutput(test.script.stdout).GetExitCode(), test.script.code)
			}
			settle(time.Hour)
			p := w.started()[0]
			want(t, "killed after", time.Duration(p.killed.Load()), test.killed)
			want(t, "released", p.released.Load(), test.script.done != never || test.killed > 0)
			want(t, "calls to CRI", len(w.forwarded), 0)
			want(t, "in flight", w.probes.Totals().InFlight, 0)
		})
	}
}

func TestKillComesExactlyAtTheDeadline(t *testing.T) {
	inBubble(t, "seeded", func(w *world) {
		random := rand.New(rand.NewPCG(1, 1))
		for range 300 {
			timeout := time.Duration(1+random.IntN(30)) * time.Second
			w.script = script{starts: time.Duration(random.Int64N(int64(100 * time.Second))), exits: never, done: never}
			w.send(timeout+2*time.Minute, w.encode("c1", int64(timeout.Seconds()), "check")).wantTimeout(timeouts.RanTooLong).after(w.script.starts + timeout + grace)
		}
	})
}

func TestAfterTheCall(t *testing.T) {
	inBubble(t, "a command that starts after its answer is killed", func(w *world) {
		t := w.t
		w.script = script{starts: 4 * time.Second, exits: never, done: never}
		w.send(3*time.Second, w.encode("c1", 100, "check")).wantTimeout(timeouts.NeverStarted)
		p := w.started()[0]
		want(t, "the start is prevented", p.starting.Err(), context.Canceled)
		settle(1300 * ms)
		want(t, "killed", p.killed.Load() > 0, true)
	})
	for name, test := range map[string]struct {
		backstop       bool
		leaves, killed time.Duration
	}{
		"a caller that leaves ends the command, as on containerd": {false, 600 * ms, 600 * ms},
		"and one that starts only afterwards":                     {false, 490 * ms, 515 * ms},
		"but not where the runtime would let it run":              {true, 600 * ms, 300550 * ms},
	} {
		inBubble(t, name, func(w *world) {
			t := w.t
			w.script = hangs
			w.script.backstop = test.backstop
			w.await(time.Hour, func(ctx context.Context) proxy.Reply {
				ctx, cancel := context.WithCancel(ctx)
				time.AfterFunc(test.leaves, cancel)
				return w.Handle(ctx, w.encode("c1", 300, "check"), w.forward)
			}).wantCode(codes.Canceled).after(test.leaves)
			settle(time.Hour)
			want(t, "killed after", time.Duration(w.started()[0].killed.Load()), test.killed)
			want(t, "counted as a timeout", w.probes.Probes()[0].Timeouts == 1, test.backstop)
			want(t, "in flight", w.probes.Totals().InFlight, 0)
		})
	}
	for exits, killed := range map[time.Duration]time.Duration{never: 1550 * ms, time.Second: 0} {
		inBubble(t, "the runtime restarts", func(w *world) {
			t := w.t
			w.script = script{starts: 500 * ms, exits: exits, done: 700 * ms, err: unavailable, detached: true}
			w.probe().wantCode(codes.Unavailable).after(700 * ms)
			settle(time.Minute)
			want(t, "killed after", time.Duration(w.started()[0].killed.Load()), killed)
			want(t, "released", w.started()[0].released.Load(), true)
		})
	}
	inBubble(t, "after an upgrade a late start is left to the runtime's timer", func(w *world) {
		t := w.t
		w.script = script{starts: 4 * time.Second, exits: never, done: never, backstop: true}
		w.send(3*time.Second, w.encode("c1", 100, "check")).wantTimeout(timeouts.NeverStarted)
		w.Leave()
		w.Shutdown(t.Context())
		want(t, "killed", w.started()[0].killed.Load(), 0)
	})
	inBubble(t, "a shutdown leaves the command to the next criguard", func(w *world) {
		t := w.t
		w.script = script{exits: never, done: never}
		time.AfterFunc(500*ms, w.Leave)
		w.send(time.Second, w.encode("c1", 100, "check")).wantCode(codes.DeadlineExceeded)
		w.shutDown()
		want(t, "killed", w.started()[0].killed.Load(), 0)
		want(t, "released", w.started()[0].released.Load(), false)
	})
}

func TestBypassInFlight(t *testing.T) {
	inBubble(t, "an exec with no other timer keeps its deadline", func(w *world) {
		w.script = hangs
		time.AfterFunc(time.Second, func() { w.bypass.Store(true) })
		w.probe().wantTimeout(timeouts.RanTooLong).after(1550 * ms)
	})
	inBubble(t, "one that the runtime times is left to it", func(w *world) {
		w.script = script{exits: 3 * time.Second, done: 3 * time.Second, stdout: "ok", backstop: true}
		time.AfterFunc(time.Second, func() { w.bypass.Store(true) })
		w.probe().wantOutput("ok")
	})
}

func TestFallBackToCRI(t *testing.T) {
	const fellBack = "the runtime keeps the deadlines"
	unseen := func(process.Request) (process.Process, error) { return nil, process.ErrUnseen }
	inBubble(t, "a failure before the start", func(w *world) {
		t := w.t
		w.script = script{starts: never, exits: never, done: ms, err: fmt.Errorf("%w: no FIFO", process.ErrNotStarted)}
		w.probe().wantOutput("cri")
		settle(0)
		want(t, "timeouts given to CRI", fmt.Sprint(w.forwarded), "[1]")
		want(t, "released", w.started()[0].released.Load(), true)
	})
	inBubble(t, "not once the caller has its answer", func(w *world) {
		t := w.t
		w.script = script{starts: never, exits: never, done: 5 * time.Minute, err: process.ErrNotStarted}
		w.probe().wantTimeout(timeouts.NeverStarted)
		settle(time.Hour)
		want(t, "calls to CRI", len(w.forwarded), 0)
	})
	inBubble(t, "not once the start was asked for", func(w *world) {
		t := w.t
		w.script = script{starts: never, exits: ms, done: ms, err: status.Error(codes.Unknown, "no such program"), detached: true}
		w.probe().wantCode(codes.Unknown)
		settle(time.Hour)
		want(t, "calls to CRI", len(w.forwarded), 0)
	})
	for name, cri := range map[string]func(context.Context) proxy.Reply{
		"containerd": criAnswers(1100*ms, nil, status.Error(codes.DeadlineExceeded, "timeout 1s exceeded")),
		"CRI-O":      criAnswers(1100*ms, &runtimeapi.ExecSyncResponse{ExitCode: -1, Stderr: []byte("command timed out")}, nil),
	} {
		inBubble(t, "unseen processes keep the caller's timeout on "+name, func(w *world) {
			t := w.t
			w.run, w.cri = unseen, cri
			for range 3 {
				want(t, "kill", w.probe().wantTimeout(timeouts.RanTooLong).after(1100*ms).detail().GetKill(), criguardv1.Kill_KILL_LEFT_TO_RUNTIME)
			}
			want(t, "timeouts given to CRI", fmt.Sprint(w.forwarded), "[1 1 1]")
			want(t, "times logged", w.logs.FilterMessageSnippet(fellBack).Len(), 1)
		})
	}
	inBubble(t, "with minTimeout rounded up", func(w *world) {
		t := w.t
		w.run, w.settings.MinTimeout = unseen, 2500*ms
		w.probe().wantOutput("cri")
		want(t, "timeouts given to CRI", fmt.Sprint(w.forwarded), "[3]")
	})
	inBubble(t, "a field that criguard does not know", func(w *world) {
		t := w.t
		w.run = func(r process.Request) (process.Process, error) {
			want(t, "the runner's command", len(r.Command), 0)
			return unseen(r)
		}
		w.send(time.Minute, append(w.encode("c1", 1, "check"), 0x78, 1)).wantOutput("cri")
	})
}

// panicking is a process whose status cannot be read.
type panicking struct{ *fakeProcess }

func (panicking) Status() process.Status { panic("a bug") }

func TestPanicIsAnsweredAndLeavesNoCommand(t *testing.T) {
	inBubble(t, "in the runner", func(w *world) {
		t := w.t
		w.run = func(process.Request) (process.Process, error) { panic("a bug") }
		w.probe().wantCode(codes.Unknown)
		want(t, "in flight", w.probes.Totals().InFlight, 0)
	})
	inBubble(t, "at the deadline", func(w *world) {
		t := w.t
		p := newFakeProcess(t.Context(), hangs)
		w.run = func(process.Request) (process.Process, error) { return panicking{p}, nil }
		w.probe().wantCode(codes.Unknown)
		settle(0)
		want(t, "killed", p.killed.Load() > 0, true)
	})
}

func TestSettings(t *testing.T) {
	inBubble(t, "minTimeout", func(w *world) {
		w.script, w.settings.MinTimeout = hangs, 5*time.Second
		w.probe().wantTimeout(timeouts.RanTooLong).after(5550 * ms)
	})
	inBubble(t, "a hook has no deadline", func(w *world) {
		t := w.t
		w.cri = criAnswers(30*time.Minute, &runtimeapi.ExecSyncResponse{}, nil)
		w.hook().wantOutput("")
		want(t, "timeouts given to CRI", fmt.Sprint(w.forwarded), "[0]")
	})
	inBubble(t, "hookTimeout", func(w *world) {
		w.script, w.settings.HookTimeout = hangs, time.Minute
		w.hook().wantTimeout(timeouts.RanTooLong).after(time.Minute + 550*ms)
	})
	inBubble(t, "report as an exit code", func(w *world) {
		t := w.t
		w.script, w.settings.Report = hangs, config.AsExitCode
		a := w.probe().wantOutput("")
		want(t, "exit status", a.GetExitCode(), timeoutStatus)
		want(t, "a diagnosis", strings.HasPrefix(string(a.GetStderr()), `criguard: exec of "check"`), true)
	})
	inBubble(t, "arguments show only on request", func(w *world) {
		t := w.t
		w.script = hangs
		for _, show := range []bool{false, true} {
			w.boot(show)
			told := fmt.Sprint(w.probe().detail(), w.logs.All(), w.probes.Probes())
			want(t, "the argument shows", strings.Contains(told, "secret"), show)
		}
	})
}
