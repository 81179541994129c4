//go:build e2e

package doctor_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

func TestHealthyNode(t *testing.T) {
	suite.Pod(t, node.PodOptions{})
	state := filepath.Join(t.TempDir(), "state")
	r := doctor(t, "--state-dir", state)
	r.want(t, "runtime", "ok", suite.Node.Version)
	r.want(t, "containers", "ok", "1 container runs")
	for _, check := range []string{"config", "leaks", "zombies", "shims", "stats-polling", "cgroups", "pidfd", "ptrace"} {
		r.want(t, check, "ok", "")
	}
	for _, check := range []string{"daemon", "kubelet", "endpoint", "heartbeat", "hooks", "probes"} {
		r.want(t, check, "skipped", "")
	}
	if _, err := os.Stat(state); err == nil {
		t.Error("doctor has made the state directory")
	}
	if found := r.of("ebpf"); found[0].Level != "ok" {
		suite.Missing(t, "ebpf", found[0].Message)
	}
}

func TestKernelDenies(t *testing.T) {
	helper, err := suite.Node.Program("tracee-helper")
	if err != nil {
		suite.Missing(t, "node", "tracee-helper is not built: run make tools")
	}
	r := doctorUnder(t, []string{helper, "deny", "pidfd_open", helper, "deny", "ptrace", helper, "deny", "bpf"})
	r.want(t, "pidfd", "failure", "pidfd_open")
	r.want(t, "ptrace", "warning", "the runtime itself would kill")
	if suite.OnContainerd() {
		r.want(t, "ebpf", "ok", "not needed")
	} else {
		r.want(t, "ebpf", "warning", "daemons: kill")
	}
}

func TestInsideAContainerOfItsOwn(t *testing.T) {
	suite.Pod(t, node.PodOptions{})
	// The mounts are changed in a namespace that ends with the command.
	r := doctorUnder(t, []string{"unshare", "--mount", "--propagation", "private", "sh", "-c", `while umount -l /sys/fs/cgroup; do :; done; exec "$@"`, "sh"})
	r.want(t, "cgroups", "failure", "no cgroups")
	r.want(t, "containers", "warning", "cannot see the processes of 1 container")
	r.wantUnchecked(t, "leaks", "zombies")
}

func TestARuntimeAtAnotherPath(t *testing.T) {
	for _, test := range []struct {
		name, socket string
		told         bool
	}{
		{"k0s", "/run/k0s/containerd.sock", false},
		{"named by kubelet", "/run/elsewhere/runtime.sock", true},
	} {
		t.Run(test.name, func(t *testing.T) {
			suite.MoveRuntime(t, test.socket)
			flags := []string{"--state-dir", t.TempDir()}
			if test.told {
				doctor(t, flags...).want(t, "runtime", "failure", "")
				flags = append(flags, kubeletFile(t, "unix://"+test.socket, ""))
			}
			doctor(t, flags...).want(t, "runtime", "ok", test.socket)
		})
	}
}

func TestNoRuntime(t *testing.T) {
	r := doctor(t, "--runtime-endpoint", filepath.Join(t.TempDir(), "none.sock"))
	r.want(t, "runtime", "failure", "none.sock")
	r.want(t, "leaks", "skipped", "")
}

func TestRuntimeAndDaemonHang(t *testing.T) {
	guard := suite.Guard(t)
	guard.Process.Signal(syscall.SIGSTOP)
	defer guard.Process.Signal(syscall.SIGCONT)
	suite.Node.SignalRuntime(syscall.SIGSTOP)
	defer suite.Node.SignalRuntime(syscall.SIGCONT)

	r := doctor(t, "--state-dir", guard.StateDir, "--runtime-endpoint", suite.Node.Direct.Endpoint())
	r.want(t, "daemon", "failure", "cannot ask")
	r.want(t, "runtime", "failure", "does not answer")
	r.wantUnchecked(t, "config", "leaks", "zombies", "shims", "stats-polling", "hooks", "probes", "ebpf")
}

func TestBadFlags(t *testing.T) {
	for _, flag := range []string{"--output=xml", "--node-monitor-grace-period=-1s", "--runtime-endpoint=unix://relative"} {
		name, _, _ := strings.Cut(flag, "=")
		if out, stderr, exit := run(t, suite.Node.Criguard(), "doctor", flag); exit != 1 || out != "" || !strings.Contains(stderr, name) {
			t.Errorf("%s: exit %d: %s%s", flag, exit, out, stderr)
		}
	}
}
