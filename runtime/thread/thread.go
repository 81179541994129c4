// Package thread runs work that changes its OS thread for good, such as ptrace or setns.
package thread

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/rescue"
)

// Disposable runs f on a thread that ends with it, and closes the channel when
// f has returned. What f does to the thread ends with it, such as its tracees and its namespaces.
func Disposable(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if expendable() {
			_ = rescue.Run(f)
			return
		}
		// While we hold this thread, the next goroutine gets another.
		defer runtime.UnlockOSThread()
		<-Disposable(f)
	}()
	return done
}

// expendable reports whether the calling thread may end. Go never ends the main
// one. The end of one that has forked would signal each child with a
// parent-death signal, and in a plugin those are containerd's.
func expendable() bool {
	err := unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL|unix.WNOTHREAD, nil)
	// Any failure but ECHILD would be the same on every thread.
	return err != nil && unix.Gettid() != os.Getpid()
}

// Asleep reports whether a thread of this process sleeps in a system call that its goroutine has made.
// One that waits for a CPU, for a page or for Go's scheduler does not. One that cannot be read does.
func Asleep(tid int) bool {
	// The file holds "running", or the call's number and its arguments. The number is -1 in a page fault.
	data, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/syscall", tid))
	call, _, _ := strings.Cut(strings.TrimSpace(string(data)), " ")
	return call != "running" && call != "-1" && call != strconv.Itoa(unix.SYS_FUTEX)
}
