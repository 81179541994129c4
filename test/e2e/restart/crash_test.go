//go:build e2e

package restart_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

func journal(guard *suite.Operated) string {
	return filepath.Join(guard.StateDir, "journal.v1")
}

func awaitRecords(t *testing.T, guard *suite.Operated, kind string, n int) {
	t.Helper()
	suite.Eventually(t, patience, func() error {
		if found, _ := filepath.Glob(filepath.Join(journal(guard), kind+",*")); len(found) != n {
			return fmt.Errorf("want %d records, got %q", n, found)
		}
		return nil
	})
}

func crash(t *testing.T, guard *suite.Operated) {
	t.Helper()
	suite.Must(t, guard.Crash(suite.Context(t, patience)))
}

func TestProbesInFlightLeaveNoProcess(t *testing.T) {
	guard := suite.Operate(t, "")
	ctx := suite.Context(t, patience)
	// Each probe has a twin in the app, and another that was sent straight to the runtime.
	const child = "/bin/sleep 300"
	scripts := []string{child + "; true", child + " >/dev/null 2>&1; true", "setsid " + child + " & wait"}
	if suite.OnContainerd() {
		// CRI-O answers this one at once.
		scripts = append(scripts, child+" & echo ok")
	}
	var pods []*node.Container
	for range scripts {
		c := suite.Pod(t, node.PodOptions{Script: child + " & exec sleep 2147483647"})
		go suite.Exec(ctx, suite.Node.Direct, c.ID, 0, strings.Fields(child)...)
		pods = append(pods, c)
	}
	control := suite.Pod(t, node.PodOptions{})
	bystanders := map[*node.Container][]node.Proc{}
	for _, c := range pods {
		bystanders[c] = suite.AwaitRunning(t, c, child, 2)
	}

	timeout := int64(2 * suite.Timeout().Seconds())
	direct, cancel := context.WithCancel(ctx)
	defer cancel()
	go suite.Exec(direct, suite.Node.Direct, control.ID, timeout, "sh", "-c", scripts[2])
	for i, c := range pods {
		go suite.Exec(ctx, guard.Client, c.ID, timeout, "sh", "-c", scripts[i])
	}
	for _, c := range pods {
		suite.AwaitRunning(t, c, child, 3)
	}
	suite.AwaitRunning(t, control, child, 1)
	time.Sleep(suite.Timeout() / 4)
	cancel()
	crash(t, guard)

	awaitRecords(t, guard, "exec", 0)
	for i, c := range pods {
		if left := suite.Running(c, child); len(c.Others()) != 2 || fmt.Sprint(left) != fmt.Sprint(bystanders[c]) {
			t.Errorf("%s: want %v left, got %v", scripts[i], bystanders[c], c.Others())
		}
	}
	suite.AwaitRunning(t, control, child, 1)
}

// The call breaks while the runtime starts the command.
func TestProbeThatWasStarting(t *testing.T) {
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{Slow: true})
	suite.Must(t, c.DelayExecs(suite.Timeout()/2))
	send := func() {
		go hung.Run(suite.Context(t, patience), guard.Client, c)
		awaitRecords(t, guard, "exec", 1)
		time.Sleep(suite.Timeout() / 4)
	}
	send()
	crash(t, guard)
	awaitRecords(t, guard, "exec", 0)
	suite.WantLeft(t, c, 0)
	suite.WantText(t, guard.Log(), "whose call broke")

	if suite.OnContainerd() {
		send()
		suite.Node.KillRuntime()
		suite.Must(t, suite.Node.StartRuntime(suite.Context(t, patience)))
		awaitRecords(t, guard, "exec", 0)
		suite.WantLeft(t, c, 0)
	}
}

// A record can name a kubectl exec that overtook the probe. Here a second
// criguard keeps the call open, so the recorded exec has a caller of its own too.
func TestRecordedExecThatHasACallerLives(t *testing.T) {
	if suite.Node.Runtime() != node.Containerd {
		t.Skip("CRI-O's execs are told by their timeout, and containerd 1.6 does not tell when it started")
	}
	keeping, c := suite.Operate(t, "exec: {minTimeout: 5m}"), suite.Pod(t, node.PodOptions{})
	guard := suite.Operate(t, "", "--runtime-endpoint", keeping.Endpoint())
	go hung.Run(suite.Context(t, patience), guard.Client, c)
	suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
	time.Sleep(suite.Timeout() / 4)
	awaitRecords(t, guard, "exec", 1)
	crash(t, guard)
	awaitRecords(t, guard, "exec", 0)
	suite.WantLeft(t, c, 2)
}

func runs(c *node.Container) bool {
	return len(node.Processes(c.ID)) > 0
}

func TestBrokenStop(t *testing.T) {
	guard := suite.Operate(t, "")
	graceful, forced, twice := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
	ctx, grace, began := suite.Context(t, patience), 3*suite.Timeout(), time.Now()
	stop := func(c *node.Container, grace time.Duration) error {
		_, err := guard.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: int64(grace.Seconds())})
		return err
	}
	stopPod := func(ctx context.Context, c *node.Container) error {
		_, err := guard.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: c.PodID})
		return err
	}
	for c, grace := range map[*node.Container]time.Duration{graceful: grace, forced: time.Hour, twice: time.Hour} {
		go func() { _ = stop(c, grace) }()
	}
	awaitRecords(t, guard, "stop", 3)
	crash(t, guard)

	if err := stopPod(suite.Context(t, time.Second/2), graceful); status.Code(err) != codes.Aborted || !runs(graceful) {
		t.Errorf("a call that cannot outlast the grace: %v", err)
	}
	var held sync.WaitGroup
	for _, c := range []*node.Container{graceful, forced, twice} {
		held.Go(func() {
			if err := stopPod(ctx, c); err != nil || runs(c) || c == graceful && time.Since(began) < grace {
				t.Errorf("StopPodSandbox after %s: %v", time.Since(began), err)
			}
		})
		suite.AwaitLog(t, patience, guard.Process, c.ID)
	}
	if !runs(forced) || !runs(twice) {
		t.Error("a held call has got through")
	}
	suite.Must(t, stop(forced, 0))
	if suite.OnContainerd() {
		suite.Must(t, stopPod(ctx, twice))
	} else {
		// CRI-O's own StopPodSandbox waits for a stop in flight.
		suite.Must(t, stop(twice, 0))
	}
	held.Wait()
	awaitRecords(t, guard, "stop", 0)
}

func TestStopThatLeftNoRecord(t *testing.T) {
	guard := suite.Operate(t, "")
	c := suite.Pod(t, node.PodOptions{Annotations: map[string]string{"io.kubernetes.pod.terminationGracePeriod": "30"}})
	crash(t, guard)
	for _, want := range []codes.Code{codes.Aborted, codes.OK} {
		_, err := guard.StopPodSandbox(suite.Context(t, patience), &runtimeapi.StopPodSandboxRequest{PodSandboxId: c.PodID})
		if status.Code(err) != want || runs(c) != (want == codes.Aborted) {
			t.Errorf("want %s, got %v", want, err)
		}
	}
}

func TestBadStateNeverStopsTheProxy(t *testing.T) {
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{})
	suite.Must(t, os.WriteFile(filepath.Join(journal(guard), "stop,\xff,"), []byte("junk"), 0o600))
	crash(t, guard)
	suite.AwaitLog(t, patience, guard.Process, "damaged record")

	// The only inodes are those of the folder and of the admin socket.
	guard.Process.Stop(syscall.SIGTERM)
	suite.Must(t, syscall.Mount("full", guard.StateDir, "tmpfs", 0, "size=4k,nr_inodes=2"))
	defer func() { suite.Must(t, syscall.Unmount(guard.StateDir, syscall.MNT_DETACH)) }()
	suite.Must(t, guard.Start(suite.Context(t, patience)))
	hung.Run(suite.Context(t, patience), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
	_, err := guard.StopContainer(suite.Context(t, patience), &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: 1})
	suite.Must(t, err)
	suite.WantText(t, guard.Run(t, "status"), "no space left on device")
	if n := strings.Count(guard.Log(), "no space left on device"); n != 1 {
		t.Errorf("the full disk was logged %d times", n)
	}
}

func TestFiveCrashesSwitchTheBypassOn(t *testing.T) {
	guard := suite.Operate(t, "")
	want := func(state criguardv1.State, problems int) {
		t.Helper()
		if s := guard.Status(t); s.GetState() != state || len(s.GetProblems()) != problems {
			t.Fatalf("want %s and %d problems, got %s and %q", state, problems, s.GetState(), s.GetProblems())
		}
	}
	restart := func() {
		guard.Process.Stop(syscall.SIGTERM)
		suite.Must(t, guard.Start(suite.Context(t, patience)))
	}
	for range 4 {
		crash(t, guard)
		restart()
	}
	want(criguardv1.State_STATE_ACTIVE, 0)
	crash(t, guard)
	want(criguardv1.State_STATE_BYPASSED, 1)
	restart()
	want(criguardv1.State_STATE_BYPASSED, 1)
	suite.WantText(t, guard.Log(), "crashed 5 times")
	guard.Run(t, "bypass", "off")
	want(criguardv1.State_STATE_ACTIVE, 0)
	crash(t, guard)
	want(criguardv1.State_STATE_ACTIVE, 0)
}
