package execsync

import (
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts"
)

const (
	// kubelet tries a probe that errors twice more, each try right after the last.
	retries  = 2
	retryGap = time.Second / 2
)

// circuit is the node's breaker, and the answers that kubelet's retries get.
type circuit struct {
	settings func() config.Circuit
	pods     Pods
	log      *zap.Logger

	mu      sync.Mutex
	breaker breaker.Breaker
	// logged is the state that the log last told of.
	logged  breaker.State
	held    uint64
	answers map[breaker.Probe]*heldAnswer
}

type heldAnswer struct {
	err error
	// left is how many retries are still expected, and given when the last answer was.
	left  int
	given time.Time
}

func newCircuit(settings func() config.Circuit, pods Pods, log *zap.Logger) *circuit {
	return &circuit{settings: settings, pods: pods, log: log, answers: map[breaker.Probe]*heldAnswer{}}
}

func (c *call) subject() breaker.Probe {
	return breaker.Probe{Container: c.container.ID, Pod: c.container.Pod.UID, Started: c.container.Started, Command: uint64(c.key)}
}

// arrive returns the answer to a retry, or nil if the command is to run.
func (b *circuit) arrive(c *call) error {
	if c.asked == 0 {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.breaker.See(c.subject())
	a := b.answers[c.subject()]
	if a == nil || a.left == 0 || time.Since(a.given) > retryGap || c.settings.Mode != config.Enforce {
		return nil
	}
	a.left, a.given = a.left-1, time.Now()
	return a.err
}

// finish notes a run that criguard has not failed.
func (b *circuit) finish(c *call, run probestats.Run) {
	if c.asked == 0 || run.Enforced != probestats.Passed && run.Enforced != probestats.Failed {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.breaker.Finish(time.Now(), b.settings(), c.subject(), run.Enforced == probestats.Passed)
}

// timeOut notes a timeout, and returns why it is held back. One that is only
// audited tells of the node too, but is never held. A readiness probe's does neither:
// it restarts nothing, and holding it would keep traffic on a dead replica.
func (b *circuit) timeOut(c *call, reason timeouts.Reason) (breaker.Hold, breaker.State) {
	if c.asked == 0 || reason == timeouts.CannotRun || slices.Equal(c.kinds, []probestats.Kind{probestats.Readiness}) {
		return breaker.NotHeld, breaker.State{}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	hold, state := b.breaker.TimeOut(time.Now(), b.settings(), c.subject())
	b.tell(state)
	if hold == breaker.NotHeld || c.settings.Mode != config.Enforce {
		return breaker.NotHeld, state
	}
	b.held++
	return hold, state
}

// expectRetries keeps a held answer. A liveness and a readiness probe with one
// command have their retries each.
func (b *circuit) expectRetries(c *call, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	next := &heldAnswer{err: err, left: retries, given: time.Now()}
	if a := b.answers[c.subject()]; a != nil && time.Since(a.given) <= retryGap {
		next.left += a.left
	}
	b.answers[c.subject()] = next
}

func (b *circuit) tell(s breaker.State) {
	counts := []zap.Field{zap.Int("timingOut", s.TimingOut), zap.Int("probed", s.Probed), zap.Int("pods", s.Pods)}
	switch open := !s.Opened.IsZero(); {
	case open && b.logged.Opened.IsZero():
		b.log.Error("the short circuit is open: timeouts of probes are held back from kubelet", counts...)
		b.openEvent()
	case !open && !b.logged.Opened.IsZero():
		b.log.Warn("the short circuit has closed", counts...)
	case s.Released > b.logged.Released:
		b.log.Warn("the short circuit has released a container, as maxHold is over", counts...)
	}
	b.logged = s
}

func (b *circuit) prune(runs func(id string) bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.breaker.Keep(runs)
	b.tell(b.breaker.State(time.Now(), b.settings()))
	maps.DeleteFunc(b.answers, func(_ breaker.Probe, a *heldAnswer) bool { return time.Since(a.given) > retryGap })
}

// Circuit describes the short circuit now.
func (h *Handler) Circuit() breaker.Status {
	b := h.circuit
	b.mu.Lock()
	defer b.mu.Unlock()
	settings := b.settings()
	state := b.breaker.State(time.Now(), settings)
	b.tell(state)
	return breaker.Status{State: state, MaxUnhealthy: settings.MaxUnhealthy, Held: b.held}
}
