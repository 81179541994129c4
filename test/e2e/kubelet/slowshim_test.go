//go:build e2e

package kubelet_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// A shim that is stopped but for a moment in every 15 s, and one that has next to no CPU, both answer in the end.
func TestASlowShimIsNeverKilled(t *testing.T) {
	needLongOnContainerd(t)
	guard := suite.Operate(t, "")
	slow := func(slowDown func(t *testing.T, shim int)) func(*testing.T) {
		return func(t *testing.T) {
			t.Helper()
			c := suite.Pod(t, node.PodOptions{})
			shim, err := c.Monitor()
			suite.Must(t, err)
			slowDown(t, shim)
			var slowest time.Duration
			for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(time.Second) {
				sent := time.Now()
				_, err = guard.StopContainer(suite.Context(t, time.Until(end)), &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: 2})
				if slowest = max(slowest, time.Since(sent)); err == nil {
					break
				}
			}
			t.Logf("the slowest stop took %s, and the last gave %v", slowest.Round(time.Second), err)
			if program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", shim)); !strings.Contains(program, "containerd-shim") || slowest < 10*time.Second {
				t.Error("want a shim that is slow, and alive")
			}
		}
	}
	suite.Together(t, map[string]func(*testing.T){"starved": slow(starve), "stopped most of the time": slow(stutter)})
	guard.WantMetrics(t, map[string]float64{`criguard_stuck_shim_actions_total{action="kill_shim",mode="enforce"}`: 0})
	t.Logf("\n%s", guard.Run(t, "status"))
}

func stutter(t *testing.T, pid int) {
	t.Helper()
	shim, err := os.FindProcess(pid)
	suite.Must(t, errors.Join(err, shim.Signal(syscall.SIGSTOP)))
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for t.Context().Err() == nil {
			_ = shim.Signal(syscall.SIGSTOP)
			select {
			case <-t.Context().Done():
			case <-time.After(15 * time.Second):
			}
			_ = shim.Signal(syscall.SIGCONT)
			time.Sleep(20 * time.Millisecond)
		}
	}()
}

// starve leaves a process a share of a thousandth of a CPU, in a cgroup of the node's own.
func starve(t *testing.T, pid int) {
	t.Helper()
	top, limits := "/sys/fs/cgroup/cpu", [][2]string{{"cpu.cfs_period_us", "1000000"}, {"cpu.cfs_quota_us", "1000"}}
	if _, err := os.Stat(top); err != nil {
		top, limits = "/sys/fs/cgroup", [][2]string{{"cpu.max", "1000 1000000"}}
	}
	group := fmt.Sprint(top, "/starved-", pid)
	suite.Must(t, os.Mkdir(group, 0o755))
	write := func(file, text string) error { return os.WriteFile(group+"/"+file, []byte(text), 0) }
	rival, err := node.Start("/bin/sh", "-c", "while :; do :; done")
	suite.Must(t, err)
	t.Cleanup(func() {
		// The limit goes first, as even dying takes CPU time.
		if err := write("cpu.cfs_quota_us", "-1"); err != nil {
			suite.Must(t, write("cpu.max", "max"))
		}
		rival.Stop(syscall.SIGKILL)
	})
	for _, limit := range append(limits, [2]string{"cgroup.procs", fmt.Sprint(rival.PID())}, [2]string{"cgroup.procs", fmt.Sprint(pid)}) {
		suite.Must(t, write(limit[0], limit[1]))
	}
}

// Under cgroup v1 a frozen process outlives SIGKILL. The second container has a stop signal of its own.
func TestAFrozenShim(t *testing.T) {
	needLongOnContainerd(t)
	const freezer = "/sys/fs/cgroup/freezer/shim"
	if err := os.Mkdir(freezer, 0o755); err != nil {
		t.Skip("it takes the freezer of cgroup v1:", err)
	}
	guard, c := suite.Operate(t, ""), suite.Pod(t, node.PodOptions{})
	shim, err := c.Monitor()
	suite.Must(t, err)
	second, err := suite.Node.Direct.CreateContainer(t.Context(), &runtimeapi.CreateContainerRequest{
		PodSandboxId: c.PodID, SandboxConfig: &runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Name: c.PodName}},
		Config: &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: "second"}, Image: &runtimeapi.ImageSpec{Image: node.Image},
			Command:    []string{"sh", "-c", `trap ': >/shared/usr1; exit' USR1; while :; do /bin/sleep 0.2; done`},
			Mounts:     []*runtimeapi.Mount{{HostPath: c.Shared, ContainerPath: "/shared"}},
			StopSignal: runtimeapi.Signal_SIGNAL_SIGUSR1,
		},
	})
	suite.Must(t, err)
	_, err = suite.Node.Direct.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: second.GetContainerId()})
	suite.Must(t, err)
	write := func(file, text string) { suite.Must(t, os.WriteFile(freezer+"/"+file, []byte(text), 0)) }
	write("cgroup.procs", fmt.Sprint(shim))
	write("freezer.state", "FROZEN")
	defer func() {
		// The shim dies now, and containerd takes a moment to notice.
		write("freezer.state", "THAWED")
		suite.Eventually(t, waitTimeout, func() error { return c.Remove(t.Context()) })
	}()

	stop := func(id string) func(*testing.T) {
		return func(t *testing.T) {
			t.Helper()
			_, err := guard.StopContainer(suite.Context(t, time.Minute), &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: 2})
			suite.WantText(t, fmt.Sprint(err), "the pod's shim is unresponsive")
		}
	}
	suite.Together(t, map[string]func(*testing.T){"first": stop(c.ID), "second": stop(second.GetContainerId())})
	suite.WantText(t, guard.Run(t, "status"), "the shim has outlived SIGKILL")
	guard.AwaitHealth(t, "stuck", 1, c.PodName)
	// containerd 1.6 is older than that field.
	if _, err := os.Stat(c.Shared + "/usr1"); err != nil && suite.Node.Runtime() != node.SystemContainerd {
		t.Errorf("the container did not get its own stop signal: %v", err)
	}
}
