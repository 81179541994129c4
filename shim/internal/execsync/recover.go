package execsync

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/timeouts/verdict"
)

const (
	// trailLife is how long after its deadline an exec is still looked for.
	// With time, its pids may come to mean other processes.
	trailLife = 30 * time.Second
	// startPatience is how long one that was starting at the break is waited for.
	startPatience = 10 * time.Second
	recoverPoll   = 250 * time.Millisecond
)

// note returns what keeps the request's record up to date, or nil if it needs none.
func (r *request) note() func(execwatch.Trail) {
	if r.kind != config.Probe || r.limit == 0 || r.settings.Mode != config.Enforce {
		return nil
	}
	r.entry = r.opts.Journal.Entry(journal.Exec)
	return func(t execwatch.Trail) { r.entry.Set(r.content(t)) }
}

func (r *request) content(t execwatch.Trail) journal.Content {
	return journal.Content{Time: t.NotBefore.Add(r.limit), Container: r.container.ID, Trail: t}
}

// Recover ends, at their deadlines, the probes that were in flight when a
// criguard before this one ended. It does not block.
func (h *Handler) Recover(ctx context.Context) {
	for _, record := range h.opts.Journal.Others(journal.Exec) {
		if !record.Orphaned() {
			continue
		}
		// As ours it is taken up once, and again if we crash too.
		entry := h.opts.Journal.Entry(journal.Exec)
		if entry.Set(record.Content); !h.opts.Journal.Drop(record) {
			entry.Remove()
			continue
		}
		h.background.Go(ctx, func(ctx context.Context) {
			defer entry.Remove()
			h.recover(ctx, record.Content)
		})
	}
}

// recover ends the exec of a call that has broken, at its deadline.
func (h *Handler) recover(ctx context.Context, record journal.Content) {
	limit := record.Time.Until() - record.Trail.NotBefore.Until()
	looking, cancel := context.WithTimeout(ctx, record.Time.Until()+trailLife)
	defer cancel()
	container, leftover := h.findLeftover(looking, record)
	if leftover == nil {
		return
	}
	seen, since := leftover.Look(looking), time.Now()
	for seen.Phase == execwatch.Starting && time.Since(since) < startPatience && pause(looking, recoverPoll) {
		seen = leftover.Look(looking)
	}
	if seen.Exec == nil {
		return
	}

	h.opts.Busy()
	r := &request{Handler: h, arrived: record.Trail.NotBefore.Time(), container: container, settings: h.opts.Settings(container)}
	// The ties are read now, as the runtime is about to close the exec's pipes.
	family := r.family(*seen.Exec, r.survey(), &finding{})
	if !pause(ctx, time.Until(seen.Started.Add(limit+verdict.Grace))) || leftover.Attended(ctx) {
		return
	}
	now := leftover.Look(ctx)
	enforced := !h.opts.Bypassed() && h.opts.Settings(container).Mode == config.Enforce
	if enforced && now.Exec != nil && now.Exec.Leader == seen.Exec.Leader {
		r.endBroken(ctx, *seen.Exec, family, now.Phase == execwatch.Exited)
	}
}

// findLeftover waits for a runtime that is away too.
func (h *Handler) findLeftover(ctx context.Context, record journal.Content) (*index.Container, execwatch.Leftover) {
	for ctx.Err() == nil {
		container, err := h.opts.Index.Lookup(ctx, record.Container)
		if err == nil && container.Host != nil {
			return container, h.opts.Watcher.Recover(ctx, container, record.Trail)
		}
		if status.Code(err) != codes.Unavailable && status.Code(err) != codes.Unknown || errors.Is(err, index.ErrNotRunning) {
			break
		}
		pause(ctx, recoverPoll)
	}
	return nil, nil
}

// pause reports false if ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
