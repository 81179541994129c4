package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cri"
)

// callTimeout is how long calls may fail after criguard has started.
const callTimeout = 20 * time.Second

// checkCalls makes a call of each CRI service, as kubelet does at its start.
func checkCalls(endpoint string) step {
	return step{what: "check that calls pass through " + endpoint, do: func(ctx context.Context) error {
		path, err := cri.SocketPath(endpoint)
		if err != nil {
			return err
		}
		conn, err := cri.Dial(path)
		if err != nil {
			return err
		}
		defer conn.Close()
		for start := time.Now(); ; {
			if _, err = runtimeapi.NewRuntimeServiceClient(conn).Version(ctx, &runtimeapi.VersionRequest{}); err == nil {
				_, err = runtimeapi.NewImageServiceClient(conn).ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
			}
			if err == nil {
				return nil
			}
			if time.Since(start) > callTimeout || !pause(ctx) {
				return fmt.Errorf("%w; see 'journalctl -u criguard'", err)
			}
		}
	}}
}

// watchKubelet returns once kubelet's main process has been ready for hold. It
// fails as soon as that process has gone, though systemd may start another.
func watchKubelet(ctx context.Context, hold time.Duration, ready func(ctx context.Context, pid int) error) error {
	var (
		pid     int
		since   time.Time
		waiting = errors.New("kubelet has only just come up")
	)
	for {
		u, err := showUnit(ctx, kubeletUnit)
		if err != nil && ctx.Err() == nil {
			return err
		}
		if err == nil {
			if u.pid == 0 || pid != 0 && u.pid != pid {
				return errors.New("kubelet has exited; see 'journalctl -u kubelet'")
			}
			pid = u.pid
			if since.IsZero() {
				if err := ready(ctx, pid); err == nil {
					since = time.Now()
				} else if ctx.Err() == nil {
					waiting = err
				}
			}
			if !since.IsZero() && time.Since(since) >= hold {
				return nil
			}
		}
		if !pause(ctx) {
			return fmt.Errorf("out of time: %w", waiting)
		}
	}
}

func (m *Machine) checkConnected(hold time.Duration) step {
	what := "check that kubelet has connected"
	if hold > 0 {
		what += fmt.Sprintf(", and stays up for %s", hold)
	}
	return step{what: what, do: func(ctx context.Context) error {
		return watchKubelet(ctx, hold, func(ctx context.Context, pid int) error {
			status, err := m.Status(ctx)
			if err == nil && !slices.ContainsFunc(status.GetCallers(), func(c *criguardv1.Caller) bool { return int(c.GetPid()) == pid }) {
				return fmt.Errorf("kubelet (pid %d) has not connected to criguard; see 'journalctl -u kubelet'", pid)
			}
			return err
		})
	}}
}

func checkStaysUp() step {
	return step{what: fmt.Sprintf("check that kubelet stays up for %s", Settle), do: func(ctx context.Context) error {
		return watchKubelet(ctx, Settle, func(context.Context, int) error { return nil })
	}}
}
