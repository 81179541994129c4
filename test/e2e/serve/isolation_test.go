//go:build e2e

package serve_test

import (
	"bufio"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

func TestHugeIDBreaksNoOtherCall(t *testing.T) {
	guard, c := suite.Guard(t), suite.Pod(t, node.PodOptions{})
	ctx := suite.Context(t, 3*waitTimeout)
	direct := connect(t, suite.Node.Direct.Socket)
	// criguard forwards a hook, and runs an exec with a timeout itself.
	inFlight := make(chan suite.Result)
	bystander := connect(t, guard.Socket)
	for _, timeout := range []int64{0, 600} {
		go func() { inFlight <- suite.Exec(ctx, bystander, c.ID, timeout, "/bin/sleep", "300") }()
	}
	control := make(chan suite.Result, 1)
	go func() { control <- suite.Exec(ctx, direct, c.ID, 0, "/bin/sleep", "301") }()
	sleepers := suite.AwaitRunning(t, c, "/bin/sleep 300", 2)
	suite.AwaitRunning(t, c, "/bin/sleep 301", 1)

	// The runtime repeats the id in its error, which is then too large for gRPC.
	for _, via := range []*node.Client{guard.Client, direct} {
		if r := suite.Exec(ctx, via, strings.Repeat("é", suite.Count(3, 6)<<20), 1, "true"); r.Err == nil {
			t.Errorf("%s: the call passed", via.Socket)
		}
	}
	if r := <-control; r.Err == nil || ctx.Err() != nil {
		t.Errorf("control: a call on the same connection to the runtime did not break: %.200s", r)
	}
	for _, p := range sleepers {
		_ = syscall.Kill(p.PID, syscall.SIGKILL)
	}
	for range sleepers {
		if r := <-inFlight; r.Err != nil {
			t.Errorf("another caller's call broke: %.200s", r)
		}
	}
}

func TestTimeoutsAreAnsweredWhileNobodyReadsTheLog(t *testing.T) {
	suite.NeedDaemon(t)
	guard, c, fifo := suite.Brief(t), suite.Pod(t, node.PodOptions{}), filepath.Join(t.TempDir(), "log")
	suite.Must(t, unix.Mkfifo(fifo, 0o600))
	log, err := os.OpenFile(fifo, os.O_RDWR, 0)
	suite.Must(t, err)
	defer log.Close()

	guard.Process.Stop(syscall.SIGTERM)
	guard.Wrapper = []string{"sh", "-c", `exec "$@" 2>` + fifo, "sh"}
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	suite.Must(t, log.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	if _, err := log.WriteString(strings.Repeat("\n", 4<<20)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the pipe is not full: %v", err)
	}

	r := suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(suite.Context(t, waitTimeout), guard.Client, c)
	r.WantTimeout(t, timeouts.RanTooLong)
	r.WantOnTime(t)
	suite.WantLeft(t, c, 0)

	// The line about the timeout has waited.
	suite.Must(t, log.SetReadDeadline(time.Now().Add(node.Scale(waitTimeout))))
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if strings.Contains(lines.Text(), c.ID) {
			return
		}
	}
	t.Error("the timeout was never logged")
}
