package execsync

import (
	"context"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
)

// unstartedMemory is how long a container counts as stuck with no further exec to show it.
const unstartedMemory = 5 * time.Minute

// stall is a time in which a container's execs were seen not to start. Its zero value is none.
type stall struct {
	since, until time.Time
}

// look also notes whether the container starts its execs.
func (r *request) look(ctx context.Context, call execwatch.Call) execwatch.Sighting {
	r.opts.Busy()
	seen := call.Look(ctx)
	r.tally.noteStart(r, seen.Phase >= execwatch.Running)
	return seen
}

func (t *tally) noteStart(r *request, started bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch c := t.containers[r.container.ID]; {
	case c == nil:
	case started:
		c.stall = stall{}
	case time.Since(c.stall.until) > unstartedMemory:
		c.stall = stall{since: r.arrived, until: time.Now()}
	default:
		c.stall.until = time.Now()
	}
}

// Unstarted names the running containers in which no exec has started for at least d.
func (h *Handler) Unstarted(d time.Duration) []string {
	h.tally.mu.Lock()
	defer h.tally.mu.Unlock()
	var names []string
	for _, c := range h.tally.containers {
		if time.Since(c.stall.until) <= unstartedMemory && c.stall.until.Sub(c.stall.since) >= d && h.opts.Index.Runs(c.ID) {
			names = append(names, c.Pod.Namespace+"/"+c.Pod.Name+"/"+c.Name)
		}
	}
	slices.Sort(names)
	return names
}
