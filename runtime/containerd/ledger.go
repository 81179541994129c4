package containerd

import (
	"maps"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/proc"
)

const (
	// gatePatience is how long a call waits for its turn, and how long it may
	// take to get its exec-added and still be believed.
	gatePatience = time.Second
	// quiet is how long the gate must stand empty to confirm the claims before it.
	quiet = 50 * time.Millisecond
	// horizon is how long after its claim a call's exec is sure to have been added.
	horizon = 30 * time.Second
)

// exec is what the events have told of one exec. Times are those of receipt,
// and zero until then.
type exec struct {
	id                     string
	added, started, exited time.Time
	pid                    int
	bornBy                 proc.Ticks
	status                 uint32

	// owner is the call in flight that has claimed it.
	owner *entry
	// released is when the call that had claimed it failed.
	released time.Time
	// gone is when containerd was found to have deleted it.
	gone time.Time
	// answered is when its call, if it had one, was surely over.
	answered time.Time
	// interactive is set if it has a terminal or stdin, which no ExecSync has.
	interactive bool
	// idle is set once it has been found lying unstarted, as the exec of a
	// call that was cancelled at the wrong moment does for good.
	idle bool
	// taken is set once it has been handed over to be killed.
	taken bool
	// asking is set while containerd is being asked about it.
	asking bool
	// pools counts the entries that hold it.
	pools int
}

// entry is one call that has been forwarded.
type entry struct {
	forwarded time.Time
	timeout   int64 // as forwarded
	// claim is the first exec that was added while the call held the gate.
	claim *exec
	// pool is every exec added since the call was forwarded. Its own is among them.
	pool []*exec
	// confirmed is set once the gate has stood empty after the claim. If the
	// claim were a stranger's, a spare exec would have shown by then.
	confirmed bool
	// doubted is set once the pool has held an exec that no call accounted for.
	doubted bool
	// contended is set if the call did not have the gate to itself, so that
	// its claim means nothing. contendedUntil is when the last such call claimed.
	contended      bool
	contendedUntil time.Time
	// note is nil if nobody wants the call's trail. noted is the last that it was given.
	note  func(execwatch.Trail)
	noted execwatch.Trail
}

// ledger matches one container's calls with its execs. containerd's events do
// not say which call an exec is for, so a gate lets one call at a time wait for
// an exec-added. Execs that are started behind our back show up as spare ones.
//
// A ledger does no I/O and has no lock of its own.
type ledger struct {
	entries []*entry
	// waiting are the entries with no claim, oldest first. They hold the gate.
	waiting    []*entry
	emptySince time.Time
	execs      map[string]*exec
}

// gateOpens returns when a call that arrived at arrived may go, unless the
// gate is released earlier. A holder that has had its time is not waited for.
func (l *ledger) gateOpens(arrived time.Time) time.Time {
	if len(l.waiting) == 0 {
		return arrived
	}
	since := l.waiting[0].forwarded
	if arrived.Before(since) {
		since = arrived
	}
	return since.Add(gatePatience)
}

func (l *ledger) hasTimeout(timeout int64) bool {
	return slices.ContainsFunc(l.entries, func(e *entry) bool { return e.timeout == timeout })
}

func (l *ledger) enter(now time.Time, timeout int64) *entry {
	l.confirm(now)
	e := &entry{forwarded: now, timeout: timeout}
	l.entries = append(l.entries, e)
	l.waiting = append(l.waiting, e)
	if len(l.waiting) > 1 {
		for _, w := range l.waiting {
			w.contended = true
		}
	}
	return e
}

func (l *ledger) leave(now time.Time, e *entry, failed bool) {
	l.entries = slices.DeleteFunc(l.entries, func(other *entry) bool { return other == e })
	l.stopWaiting(now, e)
	if e.claim != nil && e.claim.owner == e {
		e.claim.owner = nil
		// A call that failed may have made no exec, and claimed another's.
		if failed {
			l.doubt(e.claim)
			e.claim.released = now
		}
	}
	for _, x := range e.pool {
		x.pools--
	}
	maps.DeleteFunc(l.execs, func(_ string, x *exec) bool { return x.pools == 0 && !x.runs() })
}

func (l *ledger) stopWaiting(now time.Time, e *entry) {
	i := slices.Index(l.waiting, e)
	if i < 0 {
		return
	}
	l.waiting = slices.Delete(l.waiting, i, i+1)
	if len(l.waiting) > 0 {
		return
	}
	l.emptySince = now
	for _, other := range l.entries {
		if other.contended && other.contendedUntil.IsZero() {
			other.contendedUntil = now
		}
	}
}

func (l *ledger) confirm(now time.Time) {
	if len(l.waiting) == 0 && now.Sub(l.emptySince) >= quiet {
		for _, e := range l.entries {
			e.confirmed = true
		}
	}
}

// doubt marks the calls that x may belong to.
func (l *ledger) doubt(x *exec) {
	for _, e := range l.entries {
		if slices.Contains(e.pool, x) {
			e.doubted = true
		}
	}
}

// added records an exec-added event that the shim sent at sent.
func (l *ledger) added(now, sent time.Time, id string) {
	if l.execs[id] != nil {
		return // a repeat, or overtaken by its exec-started
	}
	x := &exec{id: id, added: now}
	for _, e := range l.entries {
		if e.claim == nil || now.Sub(e.claim.added) < horizon {
			e.pool = append(e.pool, x)
			x.pools++
		}
	}
	if x.pools == 0 {
		return
	}
	l.track(x)
	if len(l.waiting) == 0 || sent.Before(l.waiting[0].forwarded) {
		l.doubt(x)
		return
	}
	l.assign(now, l.waiting[0], x)
}

// adopt gives e an exec that a failed call had claimed in its place. containerd
// kills the exec of a call that fails, so one that runs on was another's.
func (l *ledger) adopt(now time.Time, e *entry) {
	if i := slices.IndexFunc(e.pool, func(x *exec) bool {
		return x.owner == nil && !x.taken && x.runs() && !x.released.IsZero() && now.Sub(x.released) > gatePatience
	}); i >= 0 {
		l.assign(now, e, e.pool[i])
	}
}

func (l *ledger) assign(now time.Time, e *entry, x *exec) {
	e.claim, x.owner = x, e
	e.contended = e.contended || now.Sub(e.forwarded) > gatePatience
	l.stopWaiting(now, e)
}

func (l *ledger) started(now time.Time, ticks proc.Ticks, id string, pid int) {
	x := l.execs[id]
	if x == nil {
		x = &exec{id: id}
		l.track(x)
	}
	if x.started.IsZero() {
		x.started, x.bornBy, x.pid = now, ticks, pid
	}
}

func (l *ledger) exited(now time.Time, id string, status uint32) {
	x := l.execs[id]
	if x == nil || !x.exited.IsZero() {
		return
	}
	x.exited, x.status = now, status
	if x.pools == 0 {
		delete(l.execs, id)
	}
}

// gap records that events may have been lost.
func (l *ledger) gap(now time.Time) {
	l.confirm(now)
	for _, e := range l.entries {
		if !e.confirmed || e.claim.started.IsZero() {
			e.contended = true
		}
	}
	maps.DeleteFunc(l.execs, func(_ string, x *exec) bool { return x.pools == 0 })
}

func (l *ledger) track(x *exec) {
	if l.execs == nil {
		l.execs = map[string]*exec{}
	}
	l.execs[x.id] = x
}

func (x *exec) runs() bool {
	return !x.started.IsZero() && x.exited.IsZero()
}
