package containerd

import (
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
)

const (
	// killedStatus is the exit status of a process that SIGKILL ended.
	killedStatus = 137
	// minWindow is the least time by which a stranger's exec is assumed able
	// to overtake a call's own.
	minWindow = 100 * time.Millisecond
	// The runtime's timer is seen to fire within this of its setting.
	timerSlack = 400 * time.Millisecond
)

// match is what a ledger can say about which exec is a call's.
type match struct {
	// candidates are the execs that the call is timed by.
	candidates []*exec
	// proved is true if the only candidate is the call's.
	proved bool
}

// trusts reports whether nothing has ever spoken against e's claim.
func (l *ledger) trusts(now time.Time, e *entry) bool {
	l.confirm(now)
	return e.claim != nil && e.confirmed && !e.doubted && !e.contended
}

func (l *ledger) match(now time.Time, e *entry) match {
	if e.claim == nil {
		l.adopt(now, e)
	}
	if e.claim == nil {
		return match{}
	}
	if l.trusts(now, e) {
		return match{[]*exec{e.claim}, true}
	}
	possible := slices.DeleteFunc(slices.Clone(e.pool), func(x *exec) bool { return !e.mayOwn(now, x) })
	if len(possible) == 0 {
		return match{}
	}
	// Its own exec may be among those that other calls are still waiting for.
	if e.contended && e.contendedUntil.IsZero() && len(l.waiting) > 0 {
		return match{}
	}
	if x := e.deduce(now, possible); x != nil {
		return match{[]*exec{x}, true}
	}
	near := e.near(possible)
	if i := slices.IndexFunc(near, e.timedOut); i >= 0 {
		return match{near[i : i+1], true}
	}
	return match{candidates: near}
}

// deduce returns e's exec if elimination leaves one, or else nil.
func (e *entry) deduce(now time.Time, possible []*exec) *exec {
	spare := func(x *exec) bool { return x.owner == nil && x.unanswered(now) }
	var x *exec
	switch {
	case !e.confirmed:
		return nil
	case len(possible) == 1:
		x = possible[0]
	case !e.contended && slices.Contains(possible, e.claim) && !slices.ContainsFunc(e.pool, spare):
		// Every unanswered call has an exec, so a claim on a stranger's leaves one spare.
		x = e.claim
	default:
		return nil
	}
	// Ruling out an exec that has gone trusts its reply to be prompt. One that runs can be
	// named exactly by a cancel, so there that trust is not needed.
	if x.runs() && slices.ContainsFunc(e.pool, func(other *exec) bool { return !other.gone.IsZero() }) {
		return nil
	}
	return x
}

// mayOwn reports whether x can still be e's exec. One that has outlived e's
// backstop is not.
func (e *entry) mayOwn(now time.Time, x *exec) bool {
	if !x.unanswered(now) {
		return false
	}
	return !x.runs() || e.timeout <= 0 || now.Sub(x.started) < e.backstop()+2*timerSlack
}

// timedOut reports whether x was killed just as e's backstop was due, which no
// other call in flight shares.
func (e *entry) timedOut(x *exec) bool {
	return x.killed() && !x.started.IsZero() && (x.exited.Sub(x.started)-e.backstop()).Abs() < timerSlack
}

func (e *entry) backstop() time.Duration {
	return time.Duration(e.timeout) * time.Second
}

// near keeps the execs that were added about when e's must have been, so that
// a later exec cannot extend the wait. A stranger overtakes a call only by the
// few steps that precede exec-added.
func (e *entry) near(possible []*exec) []*exec {
	anchor := func() *exec {
		return possible[max(0, slices.IndexFunc(possible, func(x *exec) bool { return !x.added.Before(e.claim.added) }))]
	}
	// An idle exec would be waited for for ever. It gives way to one that
	// was added soon enough after it.
	soon := later(anchor().added, e.contendedUntil).Add(gatePatience)
	idle := func(x *exec) bool { return x.idle && x.started.IsZero() }
	if slices.ContainsFunc(possible, func(x *exec) bool { return !idle(x) && x.added.Before(soon) }) {
		possible = slices.DeleteFunc(possible, idle)
	}

	first := anchor()
	end := later(first.added, e.contendedUntil).Add(first.sluggishness())
	return slices.DeleteFunc(possible, func(x *exec) bool { return x.added.After(end) })
}

// sluggishness bounds how long containerd takes over a few steps that do not
// block, going by how long x took to start.
func (x *exec) sluggishness() time.Duration {
	if x.started.IsZero() {
		return gatePatience
	}
	return min(max(2*x.started.Sub(x.added), minWindow), gatePatience)
}

// unanswered reports whether x may belong to an ExecSync in flight. containerd
// deletes an exec before it replies, so one that has just gone still may.
func (x *exec) unanswered(now time.Time) bool {
	return !x.taken && !x.interactive && (x.answered.IsZero() || now.Before(x.answered))
}

func (x *exec) killed() bool {
	return !x.exited.IsZero() && x.status == killedStatus
}

// phase is the state of the candidates that is kindest to the command: not
// started before exited, exited before running.
func (m match) phase(e *entry) (execwatch.Phase, time.Time) {
	if e.claim == nil {
		return execwatch.Unseen, time.Time{}
	}
	var (
		started           time.Time
		running, finished bool
	)
	for _, x := range m.candidates {
		if x.started.IsZero() {
			return execwatch.Starting, time.Time{}
		}
		started = later(started, x.started)
		running = running || x.runs() || e.timedOut(x)
		// A killed exec cannot pass, so nothing is lost by not waiting for it.
		finished = finished || !x.exited.IsZero() && !x.killed()
	}
	switch {
	case started.IsZero():
		return execwatch.Starting, started
	case running && !finished:
		return execwatch.Running, started
	default:
		return execwatch.Exited, started
	}
}

// take hands x over to be killed as e's exec.
func (l *ledger) take(e *entry, x *exec) {
	x.taken = true
	if e.claim != x && e.claim.owner == e {
		e.claim.owner = nil
		l.doubt(e.claim)
	}
}

// victims returns the candidates that were killed since e was cancelled, other
// than by another call's timer.
func (l *ledger) victims(e *entry, candidates []*exec, since time.Time) []*exec {
	return slices.DeleteFunc(slices.Clone(candidates), func(x *exec) bool {
		return x.taken || !x.killed() || x.exited.Before(since) || x.started.IsZero() ||
			slices.ContainsFunc(l.entries, func(other *entry) bool { return other != e && other.timeout > 0 && other.timedOut(x) })
	})
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
