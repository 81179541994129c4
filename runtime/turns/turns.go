// Package turns paces a burst of work that is bound by the node's CPUs, such as
// starts of runc or kills. Hundreds at once finish no sooner, and starve all else.
package turns

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// perCore is enough turns to keep the cores busy.
	perCore = 2
	// idleInterval is how often the first in line looks for an idle core.
	idleInterval = 2 * time.Millisecond
)

// Queue hands out turns. Work that is blocked must not hold up the rest, so a turn
// is taken back after a while, and nobody waits for one while a core is idle.
type Queue struct {
	length time.Duration
	taken  chan struct{}
	// first is held by the first in line.
	first chan struct{}
	idle  func() bool
}

// NewQueue returns a queue whose turns last for length at most.
func NewQueue(length time.Duration) *Queue {
	return &Queue{length: length, taken: make(chan struct{}, perCore*runtime.NumCPU()), first: make(chan struct{}, 1), idle: hasIdleCore}
}

func hasIdleCore() bool {
	// The caller is one of those that run, and is about to sleep.
	runnable, err := proc.Runnable()
	return err == nil && runnable <= runtime.NumCPU()
}

// Take returns when the work may begin, or when ctx ends. Call end once the work is done.
func (q *Queue) Take(ctx context.Context) (end func()) {
	if !q.await(ctx) {
		return func() {}
	}
	giveBack := sync.OnceFunc(func() { <-q.taken })
	timer := time.AfterFunc(q.length, giveBack)
	return func() {
		timer.Stop()
		giveBack()
	}
}

// await reports whether it has taken a turn.
func (q *Queue) await(ctx context.Context) bool {
	select {
	case q.first <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	defer func() { <-q.first }()
	for {
		select {
		case q.taken <- struct{}{}:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(idleInterval):
			if q.idle() {
				return false
			}
		}
	}
}
