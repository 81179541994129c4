package proctree

import (
	"cmp"
	"errors"
	"slices"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
)

// Member is a process of an exec.
type Member struct {
	proc.Process
	// Detached is true if the exec is not waiting for it, so that it may be the app. See detached.go.
	Detached bool
}

// Tree follows one exec's processes from one reading to the next. It remembers
// what it has proved, as a kill breaks the ties that proved it. It is not safe
// for concurrent use.
type Tree struct {
	exec Exec
	// session and group are the leader's. With crun before 1.20 neither is its pid.
	session, group int
	known          set[proc.ID]
	// outputs are the pipes that the monitor reads for the exec, and awaited those that its foreground has read.
	outputs, awaited set[string]
	detached         set[proc.ID]
	// forkTags is nil unless asked for, and forkTag until the exec's has been seen.
	forkTags ForkTags
	forkTag  *forktag.Tag
}

// New returns the tree of e.
func New(e Exec) *Tree {
	return &Tree{exec: e, session: e.Leader, group: e.Leader, known: set[proc.ID]{}, awaited: set[string]{}, detached: set[proc.ID]{}}
}

// Members returns the exec's processes in a table that was read a moment ago,
// oldest first. With an error it still returns those that it could prove.
func (t *Tree) Members(table *Table) ([]Member, error) {
	r, err := t.read(table)
	// Descriptors are read only if they can change the outcome.
	if slices.ContainsFunc(r.Processes, func(p proc.Process) bool { return r.loose(p) || r.tied.has(p.PID) && !t.exec.IsLeader(p) }) {
		_, pipesErr := t.tieHolders(r)
		err = errors.Join(err, pipesErr)
		t.findDetached(r)
	}
	var members []Member
	for _, p := range r.filter(func(p proc.Process) bool { return r.tied.has(p.PID) }) {
		t.known.add(p.ID)
		members = append(members, Member{Process: p, Detached: t.detached.has(p.ID)})
	}
	return members, err
}

// Holders returns the members that keep the exec's output open, and their
// descendants, oldest first.
func (t *Tree) Holders(table *Table) ([]proc.Process, error) {
	r, err := t.read(table)
	holders, pipesErr := t.tieHolders(r)
	below := set[int]{}
	for _, p := range r.subtrees(r.ids(func(p proc.Process) bool { return holders.has(p.PID) })) {
		below.add(p.PID)
	}
	return r.filter(func(p proc.Process) bool { return below.has(p.PID) && r.tied.has(p.PID) }), errors.Join(err, pipesErr)
}

// RuntimeKills reports whether the runtime alone would kill p at the deadline:
// containerd kills the leader, and CRI-O its process group.
func (t *Tree) RuntimeKills(p proc.Process) bool {
	return t.exec.IsLeader(p) || t.exec.HasOwnMonitor() && p.Group == t.group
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
	// pipes caches each process's.
	pipes map[int][]proc.PipeEnd
}

// read finds the members that need no search of descriptors.
func (t *Tree) read(table *Table) (*reading, error) {
	e := t.exec
	r := &reading{Table: table, exec: e, notBefore: e.NotBefore, foreign: set[int]{}, tied: set[int]{}, pipes: map[int][]proc.PipeEnd{}}
	if p, ok := table.byPID[e.Leader]; ok && e.IsLeader(p) {
		r.notBefore = p.Start
		if len(t.known) == 0 {
			t.session, t.group = p.Session, p.Group
		}
	} else if ok {
		r.foreign.add(e.Leader) // the pid has been reused
	}
	if monitor, err := table.kernel.Read(e.Monitor); err == nil {
		r.foreign.add(monitor.Session)
	}
	tagged := set[int]{}
	for _, p := range table.Processes {
		if !r.eligible(p) {
			r.foreign.add(p.Session)
		} else if e.Tag == 0 {
			continue
		} else if tag := table.kernel.Tag(p.PID); tag == e.Tag {
			tagged.add(p.PID)
		} else if tag.valid() {
			r.foreign.add(p.Session)
		}
	}
	r.tie(func(p proc.Process) bool { return tagged.has(p.PID) || t.inSession(r, p) || t.known.has(p.ID) })
	return r, t.tieForkTagged(r)
}

func (t *Tree) inSession(r *reading, p proc.Process) bool {
	return t.exec.IsLeader(p) || p.Session == t.session && !r.foreign.has(p.Session)
}

func (r *reading) eligible(p proc.Process) bool {
	return p.Start >= r.notBefore && p.PID != r.exec.Host.Init && p.PID != r.exec.Host.Monitor && p.PID != r.exec.Monitor
}

// tie adds the eligible processes that proved accepts, and their descendants.
func (r *reading) tie(proved func(proc.Process) bool) {
	for _, p := range r.subtrees(r.ids(func(p proc.Process) bool { return r.eligible(p) && proved(p) })) {
		if r.eligible(p) {
			r.tied.add(p.PID)
		}
	}
}

// loose reports whether p is proved neither the exec's nor another's.
func (r *reading) loose(p proc.Process) bool {
	return !r.tied.has(p.PID) && !r.foreign.has(p.Session)
}

// filter returns the processes that keep accepts, oldest first.
func (r *reading) filter(keep func(proc.Process) bool) []proc.Process {
	kept := slices.DeleteFunc(slices.Clone(r.Processes), func(p proc.Process) bool { return !keep(p) })
	slices.SortFunc(kept, func(a, b proc.Process) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID))
	})
	return kept
}

func (r *reading) ids(keep func(proc.Process) bool) []proc.ID {
	var ids []proc.ID
	for _, p := range r.Processes {
		if keep(p) {
			ids = append(ids, p.ID)
		}
	}
	return ids
}
