package proctree

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

const (
	monitorPID = 1
	initPID    = 2
	app        = 0
)

// simulated is a process, and the truth about whose it is.
type simulated struct {
	proc.Process
	// pipes are its standard output and error, and reads those that it has the other end of.
	pipes, reads []string
	// owner is app, or the leader of the exec that it descends from.
	owner int
	tag   Tag
}

// world is a model of a container under a shim, in which processes fork,
// detach, redirect their output, reset their limits and exit.
type world struct {
	processes map[int]*simulated
	lastPID   int
	now       proc.Ticks
	hostPIDs  bool
	// tagged is false to stand for an exec whose limits have been reset.
	tagged bool
	// execs are in order of their start.
	execs     []Exec
	monitored []string
}

func newWorld(hostPIDs bool) *world {
	w := &world{processes: map[int]*simulated{}, lastPID: monitorPID, now: 10, hostPIDs: hostPIDs, tagged: true}
	w.launch(app)
	w.now++
	return w
}

func outputsOf(leader int) []string {
	return []string{fmt.Sprintf("pipe:[%d1]", leader), fmt.Sprintf("pipe:[%d2]", leader)}
}

func (w *world) launch(owner int) *simulated {
	w.lastPID++
	p := &simulated{Process: proc.Process{ID: proc.ID{PID: w.lastPID, Start: w.now}, Parent: monitorPID, Session: w.lastPID}, owner: owner}
	p.pipes = outputsOf(p.PID)
	w.monitored = append(w.monitored, p.pipes...)
	w.processes[p.PID] = p
	return p
}

// exec takes a tick, as the real one takes several.
func (w *world) exec() *simulated {
	w.now++
	p := w.launch(w.lastPID + 1)
	if w.tagged {
		p.tag = TagFrom(uint64(p.PID))
	}
	w.execs = append(w.execs, Exec{
		Host: index.Host{Init: initPID, Monitor: monitorPID}, Leader: p.PID, NotBefore: w.now, NotAfter: w.now,
		Monitor: monitorPID, Tag: TagFrom(uint64(p.PID)),
	})
	return p
}

func (w *world) fork(parent *simulated) *simulated {
	w.lastPID++
	child := *parent
	child.ID, child.Parent, child.pipes = proc.ID{PID: w.lastPID, Start: w.now}, parent.PID, slices.Clone(parent.pipes)
	w.processes[child.PID] = &child
	return &child
}

func (w *world) exit(p *simulated) {
	delete(w.processes, p.PID)
	for _, child := range w.processes {
		if child.Parent == p.PID {
			child.Parent = map[bool]int{false: initPID, true: monitorPID}[w.hostPIDs]
		}
	}
}

func (w *world) step(random *rand.Rand) {
	pids := slices.Sorted(maps.Keys(w.processes))
	p := w.processes[pids[random.IntN(len(pids))]]
	switch action := random.IntN(11); {
	case action < 3:
		w.fork(p)
	case action == 3:
		w.now++
	case action == 4:
		w.exec()
	case p.PID == initPID:
	case action == 5:
		p.Session = p.PID
	case action == 6:
		p.pipes = nil
	case action == 7:
		p.pipes = outputsOf(initPID)[:1+random.IntN(2)]
	case action == 8:
		p.tag = 0
	default:
		w.exit(p)
	}
}

func (w *world) table() *Table {
	var processes []proc.Process
	for _, pid := range slices.Sorted(maps.Keys(w.processes)) {
		processes = append(processes, w.processes[pid].Process)
	}
	return newTable(processes, w)
}

func (w *world) Read(pid int) (proc.Process, error) {
	if pid == monitorPID {
		return proc.Process{ID: proc.ID{PID: pid, Start: 1}}, nil
	}
	return proc.Process{}, proc.ErrGone
}

func (w *world) Pipes(pid, _ int) (ends []proc.PipeEnd, _ error) {
	pipes := w.monitored
	if pid != monitorPID {
		pipes = w.processes[pid].pipes
		for _, pipe := range w.processes[pid].reads {
			ends = append(ends, proc.PipeEnd{Pipe: pipe, FD: 9, Reads: true})
		}
	}
	for i, pipe := range pipes {
		ends = append(ends, proc.PipeEnd{Pipe: pipe, FD: i + 1})
	}
	return ends, nil
}

func (w *world) Tag(pid int) Tag {
	return w.processes[pid].tag
}

func (w *world) Background(pid, _ int) bool {
	return w.processes[pid].Name == "background"
}
