package containerd

import (
	"context"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
)

const (
	// cancelPatience is how long the exit that a cancel causes is waited for.
	// On a node with no CPU to spare it can take over 2 s.
	cancelPatience = 5 * time.Second
	// cancelSettle is how long a second exit is waited for, which would make
	// the first ambiguous.
	cancelSettle = 10 * time.Millisecond
)

// call is an [execwatch.Call]. container and entry are under the watcher's lock.
type call struct {
	watcher   *Watcher
	target    *index.Container
	notBefore proc.Ticks
	container *container
	entry     *entry
}

func (c *call) Timeout() int64 {
	return c.entry.timeout
}

func (c *call) Look(ctx context.Context) execwatch.Sighting {
	s, overran := c.look(ctx)
	if s.Phase != execwatch.Running || s.Exec == nil || overran {
		return s
	}
	// A stuck shim sends no exit event.
	if runs, err := s.Exec.LeaderRuns(); err == nil && !runs {
		s.Phase = execwatch.Exited
	}
	return s
}

// look also reports whether the runtime's own timer has killed the leader.
func (c *call) look(ctx context.Context) (s execwatch.Sighting, overran bool) {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	if !c.container.trusts(time.Now(), c.entry) {
		c.inquire(ctx)
	}
	m := c.container.match(time.Now(), c.entry)
	s.Phase, s.Started = m.phase(c.entry)
	if m.proved && s.Phase >= execwatch.Running {
		s.Exec = c.lineage(m.candidates[0])
		overran = c.entry.timedOut(m.candidates[0])
	}
	return s, overran
}

func (c *call) Identify(ctx context.Context, cancel func() bool) *proctree.Exec {
	if c.target.Host == nil {
		return nil
	}
	if exec := c.takeProved(); exec != nil {
		return exec
	}
	select {
	case c.container.cancelling <- struct{}{}:
		defer func() { <-c.container.cancelling }()
	case <-ctx.Done():
		return nil
	}
	// The cancels before ours may have left only one candidate.
	if exec := c.takeProved(); exec != nil {
		return exec
	}
	return c.takeCancelled(ctx, cancel)
}

func (c *call) takeProved() *proctree.Exec {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	m := c.container.match(time.Now(), c.entry)
	if phase, _ := m.phase(c.entry); !m.proved || phase != execwatch.Running {
		return nil
	}
	c.container.take(c.entry, m.candidates[0])
	return c.lineage(m.candidates[0])
}

// takeCancelled cancels the call. containerd then kills exactly that call's
// leader, and the exit event names it.
func (c *call) takeCancelled(ctx context.Context, cancel func() bool) *proctree.Exec {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	since := time.Now()
	candidates := c.container.match(since, c.entry).candidates
	if !cancel() {
		return nil
	}

	until := since.Add(cancelPatience)
	for ctx.Err() == nil && time.Now().Before(until) {
		c.watcher.await(ctx, c.container, until)
		if killed := c.container.victims(c.entry, candidates, since); len(killed) > 0 {
			until = killed[0].exited.Add(cancelSettle)
		}
	}
	killed := c.container.victims(c.entry, candidates, since)
	if len(killed) != 1 {
		return nil
	}
	c.container.take(c.entry, killed[0])
	return c.lineage(killed[0])
}

func (c *call) Times() execwatch.Times {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	x := c.entry.claim
	if x == nil || x.started.IsZero() {
		return execwatch.Times{Started: c.entry.forwarded}
	}
	return execwatch.Times{Started: x.started, Seen: true, Exited: x.exited, Failed: x.status != 0}
}

func (c *call) Done(failed bool) {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	c.container.leave(time.Now(), c.entry, failed)
	c.container.notify()
	c.watcher.release(c.target.ID, c.container)
}

func (c *call) lineage(x *exec) *proctree.Exec {
	host := c.target.Host
	if host == nil {
		return nil
	}
	return &proctree.Exec{
		Host:      *host,
		Leader:    x.pid,
		NotBefore: c.notBefore,
		NotAfter:  x.bornBy,
		Monitor:   host.Monitor,
		Shared:    &shim{call: c, exec: x},
	}
}
