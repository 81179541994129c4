package kill

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// onOwnThread runs f on a thread that ends with it, and closes the channel when
// f has returned. A tracer is a thread, and its end lets go of all its tracees.
func onOwnThread(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			f()
			return
		}
		// Go never ends the main thread. While we hold it, the next gets another.
		defer runtime.UnlockOSThread()
		<-onOwnThread(f)
	}()
	return done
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
