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
	// replyLag is how long a call may stay in flight after containerd has
	// deleted its exec.
	replyLag = 250 * time.Millisecond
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
		return match{}
	}
	if l.trusts(now, e) {
		return match{[]*exec{e.claim}, true}
	}
	possible := slices.DeleteFunc(slices.Clone(e.pool), func(x *exec) bool { return !e.mayOwn(now, x) })
	if len(possible) == 0 {
		return match{}
	}
	if i := slices.IndexFunc(possible, e.timedOut); i >= 0 {
		return match{possible[i : i+1], true}
	}
	// Its own exec may be among those that other calls are still waiting for.
	if e.contended && e.contendedUntil.IsZero() && len(l.waiting) > 0 {
		return match{}
	}
	if e.confirmed && len(possible) == 1 {
		return match{possible, true}
	}
	// Every unanswered call has an exec, so a claim on a stranger's leaves one spare.
	if e.confirmed && !e.contended && slices.Contains(possible, e.claim) &&
		!slices.ContainsFunc(e.pool, func(x *exec) bool { return x.spare(now) }) {
		return match{[]*exec{e.claim}, true}
	}
	return match{candidates: e.near(possible)}
}

// mayOwn reports whether x can still be e's exec. One that has outlived e's
// backstop is not.
func (e *entry) mayOwn(now time.Time, x *exec) bool {
	if x.taken || !x.ruledOut.IsZero() {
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
// few steps that precede exec-added; how long the first candidate took to
// start tells how slow the node is at those.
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
	window := gatePatience
	if !first.started.IsZero() {
		window = min(max(2*first.started.Sub(first.added), minWindow), gatePatience)
	}
	end := later(first.added, e.contendedUntil).Add(window)
	return slices.DeleteFunc(possible, func(x *exec) bool { return x.added.After(end) })
}

// spare reports whether x is alive, or lately was, with no call to account for it.
func (x *exec) spare(now time.Time) bool {
	return x.owner == nil && !x.taken && (x.ruledOut.IsZero() || now.Sub(x.ruledOut) < replyLag)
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

// cancelled returns the exec that a cancel of e at since has killed, or nil if
// that cannot be told. final is true once no more exits will be waited for.
// Only then is an exec outside candidates believed, and only if no candidate
// has exited and so left the cancel nothing to kill.
func (e *entry) cancelled(candidates []*exec, since time.Time, final bool) *exec {
	victims := func(among []*exec) []*exec {
		return slices.DeleteFunc(slices.Clone(among), func(x *exec) bool {
			return x.taken || !x.killed() || x.exited.Before(since) || x.started.IsZero()
		})
	}
	found := victims(candidates)
	if len(found) == 0 && final && !slices.ContainsFunc(candidates, func(x *exec) bool { return !x.taken && !x.runs() }) {
		found = victims(e.pool)
	}
	if len(found) != 1 {
		return nil
	}
	return found[0]
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
