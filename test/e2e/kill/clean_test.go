//go:build e2e

package kill_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	waitTimeout = 20 * time.Second
	atOnce      = "exec: {kill: at-once, " + suite.BriefGrace + "}"
	clean       = "exec: {" + suite.BriefGrace + "}"
	// atTheDeadline is for a test in which no child may go on.
	atTheDeadline = "exec: {childGrace: 0}"
	// next is a statement that must never run.
	next = ": >/shared/next"
)

func wantNoNextStatement(t *testing.T, c *node.Container) {
	t.Helper()
	if _, err := os.Stat(filepath.Join(c.Shared, "next")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the next statement ran (%v)", err)
	}
}

// awaitEnd waits for a kill that may go on after its answer.
func awaitEnd(t *testing.T, c *node.Container) {
	t.Helper()
	suite.Eventually(t, 6*time.Second, func() error {
		if left := c.Others(); len(left) > 0 {
			return fmt.Errorf("still there: %v", left)
		}
		return nil
	})
}

// wantCounted compares criguard's count of zombies with want, which lists those that are not zero.
func wantCounted(t *testing.T, guard *suite.Operated, want map[string]uint64) {
	t.Helper()
	suite.Eventually(t, time.Second, func() error {
		got := guard.Status(t).GetKills().GetZombies()
		for _, cause := range []string{"adopted", "fallback", "at_once"} {
			if n, ok := got[cause]; !ok || n != want[cause] {
				return fmt.Errorf("want the zombies %v counted, got %v", want, got)
			}
		}
		return nil
	})
}

// timeOut sends a script that must be answered on time, and end wholly.
func timeOut(t *testing.T, guard *suite.Operated, c *node.Container, script string) {
	t.Helper()
	r := suite.Probe{Script: script}.Run(suite.Context(t, waitTimeout), guard.Client, c)
	r.WantTimeout(t, timeouts.RanTooLong)
	r.WantOnTime(t)
	awaitEnd(t, c)
	wantNoNextStatement(t, c)
}

func TestCleanAgainstAtOnce(t *testing.T) {
	script := "(/bin/sleep 300 || " + next + ") | cat || kill 1; " + next
	for config, want := range map[string]map[string]uint64{clean: {}, atOnce: {"at_once": 3}} {
		guard := suite.Operate(t, config)
		// This PID 1 would take note of the kill.
		c := suite.Pod(t, node.PodOptions{Script: "trap '" + next + "' TERM; mkfifo /shared/never; while :; do read line </shared/never; done"})
		timeOut(t, guard, c, script)
		wantCounted(t, guard, want)
		guard.WantMetrics(t, map[string]float64{`criguard_zombies_total{cause="at_once"}`: float64(want["at_once"])})

		c = suite.Pod(t, node.PodOptions{})
		timeOut(t, guard, c, script)
		// A parent that has been sent SIGKILL may still reap a child on its way out.
		if zombies := c.Zombies(); (len(zombies) > 0) != (config == atOnce) {
			t.Errorf("%q left the zombies %v", config, zombies)
		}
		if inUse := guard.Status(t).GetKills().GetClean(); inUse != (config == clean) {
			t.Errorf("%q: status says that clean kills are in use: %t", config, inUse)
		}
	}
}

// exitStatus returns a zombie's status as wait(2) would.
func exitStatus(t *testing.T, p node.Proc) string {
	t.Helper()
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID))
	suite.Must(t, err)
	fields := strings.Fields(string(stat))
	return fields[len(fields)-1]
}

func wantExitOne(t *testing.T, c *node.Container, zombies int) {
	t.Helper()
	suite.WantZombies(t, c, zombies)
	for _, z := range c.Zombies() {
		if got := exitStatus(t, z); got != "256" {
			t.Errorf("want exit 1, got the wait status %s", got)
		}
	}
}

func TestAdoptedProcessesExitWithOne(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{})
	// The adopted shell has a child of its own, which it is made to reap.
	timeOut(t, guard, c, "( (/bin/sleep 300; "+next+") & ); exec sleep 300")
	wantExitOne(t, c, 1)
	wantCounted(t, guard, map[string]uint64{"adopted": 1})

	if suite.OnContainerd() {
		const spared = 8
		var runs sync.WaitGroup
		for range spared + 1 {
			runs.Go(func() {
				if r := (suite.Probe{Script: hang.HeldReply.Script}).Repeat(suite.Context(t, waitTimeout), guard.Client, c); !r.Passed() {
					t.Error(r)
				}
			})
		}
		runs.Wait()
		suite.WantLeft(t, c, spared)
		wantExitOne(t, c, 2)
		wantCounted(t, guard, map[string]uint64{"adopted": 2})
	}
}

func TestPidLimit(t *testing.T) {
	const limit = 30
	// run returns how many of the probes timed out before one could not run.
	run := func(t *testing.T, config string, probes int) (timedOut int) {
		t.Helper()
		guard, c := suite.Operate(t, config), suite.Pod(t, node.PodOptions{})
		suite.Must(t, c.LimitPIDs(limit))
		for ; timedOut < probes; timedOut++ {
			r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 0, "sh", "-c", "/bin/sleep 300 | cat | cat; true")
			if _, ok := timeouts.FromError(r.Err); !ok {
				break
			}
			awaitEnd(t, c)
		}
		t.Logf("%d timeouts, %d zombies", timedOut, len(c.Zombies()))
		return timedOut
	}
	// A ceiling can be shorter than a probe's timeout, which counts in seconds.
	ceiling := node.Scale(100 * time.Millisecond)
	if probes := suite.Count(15, 500); run(t, fmt.Sprintf("exec: {hookTimeout: %s, childGrace: 0}", ceiling), probes) != probes {
		t.Error("the container ran out of pids")
	}
	if n := run(t, fmt.Sprintf("exec: {hookTimeout: %s, childGrace: 0, kill: at-once}", ceiling), limit); n == 0 || n == limit {
		t.Error("the control did not run out of pids")
	}
}

func TestThrottledContainer(t *testing.T) {
	guard := suite.Brief(t)
	c := suite.Pod(t, node.PodOptions{
		Script: "while :; do :; done", Resources: &runtimeapi.LinuxContainerResources{CpuPeriod: 100_000, CpuQuota: 20_000},
	})
	r := suite.Probe{Script: "(while :; do :; done) | (/bin/sleep 300; " + next + "); " + next}.Run(suite.Context(t, time.Minute), guard.Client, c)
	if d := r.WantTimeout(t, timeouts.RanTooLong); d.GetThrottled().AsDuration() == 0 || d.GetRan().AsDuration() > suite.Timeout()+node.Scale(suite.Promptly) {
		t.Errorf("want a throttled probe answered on time, got %v", d)
	}
	awaitEnd(t, c)
	wantNoNextStatement(t, c)
	wantCounted(t, guard, nil)
}

// A process that is to exit cleanly must run for a moment. One that only waits for a CPU gets no SIGKILL.
func TestStarvedContainer(t *testing.T) {
	guard := suite.Operate(t, atTheDeadline)
	ctx := suite.Context(t, 2*time.Minute)
	c := suite.Pod(t, node.PodOptions{Script: "for i in 1 2 3 4; do (while :; do :; done) & done; exec /bin/sleep 1000"})
	setQuota := func(microseconds int64) {
		resources := &runtimeapi.LinuxContainerResources{CpuPeriod: 1_000_000, CpuQuota: microseconds}
		_, err := suite.Node.Direct.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{ContainerId: c.ID, Linux: resources})
		suite.Must(t, err)
	}
	answered := make(chan suite.Result, 1)
	go func() {
		timeout := 2 * int64(suite.Timeout().Seconds())
		answered <- suite.Exec(ctx, guard.Client, c.ID, timeout, "sh", "-c", "/bin/sleep 300 | cat; "+next)
	}()
	suite.AwaitRunning(t, c, "cat", 1)
	// The app's loops get all of the quota before this process gets any.
	sleep := suite.AwaitRunning(t, c, "/bin/sleep 300", 1)[0]
	suite.Must(t, unix.SchedSetAttr(sleep.PID, &unix.SchedAttr{Policy: unix.SCHED_IDLE}, 0))
	setQuota(1000)
	(<-answered).WantTimeout(t, timeouts.RanTooLong)
	// This is longer than a kill may stall.
	time.Sleep(5 * time.Second)
	if left := c.Others(); !slices.ContainsFunc(left, func(p node.Proc) bool { return strings.HasSuffix(p.Command, next) }) {
		t.Errorf("want the main process still held, got %v", left)
	}
	setQuota(1_000_000)

	suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
	suite.AwaitRunning(t, c, "cat", 0)
	suite.WantZombies(t, c, 0)
	wantNoNextStatement(t, c)
	wantCounted(t, guard, nil)
}
