//go:build e2e

package kubelet_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// This file has the ways in which a node breaks a running pod.

// stateDir returns where runc keeps its state of a container of containerd's.
func stateDir(id string) string {
	return "/run/containerd/runc/k8s.io/" + id
}

func mendLater(t *testing.T, mend func()) func() {
	t.Helper()
	mend = sync.OnceFunc(mend)
	t.Cleanup(mend)
	return mend
}

// loseState is containerd#4016.
func (d *doomed) loseState(t *testing.T) {
	t.Helper()
	_, err := os.Stat(stateDir(d.id))
	suite.Must(t, errors.Join(err, os.RemoveAll(stateDir(d.id)), os.RemoveAll(stateDir(d.sandboxID))))
	pids := append(node.Processes(d.id), node.Processes(d.sandboxID)...)
	for _, p := range pids {
		process, err := os.FindProcess(p.PID)
		suite.Must(t, err)
		t.Cleanup(func() { _ = process.Kill() })
	}
}

// freeze is kubernetes#104280.
func (d *doomed) freeze(t *testing.T) {
	t.Helper()
	dir, v1, err := (&node.Container{Init: d.init}).PodFreezer()
	suite.Must(t, errors.Join(err, node.FreezeGroup(dir, v1, true)))
	t.Cleanup(func() { _ = node.FreezeGroup(dir, v1, false) })
}

// dieUndeleted is containerd#10827: runc cannot remove its state of a container that has exited.
func (d *doomed) dieUndeleted(t *testing.T) (mend func()) {
	t.Helper()
	dir := stateDir(d.id)
	suite.Must(t, errors.Join(
		syscall.Mount(dir, dir, "", syscall.MS_BIND, ""),
		syscall.Mount("", dir, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""),
		syscall.Kill(d.init, syscall.SIGKILL)))
	return mendLater(t, func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
}

// dieHalfway is containerd#11133: PID 1 waits for a process that its parent, outside the container, does not reap.
func (d *doomed) dieHalfway(t *testing.T) (mend func()) {
	t.Helper()
	parent := exec.CommandContext(t.Context(), "nsenter", "--pid", "--target", strconv.Itoa(d.init), "sleep", "300")
	suite.Must(t, parent.Start())
	suite.Eventually(t, waitTimeout, func() error {
		if len(proc.Children(parent.Process.Pid)) == 0 {
			return errors.New("nsenter has no child")
		}
		return nil
	})
	suite.Must(t, parent.Process.Signal(syscall.SIGSTOP))
	time.Sleep(node.Scale(poll))
	suite.Must(t, syscall.Kill(d.init, syscall.SIGKILL))
	return mendLater(t, func() {
		_ = parent.Process.Signal(syscall.SIGCONT)
		_ = parent.Wait()
	})
}

// block puts PID 1 in state D, in a cgroup that is not its container's.
func (d *doomed) block(t *testing.T) (mend func()) {
	t.Helper()
	pod, v1, err := (&node.Container{Init: d.init}).PodFreezer()
	if suite.Must(t, err); !v1 {
		t.Skip("only under cgroup v1 does a frozen process outlive SIGKILL")
	}
	dir := filepath.Join(pod, "blocked")
	suite.Must(t, errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(dir+"/cgroup.procs", []byte(strconv.Itoa(d.init)), 0), node.FreezeGroup(dir, true, true)))
	return mendLater(t, func() { _ = node.FreezeGroup(dir, true, false) })
}

// nest moves PID 1 into a child of its container's cgroup, as an app can under cgroup_writable.
func (d *doomed) nest(t *testing.T) {
	t.Helper()
	dir, _, err := (&node.Container{Init: d.init}).Cgroup("pids")
	child := filepath.Join(dir, "child")
	suite.Must(t, errors.Join(err, os.Mkdir(child, 0o755), os.WriteFile(child+"/cgroup.procs", []byte(strconv.Itoa(d.init)), 0)))
}
