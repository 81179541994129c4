package execsync

import (
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/probestats"
)

const (
	// kubelet tries a probe that errors twice more, each try right after the last.
	retries  = 2
	retryGap = time.Second / 2
)

// circuit is the node's breaker, and the answers that kubelet's retries get.
type circuit struct {
	settings func() config.Circuit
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

func newCircuit(settings func() config.Circuit, log *zap.Logger) *circuit {
	return &circuit{settings: settings, log: log, answers: map[breaker.Probe]*heldAnswer{}}
}

func (r *request) subject() breaker.Probe {
	return breaker.Probe{Container: r.container.ID, Pod: r.container.Pod.UID, Started: r.container.Started, Command: r.hash}
}

// arrive returns the answer to a retry, or nil if the command is to run.
func (c *circuit) arrive(r *request) error {
	if r.asked == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.breaker.See(r.subject())
	a := c.answers[r.subject()]
	if a == nil || a.left == 0 || time.Since(a.given) > retryGap || r.settings.Mode != config.Enforce {
		return nil
	}
	a.left, a.given = a.left-1, time.Now()
	return a.err
}

// finish notes a run that criguard has not failed.
func (c *circuit) finish(r *request, run probestats.Run) {
	if r.asked == 0 || run.Enforced != probestats.Passed && run.Enforced != probestats.Failed {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.breaker.Finish(time.Now(), c.settings(), r.subject(), run.Enforced == probestats.Passed)
}

// timeOut notes a timeout, and returns why it is held back, or nil. One that is
// only audited tells of the node too, but is never held.
func (c *circuit) timeOut(r *request, reason criguardv1.Reason) *criguardv1.Hold {
	if r.asked == 0 || reason == criguardv1.Reason_REASON_CANNOT_RUN {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	hold, state := c.breaker.TimeOut(time.Now(), c.settings(), r.subject())
	c.tell(state)
	if hold == breaker.NotHeld || r.settings.Mode != config.Enforce {
		return nil
	}
	c.held++
	cause := criguardv1.HoldCause_HOLD_CAUSE_SHORT_CIRCUIT
	if hold == breaker.FailedStartup {
		cause = criguardv1.HoldCause_HOLD_CAUSE_FAILED_STARTUP
	}
	return &criguardv1.Hold{Cause: cause, TimingOut: uint32(state.TimingOut), Probed: uint32(state.Probed)}
}

// expectRetries keeps a held answer. A liveness and a readiness probe with one
// command have their retries each.
func (c *circuit) expectRetries(r *request, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := &heldAnswer{err: err, left: retries, given: time.Now()}
	if a := c.answers[r.subject()]; a != nil && time.Since(a.given) <= retryGap {
		next.left += a.left
	}
	c.answers[r.subject()] = next
}

func (c *circuit) tell(s breaker.State) {
	counts := []zap.Field{zap.Int("timingOut", s.TimingOut), zap.Int("probed", s.Probed), zap.Int("pods", s.Pods)}
	switch open := !s.Opened.IsZero(); {
	case open && c.logged.Opened.IsZero():
		c.log.Error("the short circuit is open: timeouts of probes are held back from kubelet", counts...)
	case !open && !c.logged.Opened.IsZero():
		c.log.Warn("the short circuit has closed", counts...)
	case s.Released > c.logged.Released:
		c.log.Warn("the short circuit has released a container, as maxHold is over", counts...)
	}
	c.logged = s
}

func (c *circuit) prune(runs func(id string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.breaker.Keep(runs)
	c.tell(c.breaker.State(time.Now(), c.settings()))
	maps.DeleteFunc(c.answers, func(_ breaker.Probe, a *heldAnswer) bool { return time.Since(a.given) > retryGap })
}

// Circuit describes the short circuit now.
func (h *Handler) Circuit() *criguardv1.ShortCircuit {
	c := h.circuit
	c.mu.Lock()
	defer c.mu.Unlock()
	settings := c.settings()
	s := c.breaker.State(time.Now(), settings)
	c.tell(s)
	described := &criguardv1.ShortCircuit{
		Probed: uint32(s.Probed), TimingOut: uint32(s.TimingOut), Pods: uint32(s.Pods), Released: uint32(s.Released), Held: c.held,
	}
	if settings.MaxUnhealthy != nil {
		described.MaxUnhealthy = settings.MaxUnhealthy.String()
	}
	if !s.Opened.IsZero() {
		described.OpenSince = timestamppb.New(s.Opened)
	}
	return described
}
