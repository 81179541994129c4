package kill

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/thread"
)

const (
	// maxDuration bounds each use of ptrace, however slow the node is.
	maxDuration = 20 * time.Second
	// watchInterval is how often a watchdog looks at the tracer's thread.
	watchInterval = 50 * time.Millisecond
)

var errBlocked = errors.New("tracing blocked")

// watchdog tells a tracer that is stuck from one that is slow. Giving up means SIGKILL, which
// the container's PID 1 may hear of, and probes time out most often when their node is starved.
// So it counts only the time in which the tracer's thread sleeps, and no tracee waits for a CPU.
type watchdog struct {
	// tid is the tracer's thread. It is zero until that has started.
	tid atomic.Int64
	// stalled is the time that has been counted since the last progress.
	stalled atomic.Int64
	// asked is set at the start of each interval. excused is the tracer's answer that a tracee is runnable.
	asked, excused atomic.Bool
}

// attach names the calling thread as the tracer's.
func (w *watchdog) attach() {
	w.tid.Store(int64(unix.Gettid()))
}

// progress starts the count again.
func (w *watchdog) progress() {
	w.stalled.Store(0)
}

// excuseIf leaves the current interval out of the count if runnable returns true.
// The tracer calls it while it polls. It calls runnable once in an interval at most.
func (w *watchdog) excuseIf(runnable func() bool) {
	if w.asked.Swap(false) && runnable() {
		w.excused.Store(true)
	}
}

// await reports whether done is closed before ctx ends, and before the tracer has stalled for limit.
func (w *watchdog) await(ctx context.Context, done <-chan struct{}, limit time.Duration) bool {
	w.progress()
	for time.Duration(w.stalled.Load()) < limit {
		select {
		case <-done:
			return true
		case <-ctx.Done():
			return clock.IsClosed(done)
		case <-time.After(watchInterval):
		}
		tid := int(w.tid.Load())
		excused := w.excused.Swap(false)
		if tid != 0 && !excused && thread.Asleep(tid) {
			// An interval counts as its length, however late this goroutine was woken.
			w.stalled.Add(int64(watchInterval))
		}
		w.asked.Store(true)
	}
	return clock.IsClosed(done)
}
