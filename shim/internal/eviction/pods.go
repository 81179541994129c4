package eviction

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/evictionsignal"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
)

const (
	// sameStop is the longest gap between two calls of one stop, as between a
	// hook and its StopContainer, or a container and its sidecar.
	sameStop = 2 * time.Second
	// viewLag is how much later than kubelet criguard may learn of a deletion.
	viewLag = 2 * time.Second
	// retention is how long after its last call a stop is remembered, at least.
	retention = time.Minute
)

// pod is the stop of one pod, under the Handler's lock.
type pod struct {
	index.Pod
	began, ended time.Time
	// deadline is when the grace period is over.
	deadline  time.Time
	underSoft bool
	// deleted is set if the pod was when its stop began. One that is deleted later may have been evicted first.
	deleted bool
	// preempted is zero until it has been. audited is set once it would have been.
	preempted time.Time
	audited   bool
	// calls counts those in flight for each container.
	calls map[*index.Container]int
}

// track counts a call as part of its pod's stop, if isStop says so, until done
// is called. The container is looked up beside the call.
func (h *Handler) track(ctx context.Context, id string, isStop func(*index.Container) (grace time.Duration, ok bool)) (done func()) {
	arrived := time.Now()
	ctx, done = context.WithCancel(ctx)
	rescue.Go(func() {
		c := h.lookUp(ctx, id, &arrived)
		if c == nil {
			return
		}
		grace, ok := isStop(c)
		if !ok {
			return
		}
		p, preempted := h.enter(c, arrived, grace, slices.ContainsFunc(h.opts.Signals(), func(s evictionsignal.Reading) bool { return s.Soft.Crossed() }))
		defer h.leave(p, c)
		if settings := h.opts.Settings(); preempted && settings.Mode == config.Enforce && !h.exempts(settings, c.Pod) {
			h.stop(ctx, c)
		}
		<-ctx.Done()
	})
	return done
}

// lookUp tries until the call ends, and then returns nil.
func (h *Handler) lookUp(ctx context.Context, id string, arrived *time.Time) *index.Container {
	h.mu.Lock()
	h.unknown[arrived] = struct{}{}
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.unknown, arrived)
	}()
	for {
		if c, err := h.opts.Index.Lookup(ctx, id); err == nil || errors.Is(err, index.ErrNotRunning) {
			return c
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(tick):
		}
	}
}

// enter reports whether the pod has been preempted.
func (h *Handler) enter(c *index.Container, arrived time.Time, grace time.Duration, underSoft bool) (*pod, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// kubelet began to stop the container with a hook that made no call.
	began := arrived
	if c.PreStopSleep != nil {
		began = arrived.Add(-*c.PreStopSleep)
	}
	p := h.pods[c.Pod.UID]
	if p == nil || len(p.calls) == 0 && (began.Sub(p.ended) > sameStop || c.Started.After(p.began)) {
		p = &pod{Pod: c.Pod, began: began, underSoft: underSoft, calls: map[*index.Container]int{}}
		h.pods[p.UID], p.deleted = p, h.opts.Pods.Pod(c.Pod).Deleted()
		h.passes.StopBegins(began)
	}
	p.calls[c]++
	p.ended, p.deadline = time.Time{}, arrived.Add(grace)
	return p, !p.preempted.IsZero()
}

func (h *Handler) leave(p *pod, c *index.Container) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.calls[c]--; p.calls[c] == 0 {
		delete(p.calls, c)
	}
	if len(p.calls) == 0 {
		p.ended = time.Now()
		h.passes.StopEnds(p.ended)
	}
}

// situation also forgets the stops that no longer matter.
func (h *Handler) situation(settings config.Eviction) Situation {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	s := Situation{Now: now, HardTimeout: settings.Patience}
	s.LastPass, s.LastSign = h.passes.Last(now)
	for arrived := range h.unknown {
		s.Stops = append(s.Stops, Stop{Began: *arrived})
	}
	over := func(p *pod) bool { return len(p.calls) == 0 && p.ended.Before(s.LastPass) }
	maps.DeleteFunc(h.pods, func(_ string, p *pod) bool {
		age := now.Sub(p.ended)
		return len(p.calls) == 0 && age > retention && (over(p) || s.LastPass.IsZero() || age > time.Hour)
	})
	for _, p := range h.pods {
		// kubelet evicts no critical pod, so it cannot be waiting for one.
		spec := h.opts.Pods.Pod(p.Pod)
		if over(p) || spec != nil && spec.Critical {
			continue
		}
		p.deleted = p.deleted || now.Sub(p.began) < viewLag && spec.Deleted()
		stop := Stop{Pod: p.UID, Began: p.began, Ended: p.ended, UnderSoft: p.underSoft, Preempted: p.preempted}
		stop.Exempt, stop.Deleted = h.exempts(settings, p.Pod), p.deleted
		s.Stops = append(s.Stops, stop)
	}
	return s
}

func (h *Handler) exempts(settings config.Eviction, p index.Pod) bool {
	return settings.Exempts(config.Subject{Namespace: p.Namespace, PodLabels: h.opts.Pods.Pod(p).CurrentLabels(p)})
}
