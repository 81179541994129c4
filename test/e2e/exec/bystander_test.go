//go:build e2e

package exec_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

func pids(processes []node.Proc) []int {
	var all []int
	for _, p := range processes {
		all = append(all, p.PID)
	}
	slices.Sort(all)
	return all
}

func TestTwinInTheApp(t *testing.T) {
	guard := suite.Brief(t)
	for name, mode := range map[string]node.PIDMode{"own PIDs": node.OwnPIDs, "host PIDs": node.HostPIDs} {
		t.Run(name, func(t *testing.T) {
			// One twin is older than the probe, and one younger, in a session of its own.
			script := hang.ChildHoldsStdout.Script
			c := suite.Pod(t, node.PodOptions{PIDs: mode, Script: fmt.Sprintf(
				"mkfifo /shared/go; sh -c %[1]q & read line </shared/go; setsid sh -c %[1]q & exec sleep 2147483647", script)})
			older := suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
			answered := make(chan suite.Result, 1)
			ctx := suite.Context(t, waitTimeout)
			go func() {
				answered <- suite.Exec(ctx, guard.Client, c.ID, int64(suite.Timeout().Seconds()), "sh", "-c", script)
			}()
			withProbe := suite.AwaitRunning(t, c, "/bin/sleep 300", 2)
			suite.Must(t, os.WriteFile(filepath.Join(c.Shared, "go"), []byte("\n"), 0))
			all := suite.AwaitRunning(t, c, "/bin/sleep 300", 3)
			want := slices.DeleteFunc(pids(all), func(pid int) bool { return pid != older[0].PID && slices.Contains(pids(withProbe), pid) })

			(<-answered).WantTimeout(t, timeouts.RanTooLong)
			suite.WantLeft(t, c, 4)
			if got := pids(suite.Running(c, "/bin/sleep 300")); !slices.Equal(got, want) {
				t.Errorf("want the app's %v alive, got %v", want, got)
			}
		})
	}
}

func TestProbeWritesToTheAppsLog(t *testing.T) {
	guard := suite.Brief(t)
	// The app's workers hold the same pipe, and nothing else ties them to the app.
	c := suite.Pod(t, node.PodOptions{Script: "while :; do (setsid /bin/sleep 301 &); echo >>/shared/forks; /bin/sleep 0.1; done"})
	// The second probe leaves a process that only descriptors can tell from a worker.
	for _, script := range []string{"exec sleep 300 >/proc/1/fd/1 2>&1", "(setsid /bin/sleep 300 &); exec sleep 300 >/proc/1/fd/1 2>&1"} {
		r := suite.Probe{Script: script}.Run(suite.Context(t, waitTimeout), guard.Client, c)
		r.WantTimeout(t, timeouts.RanTooLong)
		r.WantOnTime(t)
		suite.AwaitRunning(t, c, "sleep 300", 0)
		suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
	}
	suite.Eventually(t, 5*time.Second, func() error {
		forks, err := os.ReadFile(filepath.Join(c.Shared, "forks"))
		if alive := len(suite.Running(c, "/bin/sleep 301")); err != nil || alive < len(forks) || alive < 5 {
			return fmt.Errorf("the app forked %d workers, %d are alive (%w)", len(forks), alive, err)
		}
		return nil
	})
}

func TestSecondProbeWithTheSameCommand(t *testing.T) {
	guard, c := suite.Guard(t), suite.Pod(t, node.PodOptions{})
	seconds := int64(suite.Timeout().Seconds())
	script := fmt.Sprintf("/bin/sleep %d; echo ok", 2*seconds)
	timeoutOf := []int64{seconds, 10 * seconds, seconds, 0, 10 * seconds, seconds}
	results := make([]suite.Result, len(timeoutOf))
	var probes sync.WaitGroup
	ctx := suite.Context(t, waitTimeout)
	for i, timeout := range timeoutOf {
		probes.Go(func() { results[i] = suite.Exec(ctx, guard.Client, c.ID, timeout, "sh", "-c", script) })
	}
	probes.Wait()
	for i, r := range results {
		if timeoutOf[i] == seconds {
			r.WantTimeout(t, timeouts.RanTooLong)
		} else if !r.Passed() || string(r.Reply.GetStdout()) != "ok\n" || len(r.Reply.GetStderr()) > 0 {
			t.Errorf("the probe with timeout %d: %s", timeoutOf[i], r)
		}
	}
}

func TestKubectlExecsAlongside(t *testing.T) {
	guard, tests := suite.Brief(t), map[string]func(*testing.T){}
	for _, shape := range append(hang.SingleTies(), hang.ChildHoldsStdout) {
		c := suite.Pod(t, node.PodOptions{})
		tests[shape.Name] = func(t *testing.T) {
			t.Helper()
			ctx := suite.Context(t, waitTimeout)
			answered := make(chan suite.Result, 1)
			go func() { answered <- suite.Probe{Script: shape.Script}.Run(ctx, guard.Client, c) }()
			suite.AwaitRunning(t, c, "/bin/sleep 300", 1)

			script := fmt.Sprintf("/bin/sleep %.1f && echo ok", 1.5*suite.Timeout().Seconds())
			if out, err := suite.Stream(ctx, suite.Node.Direct, c.ID, "sh", "-c", script); err != nil || out != "ok\n" {
				t.Errorf("a kubectl exec was harmed: %q, %v", out, err)
			}
			r := <-answered
			r.WantTimeout(t, timeouts.RanTooLong)
			r.WantOnTime(t)
			suite.WantLeft(t, c, shape.Daemons)
			suite.WantZombies(t, c, shape.Adopted)
		}
	}
	suite.Together(t, tests)
}
