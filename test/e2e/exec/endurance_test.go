//go:build e2e

package exec_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	enduranceContainers = 4
	// These stand for the app's own child, for what one probe starts with its output open, and for what a hung one starts.
	appChild, heldApp, daemonApp = "/bin/sleep 86401", "/bin/sleep 86402", "/bin/sleep 86403"
	// These outlast the run, so that one that is leaked early still shows at the end. The second is in a session of its own.
	hungChild, detachedChild = "/bin/sleep 86400", "/bin/sleep 86404"
	// A call that takes this much longer than its timeout counts as lost.
	lostAfter = 20 * time.Second
	// calmShare is the end of the run in which criguard is not killed, so that a slow leak shows.
	calmShare = 0.5
)

// starts is a script that starts an app, unless that still runs. It is killed only by mistake.
func starts(name, app string) string {
	return fmt.Sprintf(`[ -d /proc/$(cat /shared/%[1]s 2>/dev/null || echo none) ] || { %[2]s & echo $! >/shared/%[1]s; echo >>/shared/starts; }`, name, app)
}

type endurance struct {
	t     *testing.T
	guard *suite.Operated
	// away counts each beginning and end of a disruption, so it is odd during one.
	away                        atomic.Int64
	passed, failed, hung, broke atomic.Int64
	// crashes counts those of criguard.
	crashes int
}

func (e *endurance) verdicts() int64 {
	return e.passed.Load() + e.failed.Load() + e.hung.Load()
}

func TestEndurance(t *testing.T) {
	count, err := strconv.ParseInt(os.Getenv("CRIGUARD_TEST_EXECS"), 10, 64)
	if err != nil {
		t.Skip("make endurance runs it")
	}
	runner := os.Getenv("CRIGUARD_TEST_RUNNER")
	e := &endurance{t: t, guard: suite.Operate(t, "exec: {runner: "+runner+"}")}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var callers sync.WaitGroup
	var containers []*node.Container
	for range enduranceContainers {
		c := suite.Pod(t, node.PodOptions{Script: appChild + " & exec sleep 2147483647"})
		containers = append(containers, c)
		for _, send := range []func(context.Context, *node.Container, int){e.quick, e.appStarting, e.hanging} {
			callers.Go(func() {
				for i := 0; ctx.Err() == nil; i++ {
					send(t.Context(), c, i)
				}
			})
		}
	}
	began := time.Now()
	memory := e.disrupt(count)
	stop()
	callers.Wait()
	// The runs that are finishing have until their callers would have given up.
	time.Sleep(lostAfter + 2*time.Second)

	t.Logf("%d execs in %s: %d passed, %d failed as they should, %d hung; %d more broke with criguard or the runtime",
		e.verdicts(), time.Since(began).Round(time.Second), e.passed.Load(), e.failed.Load(), e.hung.Load(), e.broke.Load())
	zombies := 0
	for _, c := range containers {
		e.wantOnlyApps(c, runner == "resident")
		zombies += len(c.Zombies())
	}
	// Now and then a disruption breaks a kill, and the probe's children go to a PID 1 that never reaps.
	disruptions := int(e.away.Load() / 2)
	if t.Logf("%d zombies", zombies); zombies > max(disruptions, 2*enduranceContainers) {
		t.Errorf("that is too many for %d disruptions", disruptions)
	}
	if resident := e.guard.Status(t).GetResidentRunner(); runner == "resident" {
		if t.Logf("since criguard's last start, the resident runner ran %d of %d", resident.GetRan(), resident.GetAsked()); 10*resident.GetRan() <= 9*resident.GetAsked() {
			t.Error("want nine in ten")
		}
	}
	early, late := slices.Max(memory[:len(memory)/2]), slices.Max(memory[len(memory)/2:])
	if t.Logf("criguard's last process had at most %.1f MiB in its first half, and %.1f in its second", early, late); late > 1.1*early {
		t.Error("want flat memory")
	}
}

// wantOnlyApps fails the test if an app has been killed, or a hung probe has left a process.
func (e *endurance) wantOnlyApps(c *node.Container, resident bool) {
	t := e.t
	if resident {
		// The next criguard does not know of a probe that began in the instant before a crash. Its runner kills only the main
		// process, as the runtime would, and stays for the child's output. One more stays for the app's, beside the one in use.
		left, runners := len(suite.Running(c, detachedChild))+len(suite.Running(c, hungChild)), len(suite.Running(c, suite.Runner))
		if t.Logf("%s has %d runners, and %d children of hung probes", c.PodName, runners, left); left > e.crashes || runners > left+2 {
			t.Errorf("that is too many for %d crashes", e.crashes)
		}
	} else {
		suite.AwaitRunning(t, c, hungChild, 0)
		suite.AwaitRunning(t, c, detachedChild, 0)
	}
	for _, app := range []string{appChild, heldApp, daemonApp} {
		suite.AwaitRunning(t, c, app, 1)
	}
	if starts, _ := os.ReadFile(c.Shared + "/starts"); len(starts) != 2 {
		t.Errorf("the two apps were started %d times", len(starts))
	}
}

// send returns nil for a call that a disruption has broken.
func (e *endurance) send(ctx context.Context, c *node.Container, timeout int64, script string) *suite.Result {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(timeout)*time.Second+lostAfter)
	defer cancel()
	before := e.away.Load()
	r := suite.Exec(ctx, e.guard.Client, c.ID, timeout, "sh", "-c", script)
	if r.Err != nil && status.Code(r.Err) != codes.DeadlineExceeded && (before%2 == 1 || e.away.Load() != before) {
		e.broke.Add(1)
		time.Sleep(50 * time.Millisecond)
		return nil
	}
	return &r
}

func (e *endurance) quick(ctx context.Context, c *node.Container, i int) {
	switch r := e.send(ctx, c, 10, fmt.Sprintf("echo %d; exit %d", i, i%7/6)); {
	case r == nil:
	case r.Err != nil || int(r.Reply.GetExitCode()) != i%7/6 || string(r.Reply.GetStdout()) != fmt.Sprintln(i):
		e.t.Errorf("exec %d: %s", i, r)
	case r.Passed():
		e.passed.Add(1)
	default:
		e.failed.Add(1)
	}
}

func (e *endurance) appStarting(ctx context.Context, c *node.Container, _ int) {
	if r := e.send(ctx, c, 5, starts("held", heldApp)); r != nil && r.Passed() {
		e.passed.Add(1)
	} else if r != nil {
		e.t.Errorf("a probe that starts the app: %s", r)
	}
	time.Sleep(50 * time.Millisecond)
}

func (e *endurance) hanging(ctx context.Context, c *node.Container, i int) {
	shapes := []string{hungChild + "; true", hungChild + " | cat", "setsid " + detachedChild + " & wait", "exec " + hungChild}
	r := e.send(ctx, c, 1, starts("daemon", "setsid "+daemonApp+" >/dev/null 2>&1")+"; "+shapes[i%len(shapes)])
	if r == nil {
		return
	}
	if timeout, ok := timeouts.FromError(r.Err); !ok || timeout.Reason() != timeouts.RanTooLong || r.Answered.Sub(r.Sent) < time.Second {
		e.t.Errorf("a probe that hangs: %s", r)
	}
	e.hung.Add(1)
}

// disrupt kills criguard or the runtime every 15 to 30 s, until there are enough verdicts. It
// returns the resident memory of criguard's last process, in MiB, from each second.
func (e *endurance) disrupt(count int64) (memory []float64) {
	random, runtimeKills := rand.New(rand.NewPCG(stressSeed, 0)), 0
	for next := 15; e.verdicts() < count && !e.t.Failed() || len(memory) < 2; next-- {
		time.Sleep(time.Second)
		if memory = append(memory, e.guard.Metric(e.t, "process_resident_memory_bytes")/(1<<20)); next > 0 {
			continue
		}
		next = 15 + random.IntN(15)
		e.away.Add(1)
		// They take turns, as five crashes of criguard within two minutes would switch its bypass on.
		if float64(e.verdicts()) < calmShare*float64(count) && e.crashes <= runtimeKills {
			suite.Must(e.t, e.guard.Crash(suite.Context(e.t, waitTimeout)))
			memory, e.crashes = nil, e.crashes+1
		} else {
			suite.Node.KillRuntime()
			suite.Must(e.t, suite.Node.StartRuntime(suite.Context(e.t, waitTimeout)))
			runtimeKills++
		}
		// Each connection takes a moment more.
		time.Sleep(time.Second)
		e.away.Add(1)
	}
	e.t.Logf("criguard was killed %d times, and the runtime %d", e.crashes, runtimeKills)
	return memory
}
