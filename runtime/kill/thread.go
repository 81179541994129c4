package kill

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/rescue"
)

// onOwnThread runs f on a thread that ends with it, and closes the channel when
// f has returned. A tracer is a thread, and its end lets go of all its tracees.
func onOwnThread(f func()) <-chan struct{} {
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
		<-onOwnThread(f)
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

const (
	minPause = 20 * time.Microsecond
	maxPause = 5 * time.Millisecond
)

// backoff paces the polling for a tracee's stop, as a wait4 that blocks cannot
// be given a deadline. Its zero value is ready to use.
type backoff struct {
	pause time.Duration
}

// sleep is finer than Go's timers.
func (b *backoff) sleep() {
	b.pause = min(max(b.pause*3/2, minPause), maxPause)
	ts := unix.NsecToTimespec(int64(b.pause))
	_ = unix.Nanosleep(&ts, nil)
}

func (b *backoff) long() bool {
	return b.pause == maxPause
}
