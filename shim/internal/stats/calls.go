package stats

import (
	"maps"
	"sync"
	"time"
)

// calls are the stats calls that the runtime has yet to answer.
type calls struct {
	mu sync.Mutex
	// due holds when each open call is overdue.
	due map[*time.Time]struct{}
	// failed is when a list last failed, or zero if a whole one has succeeded since.
	failed time.Time
	// asked is when we last sent a call of our own, by the id that it was about.
	// That of the whole node is empty. It is zero while the call is open.
	asked map[string]time.Time
}

func newCalls() *calls {
	return &calls{due: map[*time.Time]struct{}{}, asked: map[string]time.Time{}}
}

// begin notes a call that counts toward a stall. done takes its outcome.
func (c *calls) begin(budget time.Duration) (done func(failed, whole bool)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	due := new(time.Now().Add(budget))
	c.due[due] = struct{}{}
	return func(failed, whole bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.due, due)
		if failed {
			c.failed = time.Now()
		} else if whole {
			c.failed = time.Time{}
		}
	}
}

// stalled reports whether a call is overdue.
func (c *calls) stalled() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for due := range c.due {
		if !time.Now().Before(*due) {
			return true
		}
	}
	return false
}

// overdue returns by how much the oldest call is, or zero.
func (c *calls) overdue() (longest time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for due := range c.due {
		longest = max(longest, time.Since(*due))
	}
	return longest
}

// troubled reports whether the runtime cannot answer for the whole node.
func (c *calls) troubled() bool {
	stalled := c.stalled()
	c.mu.Lock()
	defer c.mu.Unlock()
	return stalled || time.Since(c.failed) < interest
}

// claim returns nil if a call of ours about id is open, or began less than
// interval ago. Otherwise one is to be made, and done called after it.
func (c *calls) claim(id string, interval time.Duration) (done func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if last, ok := c.asked[id]; ok && (last.IsZero() || now.Sub(last) < interval) {
		return nil
	}
	c.asked[id] = time.Time{}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.asked[id] = now
	}
}

// forget drops the calls that ended, and began over age ago.
func (c *calls) forget(age time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.asked, func(_ string, at time.Time) bool { return !at.IsZero() && time.Since(at) > age })
}
