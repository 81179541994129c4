//go:build e2e

package restart_test

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const waitTimeout = 30 * time.Second

var hung = suite.Probe{Script: hang.ChildHoldsStdout.Script}

// load calls on a lasting connection, as kubelet does, and on new ones, as crictl does.
func load(t *testing.T, guard *node.Guard) (stop func() (calls int64, failures []error)) {
	t.Helper()
	var (
		callers  sync.WaitGroup
		done     atomic.Bool
		calls    atomic.Int64
		failures [2]error
	)
	for i := range failures {
		callers.Go(func() {
			for ; !done.Load() && failures[i] == nil; time.Sleep(time.Millisecond) {
				client := guard.Client
				if i > 0 {
					client, _ = node.Connect(guard.Socket)
				}
				_, failures[i] = client.Version(context.Background(), &runtimeapi.VersionRequest{})
				if calls.Add(1); i > 0 {
					client.Close()
				}
			}
		})
	}
	return func() (n int64, failed []error) {
		done.Store(true)
		callers.Wait()
		for _, err := range failures {
			if err != nil {
				failed = append(failed, err)
			}
		}
		return calls.Load(), failed
	}
}

func awaitExit(t *testing.T, p *node.Process) {
	t.Helper()
	select {
	case <-p.Exited():
		if p.ExitCode() != 0 {
			t.Errorf("exit %d", p.ExitCode())
		}
	case <-suite.Context(t, waitTimeout).Done():
		t.Fatal("the old criguard does not exit")
	}
}

func TestUpgradeDropsNoCall(t *testing.T) {
	guard, stopping, hooked := suite.Brief(t), suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
	ctx := suite.Context(t, 2*waitTimeout)
	// Both outlast the time that a shutdown gives.
	long := 6 * suite.Timeout()
	var inFlight sync.WaitGroup
	inFlight.Go(func() {
		sent := time.Now()
		_, err := guard.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: stopping.ID, Timeout: int64(long.Seconds())})
		if err != nil || time.Since(sent) < long {
			t.Errorf("StopContainer after %s: %v", time.Since(sent), err)
		}
	})
	hook := fmt.Sprint("/bin/sleep ", long.Seconds())
	inFlight.Go(func() {
		if r := suite.Exec(ctx, guard.Client, hooked.ID, 0, strings.Fields(hook)...); !r.Passed() {
			t.Errorf("the hook: %s", r)
		}
	})
	events, err := guard.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	suite.Must(t, err)
	suite.AwaitRunning(t, hooked, hook, 1)
	answered := make(chan suite.Result, 1)
	go func() { answered <- hung.Run(ctx, guard.Client, hooked) }()
	suite.AwaitRunning(t, hooked, "/bin/sleep 300", 1)

	stop := load(t, guard.Guard)
	first := guard.Upgrade(t)
	// The first still drains meanwhile.
	for range suite.Count(2, 20) {
		awaitExit(t, guard.Upgrade(t))
		if code, _ := guard.Get(t, "/healthz"); code != 200 {
			t.Errorf("/healthz is %d", code)
		}
	}
	if calls, failures := stop(); len(failures) > 0 || calls < 10 {
		t.Errorf("%d calls: %v", calls, failures)
	} else {
		t.Logf("%d calls, none failed", calls)
	}
	(<-answered).WantTimeout(t, timeouts.RanTooLong)
	inFlight.Wait()
	awaitExit(t, first)
	for err == nil {
		_, err = events.Recv()
	}
	if status.Code(err) == codes.DeadlineExceeded {
		t.Error("the stream of events was left hanging")
	}

	hung.Run(ctx, guard.Client, hooked).WantTimeout(t, timeouts.RanTooLong)
	suite.WantLeft(t, hooked, 0)
	if s := guard.Status(t); len(s.GetProblems()) > 0 || strings.Contains(guard.Log(), "not served") {
		t.Errorf("problems: %q", s.GetProblems())
	}
	guard.Process.Stop(syscall.SIGTERM)
	if _, err := os.Lstat(guard.Socket); err == nil {
		t.Error("the last criguard has left its socket")
	}
}

func TestLateStartAcrossAnUpgrade(t *testing.T) {
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{Slow: true})
	suite.Must(t, c.DelayExecs(3*suite.Timeout()))
	r := suite.Exec(suite.Context(t, time.Second), guard.Client, c.ID, 100, "sh", "-c", ": >/shared/ran; exec sleep 300")
	if status.Code(r.Err) != codes.DeadlineExceeded {
		t.Fatalf("want a timeout, got %s", r)
	}
	awaitExit(t, guard.Upgrade(t))
	if suite.OnContainerd() {
		suite.WantLeft(t, c, 0)
	} else {
		// It could be the successor's, so it is left to CRI-O's own timer.
		suite.AwaitRunning(t, c, "sleep 300", 1)
	}
	_, err := os.Stat(filepath.Join(c.Shared, "ran"))
	suite.Must(t, err)
}

// TestRestartDropsCalls is the control.
func TestRestartDropsCalls(t *testing.T) {
	guard := suite.Guard(t)
	stop := load(t, guard)
	killed := time.Now()
	suite.Must(t, guard.Crash(suite.Context(t, time.Second)))
	t.Logf("serving again %s after kill -9", time.Since(killed).Round(time.Millisecond))
	if _, failures := stop(); len(failures) == 0 {
		t.Error("the load notices no outage")
	}
}

func TestOldGoesOnIfTheNewFails(t *testing.T) {
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{})
	link := filepath.Join(t.TempDir(), "criguard")
	point := func(to string) {
		_ = os.Remove(link)
		suite.Must(t, os.Symlink(to, link))
	}
	point(suite.Node.Criguard())
	guard.Process.Stop(syscall.SIGTERM)
	guard.Program = link
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	guard.Program = suite.Node.Criguard()

	stop := load(t, guard.Guard)
	for _, test := range []struct{ program, config, cause string }{
		{"/bin/false", "", "exited before it took over"},
		{"/no/such/file", "", "no such file"},
		{suite.Node.Criguard(), "exec: nonsense", "not taking over with a bad configuration"},
	} {
		point(test.program)
		suite.Must(t, os.WriteFile(guard.File, []byte(test.config), 0o600))
		guard.Process.Signal(syscall.SIGUSR2)
		suite.AwaitLog(t, waitTimeout, guard.Process, test.cause)
	}
	// One that hangs gets a minute.
	if suite.Long() {
		hanging := filepath.Join(t.TempDir(), "hanging")
		suite.Must(t, os.WriteFile(hanging, []byte("#!/bin/sh\nexec sleep 303\n"), 0o755))
		point(hanging)
		guard.Process.Signal(syscall.SIGUSR2)
		suite.AwaitLog(t, time.Minute+waitTimeout, guard.Process, "did not take over")
		if left := node.Named("sleep 303"); len(left) > 0 {
			t.Errorf("the successor still runs: %v", left)
		}
		point(suite.Node.Criguard())
	}
	hung.Run(suite.Context(t, waitTimeout), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
	if s := guard.Status(t); int(s.GetPid()) != guard.Process.PID() || len(s.GetProblems()) != 1 {
		t.Errorf("want the old criguard, which tells of the failure: %v", s)
	}
	suite.Must(t, os.WriteFile(guard.File, nil, 0o600))
	awaitExit(t, guard.Upgrade(t))
	if _, failures := stop(); len(failures) > 0 {
		t.Error(failures)
	}
}

// This test stands in for systemd, to see each notice.
func TestWhatSystemdIsTold(t *testing.T) {
	guard, path := suite.Operate(t, ""), filepath.Join(t.TempDir(), "notify")
	notices, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path, Net: "unixgram"})
	suite.Must(t, err)
	defer notices.Close()
	await := func(want string) {
		t.Helper()
		suite.Must(t, notices.SetReadDeadline(time.Now().Add(node.Scale(waitTimeout))))
		for buffer, n := make([]byte, 256), 0; string(buffer[:n]) != want; {
			n, err = notices.Read(buffer)
			suite.Must(t, err)
		}
	}
	guard.Env = []string{"NOTIFY_SOCKET=" + path, fmt.Sprint("WATCHDOG_USEC=", node.Scale(time.Second).Microseconds())}
	suite.Must(t, guard.Activate(suite.Context(t, waitTimeout)))
	await("READY=1")
	old := guard.Upgrade(t)
	await(fmt.Sprint("MAINPID=", guard.Process.PID()))
	awaitExit(t, old)

	suite.Node.SignalRuntime(syscall.SIGSTOP)
	// This is more than can have been queued.
	for range 8 {
		await("WATCHDOG=1")
	}
	suite.Node.SignalRuntime(syscall.SIGCONT)
	guard.Process.Stop(syscall.SIGTERM)
	if info, err := os.Lstat(guard.Socket); err != nil || info.Mode().Type() != fs.ModeSocket {
		t.Errorf("systemd's socket is gone: %v", err)
	}
}
