// Package proctree tells which processes of a container belong to an exec. It
// only reads.
//
// A member is in the container's cgroup, is no older than the exec, and is tied
// to it by parent chain, by session or by its output pipes. A process that has
// left all three ties is a daemon, and is a member only if that is asked for
// and its tag from the kernel proves it.
package proctree

import (
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

// Exec is what is known about one exec, from the runtime.
type Exec struct {
	Host index.Host
	// Leader is the pid of the exec's first process, and so its session id.
	Leader int
	// The leader was born in [NotBefore, NotAfter]. Any other process with
	// that pid is a stranger.
	NotBefore, NotAfter proc.Ticks
	// Monitor is the leader's parent, which reads the exec's output.
	Monitor int
	// Shared is nil if Monitor serves this exec alone.
	Shared SharedMonitor
}

// SharedMonitor tells an exec from the rest of what its monitor serves.
type SharedMonitor interface {
	// OtherLeaders returns the leaders of the container's other execs.
	OtherLeaders() []int
	// OpenOutputs counts the exec's output pipes that still have a writer. It
	// returns 0 if it cannot tell, or if another exec's may be taken for them.
	OpenOutputs() int
}

// LeaderRuns reports whether the exec's first process has yet to exit.
func (e Exec) LeaderRuns() (bool, error) {
	p, err := proc.Read(e.Leader)
	if err != nil {
		return false, unlessGone(err)
	}
	return e.isLeader(p) && !p.Exited, nil
}

func (e Exec) isLeader(p proc.Process) bool {
	return p.PID == e.Leader && e.NotBefore <= p.Start && p.Start <= e.NotAfter
}
