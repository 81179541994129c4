package doctor

import (
	"cmp"
	"slices"

	"github.com/criguard/criguard/runtime/proc"
)

// repeats is how many sessions of one program, all without a leader, are taken
// for the work of a probe. An app starts its daemon once.
const repeats = 3

// containerProcesses is a reading of one container. The OCI runtime gives each exec a
// session of its own, so sessions are what is judged.
type containerProcesses struct {
	init int
	// members are the container's live processes, and node all processes, by pid.
	members, node map[int]proc.Process
	// podInits are the members' parents that are in the pod, but not in the container.
	podInits map[int]bool
	pipes    map[int][]proc.PipeEnd
}

type session struct {
	id        int
	processes []proc.Process
}

// leaked returns the processes that execs have left, in sessions that began no later than settled.
func (h *containerProcesses) leaked(settled proc.Ticks) []proc.Process {
	var leaked []proc.Process
	leaderless := map[string][]session{}
	for _, s := range h.sessions() {
		if s.processes[0].Start > settled || !h.adopted(s.id) {
			continue
		}
		if h.readsInit(s) {
			continue
		}
		if h.writesOutside(s) {
			leaked = append(leaked, s.processes...)
		} else if _, led := h.members[s.id]; !led {
			leaderless[s.processes[0].Name] = append(leaderless[s.processes[0].Name], s)
		}
	}
	for _, alike := range leaderless {
		if len(alike) >= repeats {
			for _, s := range alike {
				leaked = append(leaked, s.processes...)
			}
		}
	}
	return leaked
}

// sessions returns each with its oldest process first, or none if the container has ended.
func (h *containerProcesses) sessions() []session {
	if _, runs := h.members[h.init]; !runs {
		return nil
	}
	byID := map[int][]proc.Process{}
	for _, p := range h.members {
		byID[p.Session] = append(byID[p.Session], p)
	}
	var sessions []session
	for id, processes := range byID {
		slices.SortFunc(processes, byAge)
		sessions = append(sessions, session{id, processes})
	}
	return sessions
}

func byAge(a, b proc.Process) int {
	return cmp.Or(cmp.Compare(a.Start, b.Start), a.PID-b.PID)
}

// adopted reports whether a session is not init's, and nothing but a PID 1 can be waiting for it.
func (h *containerProcesses) adopted(id int) bool {
	if id == h.members[h.init].Session {
		return false
	}
	leader, found := h.node[id]
	if !found || leader.Exited {
		return true
	}
	// A leader outside the container is the runtime's, which is starting an exec.
	// Any other parent is the app, or the monitor of an exec that runs.
	_, inside := h.members[id]
	return inside && (leader.Parent == h.init || h.podInits[leader.Parent])
}

// writesOutside reports whether an output of the session is a pipe as the
// runtime gives one to an exec: its reader is outside the container, and only adopted sessions hold it.
func (h *containerProcesses) writesOutside(s session) bool {
	outputs := map[string]bool{}
	for _, p := range s.processes {
		for _, end := range h.pipes[p.PID] {
			if end.FD == 1 || end.FD == 2 {
				outputs[end.Pipe] = true
			}
		}
	}
	for pid, p := range h.members {
		for _, end := range h.pipes[pid] {
			if end.Reads || !h.adopted(p.Session) {
				delete(outputs, end.Pipe)
			}
		}
	}
	return len(outputs) > 0
}

// readsInit reports whether the session reads what init writes, as PostgreSQL's logger does.
func (h *containerProcesses) readsInit(s session) bool {
	return slices.ContainsFunc(s.processes, func(p proc.Process) bool {
		return slices.ContainsFunc(h.pipes[p.PID], func(end proc.PipeEnd) bool {
			return end.Reads && slices.ContainsFunc(h.pipes[h.init], func(inits proc.PipeEnd) bool { return inits.Pipe == end.Pipe && !inits.Reads })
		})
	})
}
