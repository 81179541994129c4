package stuckshim

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
)

const (
	// tick is how often a shim is pinged during a stop, and the unit in which its silence is counted.
	tick = time.Second
	// longestHold is how long an error is withheld with nothing done. Sent again
	// any later, the stop would reach kubelet's deadline before its grace period ends.
	longestHold = cri.RequestTimeout - 10*time.Second
)

// watch follows one pod's shim while a stop is in flight or a ping is open. A
// stuck shim keeps every request that it is sent, so at most one ping is open.
type watch struct {
	*Handler
	pod   index.Pod
	podID string
	shim  Shim
	woken chan struct{}

	// terminating is set once kubelet has asked to stop the sandbox, which it does not for a restart.
	terminating atomic.Bool

	// These are under the Handler's lock. report is nil unless the shim is unresponsive.
	arrivals []*stop
	report   *Unresponsive

	// The rest belongs to run.
	stops []*stop
	// pinged is when the open ping was sent, or zero.
	pinged  time.Time
	silence time.Duration
	// signalled holds the containers that have had their stop signal, and stopped the
	// requests of those whose stop is done. Both outlast the calls, which kubelet repeats.
	signalled map[subject]bool
	stopped   map[subject]*request
	// spared says why the shim still runs, or is empty. settled is set once it has been killed, or would have been.
	spared  string
	settled map[config.Mode]bool
}

// subject keeps what was done to a container apart from what would have been.
type subject struct {
	id   string
	mode config.Mode
}

func newWatch(h *Handler, c *index.Container, shim Shim) *watch {
	return &watch{
		Handler: h, pod: c.Pod, podID: c.PodID, shim: shim, woken: make(chan struct{}, 1),
		signalled: map[subject]bool{}, stopped: map[subject]*request{}, settled: map[config.Mode]bool{},
	}
}

// wake has the watch look at its calls now. w may be nil.
func (w *watch) wake() {
	if w == nil {
		return
	}
	select {
	case w.woken <- struct{}{}:
	default:
	}
}

func (w *watch) run(ctx context.Context) {
	defer w.abandon()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	answers := make(chan struct{}, 1)
	ping := func() {
		w.pinged = time.Now()
		rescue.Go(func() {
			defer func() { answers <- struct{}{} }()
			w.shim.Ping(ctx)
		})
	}
	for ping(); w.admit(); {
		select {
		case <-ctx.Done():
			return
		case <-w.woken:
		case <-answers:
			w.answered(ctx, time.Since(w.pinged) < tick)
			w.pinged = time.Time{}
		case <-ticker.C:
			if w.pinged.IsZero() {
				// A stop that was taken over goes on, though the shim is back.
				w.advance(ctx, answers)
				ping()
			} else if len(answers) == 0 {
				w.countSilence(ctx)
				w.advance(ctx, answers)
			}
		}
	}
}

// admit takes up the calls that have arrived, and lets go of those that are no
// longer ours. It reports false, and takes no more, when there is nothing left to watch.
func (w *watch) admit() bool {
	w.mu.Lock()
	arrivals := w.arrivals
	w.arrivals = nil
	w.mu.Unlock()
	for _, s := range arrivals {
		if s.mode == config.Audit && slices.ContainsFunc(w.stops, func(other *stop) bool { return other.subject() == s.subject() }) {
			continue
		}
		// As with the runtime, a repeated stop brings no second signal, and a whole grace period.
		if _, done := w.stopped[s.subject()]; w.signalled[s.subject()] && !done {
			s.graceFrom, s.takenOver = time.Now(), true
		}
		w.stops = append(w.stops, s)
	}
	w.prune()

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.report = nil; w.silence >= unresponsiveAfter {
		w.report = &Unresponsive{Pod: w.pod, PID: w.shim.PID(), Since: w.pinged, Spared: w.spared}
	}
	if len(w.stops)+len(w.arrivals) == 0 && w.pinged.IsZero() {
		delete(w.watches, w.podID)
		return false
	}
	return true
}

func (s *stop) subject() subject {
	if s.container == nil {
		return subject{mode: s.mode}
	}
	return subject{s.container.ID, s.mode}
}

// prune lets go of each call whose caller has left or whose mode has changed, and of those that the shim is back for.
func (w *watch) prune() {
	answering := w.pinged.IsZero()
	w.release(func(s *stop) (outcome, bool) {
		switch {
		case w.weakestMode(s.subjects) != s.mode && s.failed.Load() && answering && !s.over():
			return repeat, true
		case w.weakestMode(s.subjects) != s.mode:
			return passOn, true
		case s.mode == config.Audit:
			return passOn, answering
		case s.over():
			return passOn, true
		case s.done:
			return conclude, answering
		case s.takenOver || !s.failed.Load():
			return passOn, false
		case !answering && time.Since(s.arrived) > longestHold:
			return passOn, true
		case s.sawSilence:
			return repeat, answering
		default:
			return passOn, answering
		}
	})
}

// release gives the stops that pick chooses their outcomes, and forgets them.
func (w *watch) release(pick func(*stop) (outcome, bool)) {
	w.stops = slices.DeleteFunc(w.stops, func(s *stop) bool {
		o, picked := pick(s)
		if picked {
			s.decide(o)
		}
		return picked
	})
}

// abandon leaves no call waiting, also after a panic.
func (w *watch) abandon() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[w.podID] == w {
		delete(w.watches, w.podID)
	}
	for _, s := range slices.Concat(w.stops, w.arrivals) {
		s.decide(passOn)
	}
}

// answered starts the silence anew. If the shim promptly answers for a container too,
// the runtime has got the stop signal through for a call that it has not failed.
func (w *watch) answered(ctx context.Context, prompt bool) {
	w.silence, w.spared = 0, ""
	for _, s := range w.stops {
		s.silence, s.sawSilence = 0, s.sawSilence || !prompt
		if prompt && s.graceFrom.IsZero() && !s.failed.Load() && (s.container == nil || w.shim.AnswersFor(ctx, s.container)) {
			s.graceFrom = time.Now()
		}
	}
}

// countSilence adds one tick at most, so that time in which criguard itself stood still is not held against the shim.
func (w *watch) countSilence(ctx context.Context) {
	if !w.shim.CouldAnswer(ctx) {
		return
	}
	w.silence += tick
	for _, s := range w.stops {
		s.silence, s.sawSilence = s.silence+tick, true
	}
}
