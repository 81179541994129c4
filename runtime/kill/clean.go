package kill

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/thread"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// stallTimeout is how long a clean kill may go without finding or killing a process,
	// and maxDuration how long in all, before SIGKILL.
	stallTimeout = 4 * time.Second
	maxDuration  = 20 * time.Second
	// lateness is how long past that the tracer is waited for. A call that it
	// makes can block behind a process that hangs in the kernel.
	lateness = 250 * time.Millisecond
)

// Target is what [Cleanly] is to end.
type Target struct {
	Find Find
	// RuntimeKills tells which of the processes the runtime alone would kill.
	RuntimeKills func(proc.Process) bool
	// Held is nil unless one of them is held. The kill uses it up.
	Held *Held
	// Terminate gives SIGTERM, and a second to clean up, to each that catches it and that the runtime would spare.
	Terminate bool
}

// Cleanly ends the target's processes, and leaves no zombie of one whose parent is among them.
//
// It stops them all with ptrace. Then, children first, each is made to reap its
// children and to exit with status 1, without running any more of its code.
// Whatever resists gets [AtOnce].
func Cleanly(ctx context.Context, target Target) (Result, error) {
	find := target.Find
	gentle, cancel := context.WithTimeout(ctx, maxDuration)
	defer cancel()
	t := &tracer{target: target, reaped: map[proc.ID]bool{}, left: map[int]proc.Process{}, stalled: time.AfterFunc(stallTimeout, cancel)}
	defer t.stalled.Stop()
	var finding sync.Mutex
	t.search = newSearch(func() ([]proc.Process, error) {
		finding.Lock()
		defer finding.Unlock()
		if err := gentle.Err(); err != nil {
			return nil, err
		}
		return t.withoutLeft(find())
	})
	run := func() { t.run(gentle) }
	var done <-chan struct{}
	if target.Held != nil {
		done = target.Held.finishWith(run)
	} else {
		done = thread.Disposable(run)
	}
	select {
	case <-done:
	case <-gentle.Done():
	}
	select {
	case <-done:
	case <-time.After(lateness):
		// It may be the search that blocks, so this must do without one.
		t.fallBack(errors.New("tracing blocked"))
		for _, h := range t.found() {
			_ = h.kill() // AtOnce tries again, and reports a failure
		}
	}
	cancel()

	finding.Lock()
	defer finding.Unlock()
	var ended []proc.Process
	for _, h := range t.found() {
		ended = append(ended, h.Process)
	}
	// One that hangs in its exit may have lost the ties that found it.
	result, err := AtOnce(ctx, func() ([]proc.Process, error) {
		found, err := t.withoutLeft(find())
		return union(ended, found), err
	})

	t.mu.Lock()
	defer t.mu.Unlock()
	result.Ended, result.Fallback, result.reaped = union(ended, result.Ended), t.fallback, maps.Clone(t.reaped)
	result.Left = slices.Collect(maps.Values(t.left))
	return result, err
}
