//go:build e2e

package restart_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/emptypb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	savedProgram = "/var/lib/criguard/standby/criguard"
	stopRecords  = "/var/lib/criguard/journal.v1/stop,*"
	// failOpenTimeout is far below the 28 s after which kubelet reports NotReady.
	failOpenTimeout = 10 * time.Second
)

// kubeletClient keeps one connection and, like kubelet, gives up an attempt that systemd accepts and nobody answers.
type kubeletClient struct {
	*node.Client
}

func connectAsKubelet(t *testing.T, path string) kubeletClient {
	t.Helper()
	const retry = 50 * time.Millisecond
	conn, err := grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry}, MinConnectTimeout: node.Scale(500 * time.Millisecond),
	}))
	suite.Must(t, err)
	client := &node.Client{RuntimeServiceClient: runtimeapi.NewRuntimeServiceClient(conn), Conn: conn, Socket: path}
	t.Cleanup(client.Close)
	return kubeletClient{client}
}

func (k kubeletClient) version(ctx context.Context) error {
	_, err := k.Version(ctx, &runtimeapi.VersionRequest{})
	return err
}

// ping passes only through criguard itself.
func (k kubeletClient) ping(ctx context.Context) error {
	return k.Conn.Invoke(ctx, "/criguard.v1.Proxy/Ping", &emptypb.Empty{}, &emptypb.Empty{})
}

func (k kubeletClient) awaitGuarded(t *testing.T) {
	t.Helper()
	suite.Eventually(t, failOpenTimeout, func() error { return errors.Join(k.ping(t.Context()), k.version(t.Context())) })
}

func (k kubeletClient) awaitFailedOpen(t *testing.T) {
	t.Helper()
	start := time.Now()
	suite.Eventually(t, failOpenTimeout, func() error {
		if k.ping(t.Context()) == nil {
			return errors.New("criguard answers")
		}
		return k.version(t.Context())
	})
	t.Logf("calls pass after %s", time.Since(start).Round(100*time.Millisecond))
}

func awaitFile(t *testing.T, pattern string) {
	t.Helper()
	suite.Eventually(t, failOpenTimeout, func() error {
		if found, _ := filepath.Glob(pattern); len(found) == 0 {
			return fmt.Errorf("there is no %s", pattern)
		}
		return nil
	})
}

func (s systemd) setFlags(t *testing.T, flags string) {
	t.Helper()
	suite.Must(t, os.WriteFile(filepath.Join(s.home, "criguard"), []byte("CRIGUARD_FLAGS="+flags+"\n"), 0o644))
}

func (s systemd) awaitStandbyExit(t *testing.T) {
	t.Helper()
	suite.Eventually(t, failOpenTimeout, func() error {
		if state := s.run(t, "show", "--value", "--property=ActiveState", standbyUnit); state != "inactive" {
			return errors.New("the standby is " + state)
		}
		return nil
	})
}

func TestFailsOpen(t *testing.T) {
	suite.NeedDaemon(t)
	s, c, stopping := startSystemd(t), suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
	// Neither unit may depend on owning the runtime's socket.
	suite.Must(t, os.Chown(suite.Node.RuntimeSocket(), 65534, 65534))
	defer func() { suite.Must(t, os.Chown(suite.Node.RuntimeSocket(), 0, 0)) }()
	s.run(t, "start", service)
	kubelet, ctx := connectAsKubelet(t, "/run/criguard/run/crio/crio.sock"), suite.Context(t, 2*time.Minute)
	kubelet.awaitGuarded(t)
	awaitFile(t, savedProgram)

	t.Run("a bad flag, with a stop and a probe in flight", func(t *testing.T) {
		grace, began := node.Scale(5*time.Second), time.Now()
		go func() {
			_, _ = kubelet.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: stopping.ID, Timeout: int64(grace.Seconds())})
		}()
		// The probe writes more than the pipes hold once criguard is down, and hangs.
		go suite.Exec(ctx, kubelet.Client, c.ID, int64(2*suite.Timeout().Seconds()), "sh", "-c",
			"/bin/sleep 300 & until [ -e /shared/down ]; do sleep 0.1; done; head -c 1000000 /dev/zero && : >/shared/written; wait")
		awaitFile(t, stopRecords)
		suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
		s.setFlags(t, "--no-such-flag")
		suite.Must(t, syscall.Kill(s.mainPID(t), syscall.SIGKILL))
		kubelet.awaitFailedOpen(t)

		suite.Must(t, os.WriteFile(filepath.Join(c.Shared, "down"), nil, 0o644))
		awaitFile(t, filepath.Join(c.Shared, "written"))

		// These two are in flight when criguard returns.
		stopped, hook := make(chan error, 1), make(chan suite.Result, 1)
		go func() {
			_, err := kubelet.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: stopping.PodID})
			if err == nil && time.Since(began) < grace {
				err = fmt.Errorf("it ended the pod after %s", time.Since(began))
			}
			stopped <- err
		}()
		go func() {
			hook <- suite.Exec(ctx, kubelet.Client, c.ID, 0, "sh", "-c", ": >/shared/begun; until [ -e /shared/end ]; do sleep 0.1; done")
		}()
		awaitFile(t, filepath.Join(c.Shared, "begun"))
		s.setFlags(t, "")
		kubelet.awaitGuarded(t)
		suite.Must(t, os.WriteFile(filepath.Join(c.Shared, "end"), nil, 0o644))
		if r, err := <-hook, <-stopped; !r.Passed() || err != nil || runs(stopping) {
			t.Errorf("the hook: %s; StopPodSandbox: %v", r, err)
		}
		hung.Run(ctx, kubelet.Client, c).WantTimeout(t, timeouts.RanTooLong)
		suite.Eventually(t, failOpenTimeout, func() error {
			// The standby leaves the probe that broke to criguard.
			if left := c.Others(); len(left) > 0 {
				return fmt.Errorf("left: %v", left)
			}
			return nil
		})
		s.awaitStandbyExit(t)
	})

	t.Run("a wrong runtime endpoint", func(t *testing.T) {
		s.setFlags(t, "--runtime-endpoint=/run/nothing.sock")
		s.run(t, "restart", service)
		kubelet.awaitFailedOpen(t)
		// criguard's watchdog would take the socket back every 3 s.
		pid := s.mainPID(t)
		for range 40 {
			time.Sleep(node.Scale(100 * time.Millisecond))
			suite.Must(t, connectAsKubelet(t, unitSocket).version(ctx))
		}
		if s.mainPID(t) != pid {
			t.Error("criguard has been restarted")
		}
		s.setFlags(t, "")
		s.run(t, "restart", service)
		kubelet.awaitGuarded(t)
		s.awaitStandbyExit(t)
	})

	t.Run("units stopped and no binary", func(t *testing.T) {
		suite.Must(t, os.Remove(s.program()))
		s.run(t, "stop", socketUnit, service)
		kubelet.awaitFailedOpen(t)
		suite.Must(t, os.Symlink(suite.Node.Criguard(), s.program()))
		s.run(t, "start", service)
		kubelet.awaitGuarded(t)
	})

	t.Run("no standby either", func(t *testing.T) {
		s.run(t, "stop", standbyUnit)
		record := filepath.Join(filepath.Dir(stopRecords), "stop,")
		suite.Must(t, errors.Join(os.Remove(s.program()), os.Remove(savedProgram), os.WriteFile(record, nil, 0o600)))
		s.run(t, "restart", "--no-block", service)
		time.Sleep(time.Second)
		if kubelet.version(ctx) == nil {
			t.Error("the runtime can be reached while a stop is on record")
		}
		suite.Must(t, os.Remove(record))
		kubelet.awaitFailedOpen(t)

		suite.Must(t, os.Symlink(suite.Node.Criguard(), s.program()))
		// A start would join a try that began without the program, and fail with it.
		s.run(t, "restart", service)
		connectAsKubelet(t, unitSocket).awaitGuarded(t)
	})
}

func TestFailsOpenIfTheStartHangs(t *testing.T) {
	if suite.NeedDaemon(t); !suite.Long() {
		t.Skip("make test-long runs this")
	}
	s := startSystemd(t)
	script := fmt.Sprintf("#!/bin/sh\n[ $1 = serve ] && exec sleep 300\nexec %s \"$@\"\n", suite.Node.Criguard())
	suite.Must(t, errors.Join(os.Remove(s.program()), os.WriteFile(s.program(), []byte(script), 0o755)))
	s.run(t, "start", "--no-block", service)
	connectAsKubelet(t, unitSocket).awaitFailedOpen(t)
}

func TestStandbyGivesWayToACriguardRunByHand(t *testing.T) {
	if suite.NeedDaemon(t); !suite.Long() {
		t.Skip("make test-long runs this")
	}
	s, kubelet := startSystemd(t), connectAsKubelet(t, unitSocket)
	s.run(t, "start", service)
	awaitFile(t, savedProgram)
	s.run(t, "stop", socketUnit, service)
	kubelet.awaitFailedOpen(t)
	byHand, err := node.Start(suite.Node.Criguard(), "serve")
	suite.Must(t, err)
	defer byHand.Stop(syscall.SIGTERM)
	kubelet.awaitGuarded(t)
	s.awaitStandbyExit(t)
	connectAsKubelet(t, unitSocket).awaitGuarded(t)
}

func TestUnitNeedsItsCapabilityForAnothersSocket(t *testing.T) {
	suite.NeedDaemon(t)
	s := startSystemd(t)
	suite.Must(t, os.Chown(suite.Node.RuntimeSocket(), 65534, 65534))
	defer func() { suite.Must(t, os.Chown(suite.Node.RuntimeSocket(), 0, 0)) }()
	// This is the control for TestFailsOpen.
	dropIn := filepath.Join(s.home, service+".d", "less.conf")
	suite.Must(t, os.Mkdir(filepath.Dir(dropIn), 0o755))
	suite.Must(t, os.WriteFile(dropIn, []byte("[Service]\nCapabilityBoundingSet=\nCapabilityBoundingSet=CAP_DAC_READ_SEARCH\n"), 0o644))
	s.setFlags(t, "--runtime-endpoint="+suite.Node.RuntimeSocket())
	s.run(t, "daemon-reload")
	s.run(t, "start", service)
	suite.WantText(t, fmt.Sprint(connectAsKubelet(t, unitSocket).version(t.Context())), "permission denied")
}
