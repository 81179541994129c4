package kill

import (
	"time"

	"golang.org/x/sys/unix"
)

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
