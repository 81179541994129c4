package execsync

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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

// death is the time in which a container was seen to be dead. Its zero value is none.
type death struct {
	first, latest time.Time
}

// provesDead reports whether a probe's error, and the container's cgroup, have
// shown for exitLag that the container is dead. retry is true of kubelet's second
// and third try.
func (c *call) provesDead(err error) (dead, retry bool) {
	if c.asked == 0 || status.Code(err) != codes.NotFound {
		return false, false
	}
	ctx, cancel := context.WithTimeout(c.stopping, deadTimeout)
	defer cancel()
	if !c.opts.Containers.Dead(ctx, c.container.ID) {
		return false, false
	}
	c.registry.mu.Lock()
	defer c.registry.mu.Unlock()
	d := &c.registry.probed(c.container).death
	if d.first.IsZero() {
		d.first = time.Now()
	}
	retry, d.latest = time.Since(d.latest) < retryGap, time.Now()
	return time.Since(d.first) >= exitLag, retry
}
