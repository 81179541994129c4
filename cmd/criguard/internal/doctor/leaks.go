package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

// settleTime is how long a process must have stayed, to count as left behind.
const settleTime = time.Second

const fixLeaks = "Restart the pod to be rid of them. criguard in mode enforce kills what an exec that times out leaves, once that has had time to finish, but not what one that passes leaves running."

func checkLeaks(_ context.Context, w *workloads) []Finding {
	leaks, unread := byPod{}, byPod{}
	for _, c := range w.visible() {
		h, err := readContainerProcesses(c, w.processes)
		if err != nil {
			unread.add(c, cannotRead(c, err))
		} else if leaked := h.leaked(proc.Now() - proc.SinceBoot(settleTime)); len(leaked) > 0 {
			leaks.add(c, fmt.Sprintf("execs have left %s in container %s: %s", count(len(leaked), "process", "processes"), c.Name, programs(leaked)))
		}
	}
	return orOK(slices.Concat(leaks.findings(Failure, fixLeaks), unread.findings(Skipped, ""), w.unseen()), "no exec has left a process behind")
}

func readContainerProcesses(c *index.Container, processes map[int]proc.Process) (*containerProcesses, error) {
	pids, err := memberPIDs(c)
	if err != nil {
		return nil, err
	}
	h := &containerProcesses{init: c.Host.Init, node: processes, members: map[int]proc.Process{}, podInits: map[int]bool{}, pipes: map[int][]proc.PipeEnd{}}
	sessions := map[int]bool{}
	for _, pid := range pids {
		if p, found := processes[pid]; found && !p.Exited {
			h.members[pid], sessions[p.Session] = p, true
		}
	}
	// That is the usual case, and an app may have very many descriptors.
	if len(sessions) <= 1 {
		return h, nil
	}
	for pid, p := range h.members {
		if _, inside := h.members[p.Parent]; !inside {
			if h.podInits[p.Parent], err = inPodPIDs(c, p.Parent); err != nil && !errors.Is(err, proc.ErrGone) {
				return nil, err
			}
		}
		if h.pipes[pid], err = proc.PipeEnds(pid, 0); err != nil && !errors.Is(err, proc.ErrGone) {
			return nil, err
		}
	}
	return h, nil
}
