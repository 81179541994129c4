package thread

import (
	"context"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"
)

// containerd starts some children with a parent-death signal, which the end of
// the thread that forked them sends.
func TestNoThreadIsTakenThatHasChildren(t *testing.T) {
	children := make([]*exec.Cmd, 8)
	ctx, killChildren := context.WithCancel(t.Context())
	defer killChildren()
	var forked, unlocked sync.WaitGroup
	forked.Add(len(children))
	for i := range children {
		children[i] = exec.CommandContext(ctx, "sleep", "300")
		children[i].SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
		unlocked.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			if err := children[i].Start(); err != nil {
				t.Error(err)
			}
			forked.Done()
			forked.Wait()
		})
	}
	if unlocked.Wait(); t.Failed() {
		return
	}
	for range 100 {
		<-Disposable(func() {})
	}
	// A thread ends a moment after its goroutine.
	time.Sleep(50 * time.Millisecond)
	killChildren()
	for _, child := range children {
		_ = child.Wait()
		if status, _ := child.ProcessState.Sys().(syscall.WaitStatus); status.Signal() != syscall.SIGKILL {
			t.Errorf("a child got %s", status.Signal())
		}
	}
}
