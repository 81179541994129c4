package stops

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/timeouts/eviction"
	"github.com/criguard/criguard/timeouts/policy"
)

const (
	// sameStop is the longest gap between two calls of one stop, as between a
	// hook and its StopContainer, or a container and its sidecar.
	sameStop = 2 * time.Second
	// cutLasts is how long after its last call a pod that was cut has its further stops cut too.
	cutLasts = time.Minute

	maxGraceSeconds = math.MaxInt32
)

// pod is the stop of one pod, under the Handler's lock.
type pod struct {
	index.Pod
	began, ended time.Time
	// deadline is when the grace period is over.
	deadline  time.Time
	underSoft bool
	// cut is the mode in which it was cut, if it was.
	cut policy.Mode
	// calls counts those in flight for each container.
	calls map[*index.Container]int
}

// track counts a call as part of its pod's stop, if isStop says so, until done
// is called. The container is looked up beside the call.
func (h *Handler) track(ctx context.Context, id string, isStop func(*index.Container) (grace time.Duration, ok bool)) (done func()) {
	arrived := time.Now()
	ctx, done = context.WithCancel(ctx)
	go func() {
		// A container that cannot be looked up does not run.
		c, _ := h.opts.Index.Lookup(ctx, id)
		if c == nil {
			return
		}
		grace, ok := isStop(c)
		if !ok {
			return
		}
		p, cut := h.enter(c, arrived, grace, slices.ContainsFunc(h.opts.Signals(), func(s *criguardv1.Signal) bool {
			return s.GetSoft().GetCrossedSince() != nil
		}))
		defer h.leave(p, c)
		if cut && h.opts.Settings().Mode == policy.Enforce {
			h.stop(ctx, c)
		}
		<-ctx.Done()
	}()
	return done
}

// enter reports whether the pod has been cut.
func (h *Handler) enter(c *index.Container, arrived time.Time, grace time.Duration, underSoft bool) (*pod, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.pods[c.Pod.UID]
	if p == nil || len(p.calls) == 0 && !p.goesOn(arrived, c) {
		p = &pod{Pod: c.Pod, began: arrived, underSoft: underSoft, calls: map[*index.Container]int{}}
		h.pods[p.UID] = p
	}
	p.calls[c]++
	p.ended, p.deadline = time.Time{}, arrived.Add(grace)
	return p, p.cut == policy.Enforce
}

// goesOn reports whether a call is part of a stop that has no call in flight. A
// container that has started since shows that the pod lives on.
func (p *pod) goesOn(arrived time.Time, c *index.Container) bool {
	gap := arrived.Sub(p.ended)
	return c.Started.Before(p.began) && (gap < sameStop || p.cut != "" && gap < cutLasts)
}

func (h *Handler) leave(p *pod, c *index.Container) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.calls[c]--; p.calls[c] == 0 {
		delete(p.calls, c)
	}
	if len(p.calls) == 0 {
		p.ended = time.Now()
	}
}

// situation also forgets the stops that no longer matter.
func (h *Handler) situation(settings policy.Eviction) eviction.Situation {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	s := eviction.Situation{Now: now, LastPass: h.passes.Last(now), Patience: settings.Patience}
	over := func(p *pod) bool { return len(p.calls) == 0 && p.ended.Before(s.LastPass) }
	maps.DeleteFunc(h.pods, func(_ string, p *pod) bool {
		age := now.Sub(p.ended)
		return len(p.calls) == 0 && age > cutLasts && (over(p) || s.LastPass.IsZero() || age > time.Hour)
	})
	for _, p := range h.pods {
		if over(p) {
			continue
		}
		stop := eviction.Stop{Pod: p.UID, Began: p.began, Ended: p.ended, UnderSoft: p.underSoft, Cut: p.cut == policy.Enforce}
		stop.Exempt = settings.Exempts(policy.Subject{Namespace: p.Namespace, PodLabels: p.Labels})
		s.Stops = append(s.Stops, stop)
	}
	return s
}
