//go:build e2e

package restart_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/criguard/criguard/shim"
	"github.com/criguard/criguard/shim/state"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const child = "/bin/sleep 300"

// awaitExecs waits until criguard has stored that many execs for a successor.
func awaitExecs(t *testing.T, guard *suite.Operated, n int) {
	t.Helper()
	if !suite.OnContainerd() {
		awaitRecords(t, guard, "exec", n)
		return
	}
	suite.Eventually(t, waitTimeout, func() error {
		if found, _ := os.ReadDir(guard.Socket + ".execs"); len(found) != n {
			return fmt.Errorf("want %d execs, got %v", n, found)
		}
		return nil
	})
}

func restartRuntime(t *testing.T, _ *suite.Operated) {
	t.Helper()
	suite.Node.KillRuntime()
	suite.Must(t, suite.Node.StartRuntime(suite.Context(t, waitTimeout)))
}

func TestOnlyHungProbesEndAfterACrash(t *testing.T) {
	for name, interrupt := range map[string]func(*testing.T, *suite.Operated){"of criguard": crash, "of the runtime": restartRuntime} {
		t.Run(name, func(t *testing.T) {
			guard := suite.Brief(t)
			ctx := suite.Context(t, waitTimeout)
			scripts := []string{child + "; true", child + " >/dev/null 2>&1; true", "setsid " + child + " & wait"}
			// Each probe has a twin in the app.
			twins := map[*node.Container][]node.Proc{}
			var pods []*node.Container
			for range scripts {
				c := suite.Pod(t, node.PodOptions{Script: child + " & exec sleep 2147483647"})
				pods, twins[c] = append(pods, c), suite.AwaitRunning(t, c, child, 1)
			}
			control, starter := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})

			timeout := 3 * suite.Timeout()
			send := func(ctx context.Context, via *node.Client, c *node.Container, script string, children int) {
				go suite.Exec(ctx, via, c.ID, int64(timeout.Seconds()), "sh", "-c", script)
				suite.AwaitRunning(t, c, child, children)
			}
			direct, cancel := context.WithCancel(ctx)
			defer cancel()
			send(direct, suite.Node.Direct, control, scripts[2], 1)
			for i, c := range pods {
				send(ctx, guard.Client, c, scripts[i], 2)
			}
			// This one starts the app, and passes while nobody waits for it.
			send(ctx, guard.Client, starter, fmt.Sprintf("%s >/dev/null 2>&1 & /bin/sleep %.1f", child, timeout.Seconds()/3), 1)
			deadline := time.Now().Add(timeout)
			cancel()
			interrupt(t, guard)

			awaitExecs(t, guard, 0)
			time.Sleep(time.Until(deadline.Add(node.Scale(suite.Promptly))))
			for i, c := range pods {
				if left := c.Others(); len(left) != 1 || left[0].PID != twins[c][0].PID {
					t.Errorf("%s: want %v left, got %v", scripts[i], twins[c], left)
				}
			}
			suite.WantLeft(t, starter, 1)
			suite.AwaitRunning(t, control, child, 1)
		})
	}
}

// The call breaks while the runtime starts the command.
func TestProbeThatWasStarting(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{Slow: true})
	suite.Must(t, c.DelayExecs(suite.Timeout()/2))
	interrupts := []func(*testing.T, *suite.Operated){crash}
	if suite.OnContainerd() {
		interrupts = append(interrupts, restartRuntime)
	}
	for _, interrupt := range interrupts {
		go hung.Run(suite.Context(t, waitTimeout), guard.Client, c)
		awaitExecs(t, guard, 1)
		time.Sleep(suite.Timeout() / 4)
		interrupt(t, guard)
		awaitExecs(t, guard, 0)
		suite.WantLeft(t, c, 0)
	}
	if marks, _ := filepath.Glob(filepath.Join(c.Shared, "started-*")); len(marks) == 0 {
		t.Error("no command has started")
	}
}

// A criguard that forwarded its execs to containerd has left a record of one.
// containerd killed the leader when that call broke.
func TestForwardedExecInTheJournal(t *testing.T) {
	if !suite.OnContainerd() {
		t.Skip("on CRI-O every exec is forwarded")
	}
	suite.NeedDaemon(t)
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{})
	guard.Process.Stop(syscall.SIGTERM)
	call, cancel := context.WithCancel(t.Context())
	defer cancel()
	go suite.Exec(call, suite.Node.Direct, c.ID, 6, "sh", "-c", "/bin/sleep 301 >/dev/null 2>&1 & "+child+"; true")
	leader, err := procfs.NewProc(suite.AwaitRunning(t, c, child, 1)[0].Parent)
	suite.Must(t, err)
	stat, err := leader.Stat()
	suite.Must(t, err)
	// containerd does this when the call breaks, but only if it has heard of the start by then.
	suite.Must(t, syscall.Kill(leader.PID, syscall.SIGKILL))
	cancel()
	suite.WantLeft(t, c, 2)

	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	suite.Must(t, err)
	// This is the stored format, which must not change. Its times are in ticks.
	record := fmt.Sprintf("exec,_%s,%d,1,7,%d,_%s,%d,_%s,%d,%d,false", strings.Split(string(boot), "-")[0], guard.Process.PID(),
		stat.Starttime+100, c.ID, stat.Starttime, strings.Repeat("e", 64), leader.PID, stat.Starttime+1)
	suite.Must(t, os.WriteFile(filepath.Join(journal(guard), record), nil, 0o600))
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	suite.AwaitLog(t, waitTimeout, guard.Process, "whose call broke")
	awaitRecords(t, guard, "exec", 0)
	suite.WantLeft(t, c, 1)
	suite.AwaitRunning(t, c, "/bin/sleep 301", 1)
}

func TestUninstallEndsTheExecsThatAreLeft(t *testing.T) {
	if !suite.OnContainerd() {
		t.Skip("CRI-O has a timer for every exec")
	}
	suite.NeedDaemon(t)
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{})
	go suite.Exec(t.Context(), guard.Client, c.ID, 100, strings.Fields(child)...)
	suite.AwaitRunning(t, c, child, 1)
	guard.Process.Stop(syscall.SIGKILL)
	suite.WantLeft(t, c, 1)
	suite.Must(t, shim.AbandonExecs(suite.Context(t, waitTimeout), shim.Options{Listen: guard.Socket, StateDir: state.Dir(guard.StateDir)}))
	suite.WantLeft(t, c, 0)
	awaitExecs(t, guard, 0)
}
