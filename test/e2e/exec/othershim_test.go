//go:build e2e

package exec_test

import (
	"context"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const heldByChild = "/bin/sleep 300; true"

func underOtherShim(t *testing.T) *node.Container {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("CRI-O has no shims")
	}
	return suite.Pod(t, node.PodOptions{Handler: node.OtherShim})
}

// wantUnseenTimeout checks the answer to a probe that hangs where its processes cannot be seen.
func wantUnseenTimeout(t *testing.T, r suite.Result) {
	t.Helper()
	r.WantTimeout(t, timeouts.RanTooLong)
	r.WantOnTime(t)
	if e, ok := timeouts.FromError(r.Err); !ok || !e.Detail.GetProcessesUnseen() || !strings.Contains(e.Error(), "cannot be seen") {
		t.Errorf("got %s", r)
	}
}

// wantNoAnswerDirectly is the control: the runtime alone does not answer before the caller gives up.
func wantNoAnswerDirectly(t *testing.T, c *node.Container, script string) {
	t.Helper()
	direct := suite.Probe{Script: script}.Run(suite.Context(t, 2*time.Second), suite.Node.Direct, c)
	if direct.Answered.Sub(direct.Sent) < node.Scale(1900*time.Millisecond) {
		t.Errorf("the runtime alone has answered: %s", direct)
	}
}

// keepProbing sends hung probes back to back, with kubelet's deadline, until stop is called.
func keepProbing(t *testing.T, via *node.Client, c *node.Container) (stop func()) {
	t.Helper()
	var probing sync.WaitGroup
	ctx, cancel := context.WithTimeout(t.Context(), suite.Timeout()+2*time.Minute)
	probing.Go(func() {
		for ctx.Err() == nil {
			suite.Probe{Script: heldByChild}.Repeat(ctx, via, c)
		}
	})
	return func() {
		cancel()
		probing.Wait()
	}
}

func TestOtherShimKeepsTheDeadline(t *testing.T) {
	c, guard := underOtherShim(t), suite.Operate(t, "exec: {childGrace: 0s}")
	wantUnseenTimeout(t, suite.Probe{Script: heldByChild}.Run(suite.Context(t, waitTimeout), guard.Client, c))
	// As with the runtime alone, only the main process is killed, whatever the settings.
	suite.WantLeft(t, c, 1)

	exited := suite.Probe{Script: "/bin/sleep 300 & echo up; exit 3"}.Run(suite.Context(t, waitTimeout), guard.Client, c)
	if exited.Reply.GetExitCode() != 3 || string(exited.Reply.GetStdout()) != "up\n" {
		t.Errorf("a command whose child holds its output: %s", exited)
	}
	if unguarded := guard.Status(t).GetUnguardedExecs(); len(unguarded) > 0 {
		t.Errorf("got %v", unguarded)
	}
	wantNoAnswerDirectly(t, c, heldByChild)
}

func TestOtherShimGivesTheSameAnswers(t *testing.T) {
	c, guard := underOtherShim(t), suite.Guard(t)
	for _, command := range [][]string{{"sh", "-c", "env; id; cat /proc/self/limits; echo err >&2; exit 7"}, {"no-such-program"}} {
		send := func(via *node.Client) suite.Result {
			return suite.Exec(suite.Context(t, waitTimeout), via, c.ID, int64(suite.Timeout().Seconds()), command...)
		}
		wantSameAnswer(t, send(suite.Node.Direct), send(guard.Client))
	}
}

func TestOtherShimLeaksAreBounded(t *testing.T) {
	c, guard := underOtherShim(t), suite.Guard(t)
	stop := keepProbing(t, guard.Client, c)
	defer stop()
	time.Sleep(time.Duration(suite.Count(6, 20)) * suite.Timeout())
	if left := c.Others(); len(left) != 3 {
		t.Errorf("want the children of 3 runs, got %v", left)
	}
}

func TestOtherShimExecOutlivesACrash(t *testing.T) {
	suite.NeedDaemon(t)
	c, guard := underOtherShim(t), suite.Guard(t)
	go suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, int64(2*suite.Timeout().Seconds()), "/bin/sleep", "300")
	suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
	guard.Process.Stop(syscall.SIGKILL)
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
}

func TestAnExecThatIsOnlyForwardedIsCounted(t *testing.T) {
	c, guard := underOtherShim(t), suite.Operate(t, "")
	// A file is where the directory of FIFOs would be.
	suite.Must(t, os.WriteFile(guard.Socket+".execs", nil, 0o600))
	if r := (suite.Probe{Script: "true"}).Run(suite.Context(t, waitTimeout), guard.Client, c); !r.Passed() {
		t.Error(r)
	}
	guard.WantMetrics(t, map[string]float64{`criguard_unguarded_execs_total{reason="fifos"}`: 1})
	suite.WantText(t, guard.Run(t, "status"), "1 were only forwarded, for the reason fifos")
}
