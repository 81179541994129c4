package kill

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/thread"
)

const (
	// stallTimeout is how long a clean kill may stall, by the [watchdog]'s count, before it gives way to SIGKILL.
	stallTimeout = 4 * time.Second
	// tracerGrace is how long the tracer's thread is waited for once it has been told to give up.
	// Its system calls can block behind a process that hangs in the kernel.
	tracerGrace = 250 * time.Millisecond
)

// Target is what [Cleanly] is to end.
type Target struct {
	Find Find
	// RuntimeKills tells which of the processes the runtime alone would kill.
	RuntimeKills func(proc.Process) bool
	// Held is the result of [Hold] for one of the processes, or nil. It cannot be used after the kill.
	Held *Held
	// Terminate asks for SIGTERM first, and a second to clean up. Only a process that
	// catches SIGTERM, and that the runtime would not kill, gets it.
	Terminate bool
}

// Cleanly ends the target's processes, and leaves no zombie of one whose parent is among them.
//
// It stops them all with ptrace. Then, children first, each is made to reap its
// children and to exit with status 1, without running any more of its code.
// A process for which that fails is killed by [AtOnce], or is listed in the result as left.
func Cleanly(ctx context.Context, target Target) (Result, error) {
	tracing, cancel := context.WithTimeout(ctx, maxDuration)
	defer cancel()
	t := &tracer{
		target:   target,
		reaped:   map[proc.ID]bool{},
		left:     map[int]proc.Process{},
		watchdog: &watchdog{},
	}
	if target.Held != nil {
		// Its thread is to be the tracer's, and may be blocked already.
		t.watchdog = target.Held.tracee.watchdog
	}
	// finding keeps a tracer that is late from calling Find beside AtOnce.
	var finding sync.Mutex
	t.search = newSearch(func() ([]proc.Process, error) {
		finding.Lock()
		defer finding.Unlock()
		if err := tracing.Err(); err != nil {
			return nil, err
		}
		return t.withoutLeft(target.Find())
	})
	run := func() { t.run(tracing) }
	var done <-chan struct{}
	if target.Held != nil {
		done = target.Held.finishWith(run)
	} else {
		done = thread.Disposable(run)
	}
	t.watchdog.await(tracing, done, stallTimeout)
	cancel()
	if !clock.Await(done, tracerGrace) {
		// It may be Find that blocks, so kill what is known without calling it.
		t.fallBack(errBlocked)
		for _, h := range t.found() {
			_ = h.kill() // AtOnce tries again, and reports a failure
		}
	}

	finding.Lock()
	defer finding.Unlock()
	var ended []proc.Process
	for _, h := range t.found() {
		ended = append(ended, h.Process)
	}
	// Find may no longer return a process that hangs in its exit, so those found before are added.
	result, err := AtOnce(ctx, func() ([]proc.Process, error) {
		found, err := t.withoutLeft(target.Find())
		return union(ended, found), err
	})

	t.mu.Lock()
	defer t.mu.Unlock()
	result.Ended = union(ended, result.Ended)
	result.Left = slices.Collect(maps.Values(t.left))
	result.Fallback = t.fallback
	result.reaped = maps.Clone(t.reaped)
	return result, err
}
