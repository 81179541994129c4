package execsync

import (
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/process"
)

// unstartedMemory is how long a container counts as stuck with no further exec to show it.
const unstartedMemory = 5 * time.Minute

// stall is a time in which a container's execs were seen not to start. Its zero value is none.
type stall struct {
	since, until time.Time
}

// noteStart notes whether the container starts its execs.
func (r *registry) noteStart(c *call, phase process.Phase) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch pc := r.containers[c.container.ID]; {
	case pc == nil || phase == process.Unknown:
	case phase != process.Starting:
		pc.stall = stall{}
	case time.Since(pc.stall.until) > unstartedMemory:
		pc.stall = stall{since: c.arrived, until: time.Now()}
	default:
		pc.stall.until = time.Now()
	}
}

// Unstarted names the running containers in which no exec has started for at least d.
func (h *Handler) Unstarted(d time.Duration) []string {
	h.registry.mu.Lock()
	defer h.registry.mu.Unlock()
	var names []string
	for _, c := range h.registry.containers {
		if time.Since(c.stall.until) <= unstartedMemory && c.stall.until.Sub(c.stall.since) >= d && h.opts.Containers.Runs(c.ID) {
			names = append(names, c.Pod.Namespace+"/"+c.Pod.Name+"/"+c.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Stalled reports whether the container's latest exec was seen not to start,
// however long ago: kubelet sends no more probes once it has chosen to restart it.
func (h *Handler) Stalled(containerID string) bool {
	h.registry.mu.Lock()
	defer h.registry.mu.Unlock()
	c := h.registry.containers[containerID]
	return c != nil && !c.stall.until.IsZero()
}
