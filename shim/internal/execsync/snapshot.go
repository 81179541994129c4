package execsync

import (
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
)

// WaitingProcess is a process, and what keeps it from finishing.
type WaitingProcess struct {
	proc.Process
	proc.Wait
	// Args is nil unless arguments may be shown.
	Args []string
}

// processSnapshot is an exec's processes at one moment.
type processSnapshot struct {
	// processes are the oldest maxProcesses of all.
	processes []WaitingProcess
	// blocked are those of all that are in an uninterruptible wait.
	all, blocked []proc.ID
}

func (c *call) snapshot(tree *proctree.Tree) (s processSnapshot) {
	table, err := proctree.ReadTable(c.container.Host.Cgroup)
	if err != nil {
		c.warn("cannot read the container's processes", err)
		return s
	}
	members, err := tree.Members(table)
	c.warn("cannot tell all of the exec's processes", err)
	for _, m := range members {
		if s.all = append(s.all, m.ID); m.State == "D" {
			s.blocked = append(s.blocked, m.ID)
		}
		if len(s.processes) < maxProcesses {
			s.processes = append(s.processes, c.describe(m.Process))
		}
	}
	return s
}

func (c *call) describe(p proc.Process) WaitingProcess {
	described := WaitingProcess{Process: p, Wait: proc.Waiting(p)}
	if c.opts.ShowArgs {
		described.Args = truncateAll(commandLine(p), maxArgsBytes)
	}
	return described
}

// commandLine returns nil for a process that has gone, or is in state D, where reading it can block.
func commandLine(p proc.Process) []string {
	if p.State == "D" {
		return nil
	}
	args, _ := proc.Args(p.PID)
	return args
}
