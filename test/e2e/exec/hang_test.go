//go:build e2e

package exec_test

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// waitTimeout is the caller's deadline where a test does not care about it.
const waitTimeout = 20 * time.Second

// stagger is the pause between one probe's start and sending the next, so that the node stays unloaded.
const stagger = 100 * time.Millisecond

// runShapes runs each shape in a container of its own, and checks its result.
func runShapes(t *testing.T, shapes []hang.Shape, pod node.PodOptions, shell string) {
	t.Helper()
	containers := make([]*node.Container, len(shapes))
	for i := range shapes {
		containers[i] = suite.Pod(t, pod)
	}
	// criguard starts last: it has seen none of these containers created.
	guard := suite.Brief(t)
	results := make([]suite.Result, len(shapes))
	var probes sync.WaitGroup
	for i, shape := range shapes {
		ctx := suite.Context(t, waitTimeout)
		probes.Go(func() {
			results[i] = suite.Probe{Script: shape.Script, Shell: shell}.Run(ctx, guard.Client, containers[i])
		})
		suite.Eventually(t, waitTimeout, func() error {
			if marks, _ := filepath.Glob(filepath.Join(containers[i].Shared, "started-*")); len(marks) == 0 {
				return fmt.Errorf("%s has not begun", shape.Name)
			}
			return nil
		})
		time.Sleep(node.Scale(stagger))
	}
	probes.Wait()

	for i, shape := range shapes {
		t.Run(shape.Name, func(t *testing.T) {
			e := results[i].WantTimeout(t, timeouts.RanTooLong)
			results[i].WantOnTime(t)
			if e.GetKill() == criguardv1.Kill_KILL_LEFT_TO_RUNTIME || e.GetProcessCount() == 0 {
				t.Errorf("criguard did not find the processes: %v", e)
			}
			suite.WantLeft(t, containers[i], shape.Daemons)
			suite.AwaitRunning(t, containers[i], "sleep 2147483647", 1)
			if pod.PIDs == node.OwnPIDs {
				suite.WantZombies(t, containers[i], shape.Adopted)
			}
		})
	}
}

func TestShapes(t *testing.T) {
	all := slices.Concat(hang.Shapes(), hang.SingleTies())
	variants := all
	if !suite.Long() {
		variants = append(hang.SingleTies(), hang.FullDaemon)
	}

	t.Run("own PID namespace", func(t *testing.T) { runShapes(t, all, node.PodOptions{}, "sh") })
	t.Run("host PID namespace", func(t *testing.T) { runShapes(t, variants, node.PodOptions{PIDs: node.HostPIDs}, "sh") })
	t.Run("pod PID namespace", func(t *testing.T) {
		skipWithoutInfraContainer(t)
		runShapes(t, variants, node.PodOptions{PIDs: node.PodPIDs}, "sh")
	})
	t.Run("terminal", func(t *testing.T) { runShapes(t, hang.Shapes()[:3], node.PodOptions{TTY: true}, "sh") })
	for _, shell := range []string{"bash", "dash"} {
		t.Run(shell, func(t *testing.T) {
			if _, err := exec.LookPath(shell); err != nil {
				suite.Missing(t, "shells", "the machine has no "+shell+" to put in the image")
			}
			runShapes(t, all, node.PodOptions{}, shell)
		})
	}
}

// skipWithoutInfraContainer skips where CRI-O cannot hold a pod's PID namespace.
func skipWithoutInfraContainer(t *testing.T) {
	t.Helper()
	if suite.OnContainerd() {
		return
	}
	c, err := suite.Node.RunPod(suite.Context(t, waitTimeout), node.PodOptions{PIDs: node.PodPIDs})
	if err != nil {
		t.Skipf("CRI-O cannot run an infra container here, which takes CAP_SYS_RESOURCE: %v", err)
	}
	suite.Must(t, c.Remove(t.Context()))
}

// TestControl shows that the runtime alone gets the common shapes wrong.
func TestControl(t *testing.T) {
	c := suite.Pod(t, node.PodOptions{})
	if suite.OnContainerd() {
		wait := 2500 * time.Millisecond
		r := suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(suite.Context(t, wait), suite.Node.Direct, c)
		if status.Code(r.Err) != codes.DeadlineExceeded || r.Answered.Sub(r.Sent) < node.Scale(wait)-time.Second/10 {
			t.Errorf("want silence until the caller's deadline, got %s", r)
		}
	} else {
		r := suite.Probe{Script: "setsid /bin/sleep 300 & wait"}.Run(suite.Context(t, waitTimeout), suite.Node.Direct, c)
		if r.Err != nil || r.Reply.GetExitCode() != -1 {
			t.Errorf("want exit -1, got %s", r)
		}
	}
	if len(suite.Running(c, "/bin/sleep 300")) != 1 {
		t.Errorf("want the child leaked, got %v", c.Others())
	}
}

func TestChildHoldsTheReply(t *testing.T) {
	guard := suite.Guard(t)
	// others is how many processes that hold no output each run leaves.
	run := func(script string, others int) func(*testing.T) {
		c, probe := suite.Pod(t, node.PodOptions{}), suite.Probe{Script: script}
		return func(t *testing.T) {
			t.Helper()
			for runs := 1; runs <= 2; runs++ {
				r := probe.Repeat(suite.Context(t, waitTimeout), guard.Client, c)
				if !r.Passed() || string(r.Reply.GetStdout()) != "ok\n" || r.Answered.Sub(r.Sent) > 2*suite.Timeout() {
					t.Fatalf("want exit 0 and ok by the deadline, got %s", r)
				}
				suite.WantLeft(t, c, runs*(others+1))
			}
		}
	}
	suite.Together(t, map[string]func(*testing.T){
		"in the session":       run(hang.HeldReply.Script, 0),
		"in a new session":     run("setsid /bin/sleep 300 & echo ok", 0),
		"beside a quiet child": run("/bin/sleep 301 >/dev/null 2>&1 & /bin/sleep 300 & echo ok", 1),
		"beside a logger":      run("/bin/sleep 301 >/proc/1/fd/1 2>&1 & setsid /bin/sleep 300 & echo ok", 1),
	})
}

// containerd's own way with held output is to wait that long, and then fail the call.
func TestDrainTimeoutChangesNothing(t *testing.T) {
	if !suite.OnContainerd() || suite.Node.Runtime() == node.SystemContainerd && strings.Contains(suite.Node.Version, "1.6.20") {
		t.Skip("the runtime has no drain_exec_sync_io_timeout")
	}
	suite.Must(t, suite.Node.ConfigureCRI(suite.Context(t, waitTimeout), `drain_exec_sync_io_timeout = "300ms"`))
	t.Cleanup(func() { suite.Must(t, suite.Node.ConfigureCRI(context.Background(), "")) })
	guard, c, held := suite.Brief(t), suite.Pod(t, node.PodOptions{}), suite.Probe{Script: hang.HeldReply.Script}
	control, direct := suite.Pod(t, node.PodOptions{}), make(chan suite.Result, 1)
	go func() { direct <- held.Repeat(suite.Context(t, 5*time.Second), suite.Node.Direct, control) }()
	for range 2 {
		if r := held.Repeat(suite.Context(t, waitTimeout), guard.Client, c); !r.Passed() || r.Answered.Sub(r.Sent) > 2*suite.Timeout() {
			t.Errorf("want exit 0 by the deadline, got %s", r)
		}
	}
	r := suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(suite.Context(t, waitTimeout), guard.Client, c)
	r.WantTimeout(t, timeouts.RanTooLong)
	r.WantOnTime(t)
	suite.WantLeft(t, c, 2)
	// The child's end ends containerd's wait to delete the exec.
	suite.Must(t, syscall.Kill(control.Others()[0].PID, syscall.SIGKILL))
	if r := <-direct; r.Err == nil || !strings.Contains(r.Err.Error(), "drain") {
		t.Errorf("the setting had no effect on the control: %s", r)
	}
}

func TestReplyInTimePassesUnchanged(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{})
	probe := suite.Probe{Script: "/bin/sleep 300 >/dev/null 2>&1 & echo out; echo err >&2; exit 3"}
	direct := probe.Run(suite.Context(t, waitTimeout), suite.Node.Direct, c)
	guarded := probe.Run(suite.Context(t, waitTimeout), guard.Client, c)
	if direct.Reply.GetExitCode() != 3 || guarded.Reply.String() != direct.Reply.String() {
		t.Errorf("direct: %s\nguarded: %s", direct, guarded)
	}
	// A later timeout must not take what they left running either.
	suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(suite.Context(t, waitTimeout), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
	suite.WantLeft(t, c, 2)
}

func TestScriptDoesNotGoOn(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{})
	script := "(/bin/sleep 300 || : >/shared/inner) || : >/shared/outer; : >/shared/next"
	suite.Probe{Script: script}.Run(suite.Context(t, waitTimeout), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
	suite.WantLeft(t, c, 0)
	r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 0, "sh", "-c", "echo /shared/*")
	for _, mark := range []string{"inner", "outer", "next"} {
		if !r.Passed() || strings.Contains(string(r.Reply.GetStdout()), mark) {
			t.Errorf("the statement %q ran: %s", mark, r)
		}
	}
}

func TestCallerGoesAway(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{})
	ctx, cancel := context.WithCancel(t.Context())
	answered := make(chan suite.Result, 1)
	go func() { answered <- suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(ctx, guard.Client, c) }()
	suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
	cancel()
	r := <-answered
	if status.Code(r.Err) != codes.Canceled {
		t.Fatalf("want Canceled, got %s", r)
	}
	time.Sleep(time.Until(r.Started.Add(suite.Timeout() + node.Scale(suite.Promptly))))
	if left := c.Others(); len(left) > 0 {
		t.Errorf("still running after the deadline: %v", left)
	}
}

func TestNoTimeoutMeansNoDeadline(t *testing.T) {
	guard, c := suite.Guard(t, "--start-allowance", "0s"), suite.Pod(t, node.PodOptions{})
	if r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 0, "sh", "-c", "/bin/sleep 1.5; echo done"); !r.Passed() {
		t.Error(r)
	}
}

func TestHeldReplyComesBeforeTheCallersDeadline(t *testing.T) {
	guard, c := suite.Guard(t), suite.Pod(t, node.PodOptions{})
	if r := suite.Exec(suite.Context(t, 2*time.Second), guard.Client, c.ID, 100, "sh", "-c", hang.HeldReply.Script); !r.Passed() {
		t.Error(r)
	}
}
