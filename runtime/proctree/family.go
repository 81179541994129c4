package proctree

import (
	"cmp"
	"errors"
	"slices"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
)

// Family follows one exec's processes from one reading to the next. It
// remembers what it has proved, as a kill breaks the ties that proved it.
// It is not safe for concurrent use.
type Family struct {
	exec    Exec
	known   set[proc.ID]
	outputs set[string]
	// tags is nil if daemons are spared, and tag until the exec's has been seen.
	tags Tags
	tag  *forktag.Tag
}

// NewFamily returns the family of e.
func NewFamily(e Exec) *Family {
	return &Family{exec: e, known: set[proc.ID]{}}
}

// Members returns the exec's processes now, oldest first. With an error it
// still returns those that it could prove.
func (f *Family) Members() ([]proc.Process, error) {
	t, err := ReadTable(f.exec.Host.Cgroup)
	if err != nil {
		return nil, err
	}
	return f.MembersIn(t)
}

// MembersIn is Members for a table that was read a moment ago.
func (f *Family) MembersIn(t *Table) ([]proc.Process, error) {
	r := f.read(t)
	var err error
	if f.tags != nil {
		var daemons []proc.Process
		daemons, err = f.daemons(r)
		r.tie(daemons)
	}
	// Descriptors are read only if they can change the outcome.
	if len(r.loose()) > 0 {
		holders, pipesErr := f.holders(r)
		err = errors.Join(err, pipesErr)
		r.tie(holders)
	}
	members := r.filter(func(p proc.Process) bool { return r.tied.has(p.PID) })
	for _, p := range members {
		f.known.add(p.ID)
	}
	return members, err
}

// Holders returns the members that keep the exec's output open now.
func (f *Family) Holders() ([]proc.Process, error) {
	t, err := ReadTable(f.exec.Host.Cgroup)
	if err != nil {
		return nil, err
	}
	return f.holders(f.read(t))
}

// reading is a table sorted out with respect to one exec.
type reading struct {
	*Table
	exec Exec
	// notBefore is the oldest that a member can be.
	notBefore proc.Ticks
	// foreign are sessions that the exec cannot have made. No process can
	// join a session, so none in them descends from the exec.
	foreign set[int]
	// tied are the pids proved to be the exec's.
	tied set[int]
}

func (f *Family) read(t *Table) *reading {
	e := f.exec
	r := &reading{Table: t, exec: e, notBefore: e.NotBefore, foreign: set[int]{}, tied: set[int]{}}
	if p, ok := t.byPID[e.Leader]; ok && e.isLeader(p) {
		r.notBefore = p.Start
	} else if ok {
		r.foreign.add(e.Leader) // the pid has been reused
	}
	if e.Shared != nil {
		r.foreign.add(e.Shared.OtherLeaders()...)
	}
	for _, p := range t.Processes {
		if !r.eligible(p) {
			r.foreign.add(p.Session)
		}
	}
	r.tie(r.filter(func(p proc.Process) bool {
		return r.inSession(p) || f.known.has(p.ID)
	}))
	return r
}

func (r *reading) inSession(p proc.Process) bool {
	return r.exec.isLeader(p) || p.Session == r.exec.Leader && !r.foreign.has(p.Session)
}

func (r *reading) eligible(p proc.Process) bool {
	return p.Start >= r.notBefore && p.PID != r.exec.Host.Init && p.PID != r.exec.Host.Monitor && p.PID != r.exec.Monitor
}

// tie adds the eligible among roots, and their descendants.
func (r *reading) tie(roots []proc.Process) {
	children := map[int][]proc.Process{}
	for _, p := range r.Processes {
		children[p.Parent] = append(children[p.Parent], p)
	}
	for queue := slices.Clone(roots); len(queue) > 0; queue = queue[1:] {
		p := queue[0]
		if !r.eligible(p) || r.tied.has(p.PID) {
			continue
		}
		r.tied.add(p.PID)
		for _, child := range children[p.PID] {
			// An older "child" had a parent whose pid has been reused.
			if child.Start >= p.Start {
				queue = append(queue, child)
			}
		}
	}
}

// loose returns the processes that are proved neither the exec's nor another's.
func (r *reading) loose() []proc.Process {
	return r.filter(func(p proc.Process) bool { return !r.tied.has(p.PID) && !r.foreign.has(p.Session) })
}

// filter returns the processes that keep accepts, oldest first.
func (r *reading) filter(keep func(proc.Process) bool) []proc.Process {
	var kept []proc.Process
	for _, p := range r.Processes {
		if keep(p) {
			kept = append(kept, p)
		}
	}
	slices.SortFunc(kept, func(a, b proc.Process) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID))
	})
	return kept
}
