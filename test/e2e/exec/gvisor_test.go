//go:build e2e

package exec_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

func needGVisor(t *testing.T, program string) {
	t.Helper()
	if !suite.Long() || !suite.OnContainerd() {
		t.Skip("make test-long runs it, on containerd")
	}
	if _, err := suite.Node.Program(program); err != nil {
		suite.Missing(t, "gvisor", program+" is not on PATH")
	}
}

func wantSameUsage(ctx context.Context, t *testing.T, guard *suite.Operated, c *node.Container) {
	t.Helper()
	usage := func(via *node.Client) (workingSet, cpu float64) {
		stats, err := via.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{Filter: &runtimeapi.ContainerStatsFilter{Id: c.ID}})
		suite.Must(t, err)
		for _, s := range stats.GetStats() {
			workingSet += float64(s.GetMemory().GetWorkingSetBytes().GetValue())
			cpu += float64(s.GetCpu().GetUsageCoreNanoSeconds().GetValue())
		}
		return workingSet, cpu
	}
	near := func(got, want float64) bool { return want > 0 && math.Abs(got-want) < want/10 }
	suite.Eventually(t, waitTimeout, func() error {
		wantMemory, wantCPU := usage(suite.Node.Direct)
		if memory, cpu := usage(guard.Client); !near(memory, wantMemory) || !near(cpu, wantCPU) {
			return fmt.Errorf("criguard has %.0f bytes and %.0f ns, and the runtime %.0f and %.0f", memory, cpu, wantMemory, wantCPU)
		}
		return nil
	})
}

// awaitInSandbox waits until n processes of a sandbox, which the node cannot see, have a command line.
func awaitInSandbox(t *testing.T, c *node.Container, command string, n int) {
	t.Helper()
	const list = `for p in /proc/[0-9]*; do cat $p/cmdline; echo; done`
	suite.Eventually(t, waitTimeout, func() error {
		r := suite.Exec(t.Context(), suite.Node.Direct, c.ID, 0, "sh", "-c", list)
		commands := strings.ReplaceAll(string(r.Reply.GetStdout()), "\x00", " ")
		running := 0
		for line := range strings.Lines(commands) {
			if strings.TrimSpace(line) == command {
				running++
			}
		}
		if !r.Passed() || running != n {
			return fmt.Errorf("want %d of %q, got %s", n, command, r)
		}
		return nil
	})
}

func TestGVisor(t *testing.T) {
	needGVisor(t, "runsc")
	guard := suite.Operate(t, "{exec: {runner: resident}, stats: {budget: 0}}")
	ctx := suite.Context(t, time.Minute)
	c, err := suite.Node.RunPod(ctx, node.PodOptions{Handler: node.GVisor})
	suite.Must(t, err)
	// The shim for runc cannot stop a container of gVisor's, so the pod stays until the node ends.
	defer func() { suite.Must(t, syscall.Kill(c.Init, syscall.SIGKILL)) }()
	if r := suite.Exec(ctx, guard.Client, c.ID, 10, "sh", "-c", "dmesg"); !r.Passed() || !strings.Contains(string(r.Reply.GetStdout()), "gVisor") {
		t.Fatal(r)
	}
	// Under the shim for runc the runtime cannot kill in the sandbox, and answers when the command ends.
	overrun := fmt.Sprint("sleep ", 3*suite.Timeout().Seconds(), "; true")
	send := func(via *node.Client) suite.Result { return suite.Probe{Script: overrun}.Run(ctx, via, c) }
	direct, guarded := send(suite.Node.Direct), send(guard.Client)
	t.Logf("direct: %s\nguarded: %s", direct, guarded)
	if status.Code(direct.Err) != codes.DeadlineExceeded || direct.Answered.Sub(direct.Sent) < 3*suite.Timeout() {
		t.Error("want a late timeout directly")
	}
	wantUnseenTimeout(t, guarded)
	if r := suite.Exec(ctx, guard.Client, c.ID, int64(suite.Timeout().Seconds()), "sh", "-c", "sleep 5 & echo up"); !r.Passed() || string(r.Reply.GetStdout()) != "up\n" {
		t.Errorf("a command whose child holds its output: %s", r)
	}
	wantSameUsage(ctx, t, guard, c)
}

func TestGVisorUnderItsOwnShim(t *testing.T) {
	needGVisor(t, "containerd-shim-runsc-v1")
	guard := suite.Operate(t, "{exec: {runner: resident}, stats: {budget: 0}}")
	timeout := int64(suite.Timeout().Seconds())

	t.Run("a healthy probe", func(t *testing.T) {
		// The sandbox counts CPU time in ticks, so the app must use some.
		const app = "i=0; while [ $((i += 1)) -lt 100000 ]; do :; done; exec /bin/sleep 1000"
		c := suite.Pod(t, node.PodOptions{Handler: node.GVisorShim, Script: app})
		ctx := suite.Context(t, time.Minute)
		if r := suite.Exec(ctx, guard.Client, c.ID, 10, "sh", "-c", "dmesg"); !strings.Contains(string(r.Reply.GetStdout()), "gVisor") {
			t.Fatal(r)
		}
		for _, command := range [][]string{{"sh", "-c", "env; id; ulimit -a; echo err >&2; exit 7"}, {"no-such-program"}} {
			wantSameAnswer(t, suite.Exec(ctx, suite.Node.Direct, c.ID, 10, command...), suite.Exec(ctx, guard.Client, c.ID, 10, command...))
		}
		wantSameUsage(ctx, t, guard, c)
	})
	t.Run("a hung probe", func(t *testing.T) {
		c := suite.Pod(t, node.PodOptions{Handler: node.GVisorShim})
		wantUnseenTimeout(t, suite.Probe{Script: "exec /bin/sleep 301"}.Run(suite.Context(t, waitTimeout), guard.Client, c))
		awaitInSandbox(t, c, "/bin/sleep 301", 0)

		wantUnseenTimeout(t, suite.Probe{Script: heldByChild}.Run(suite.Context(t, waitTimeout), guard.Client, c))
		awaitInSandbox(t, c, "/bin/sleep 300", 1)
		wantNoAnswerDirectly(t, c, heldByChild)
		awaitInSandbox(t, c, "/bin/sleep 300", 2)
	})
	t.Run("a child holds the output", func(t *testing.T) {
		c := suite.Pod(t, node.PodOptions{Handler: node.GVisorShim})
		const script = "/bin/sleep 300 & echo up; exit 3"
		r := suite.Probe{Script: script}.Run(suite.Context(t, waitTimeout), guard.Client, c)
		if r.Reply.GetExitCode() != 3 || string(r.Reply.GetStdout()) != "up\n" {
			t.Error(r)
		}
		wantNoAnswerDirectly(t, c, script)
	})
	t.Run("leaks are bounded", func(t *testing.T) {
		c := suite.Pod(t, node.PodOptions{Handler: node.GVisorShim})
		stop := keepProbing(t, guard.Client, c)
		defer stop()
		time.Sleep(20 * suite.Timeout())
		awaitInSandbox(t, c, "/bin/sleep 300", 3)
	})
	t.Run("a crash", func(t *testing.T) {
		suite.NeedDaemon(t)
		c := suite.Pod(t, node.PodOptions{Handler: node.GVisorShim})
		if unguarded := guard.Status(t).GetUnguardedExecs(); len(unguarded) > 0 {
			t.Errorf("got %v", unguarded)
		}
		go suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 3*timeout, "/bin/sleep", "300")
		awaitInSandbox(t, c, "/bin/sleep 300", 1)
		guard.Process.Stop(syscall.SIGKILL)
		suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
		awaitInSandbox(t, c, "/bin/sleep 300", 0)
	})
}
