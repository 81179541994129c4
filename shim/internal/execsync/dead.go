package execsync

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/timeouts"
)

// CRI-O learns of a container's exit from conmon. If that died first, CRI-O lists
// the container as running for good and answers its probes with NotFound, which
// kubelet ignores.

const (
	// exitLag is how long a runtime gets to notice an ordinary exit.
	exitLag = 2 * time.Second
	// deadTimeout bounds the question to the runtime.
	deadTimeout = time.Second
)

var deadContainer = finding{reason: timeouts.CannotRun, runtimeError: "the container's processes are gone, but the runtime lists it as running"}

// deaths has the time in which each container was seen to be dead. Its zero value is ready to use.
type deaths struct {
	mu   sync.Mutex
	seen map[string]death
}

type death struct {
	first, latest time.Time
}

// provesDead reports whether a probe's error, and the container's cgroup, have
// shown for exitLag that the container is dead. retry is true of kubelet's second
// and third try.
func (h *Handler) provesDead(c *call, err error) (dead, retry bool) {
	if c.Asked == 0 || status.Code(err) != codes.NotFound {
		return false, false
	}
	ctx, cancel := context.WithTimeout(h.stopping, deadTimeout)
	defer cancel()
	if !h.opts.Containers.Dead(ctx, c.Container.ID) {
		return false, false
	}
	before := h.deaths.note(c.Container.ID)
	return !before.first.IsZero() && time.Since(before.first) >= exitLag, time.Since(before.latest) < breaker.RetryGap
}

// note returns what was on record before.
func (d *deaths) note(id string) death {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.seen == nil {
		d.seen = map[string]death{}
	}
	before := d.seen[id]
	d.seen[id] = death{first: cmp.Or(before.first, time.Now()), latest: time.Now()}
	return before
}

func (d *deaths) prune(exists func(id string) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.seen, func(id string, _ death) bool { return !exists(id) })
}
