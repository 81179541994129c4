package proctree

import (
	"slices"

	"github.com/criguard/criguard/runtime/proc"
)

// A member is detached if it is in another session or is a background job,
// unless its standard output is the exec's, or a pipe that the foreground reads.
// All that is below a detached member is detached too. The rest is the foreground.

// findDetached adds to t.detached. A process that is in it stays there, whatever it does later.
func (t *Tree) findDetached(r *reading) {
	var apart []proc.Process
	for _, p := range r.filter(func(p proc.Process) bool { return r.tied.has(p.PID) }) {
		if t.standsApart(r, p) {
			apart = append(apart, p)
		} else {
			t.noteAwaited(r, p)
		}
	}
	// Each that turns out to be in the foreground may be reading another.
	for {
		i := slices.IndexFunc(apart, func(p proc.Process) bool { return t.isAwaited(r, p) })
		if i < 0 {
			break
		}
		t.noteAwaited(r, apart[i])
		apart = slices.Delete(apart, i, i+1)
	}
	roots := make([]proc.ID, len(apart))
	for i, p := range apart {
		roots[i] = p.ID
	}
	for _, p := range r.subtrees(roots) {
		t.detached.add(p.ID)
	}
}

func (t *Tree) standsApart(r *reading, p proc.Process) bool {
	if t.exec.IsLeader(p) {
		return false
	}
	return t.detached.has(p.ID) || !t.inSession(r, p) || r.kernel.Background(p.PID, t.exec.Monitor)
}

// isAwaited reports whether something in the foreground, or the exec's caller, reads p's standard output.
func (t *Tree) isAwaited(r *reading, p proc.Process) bool {
	if t.detached.has(p.ID) || t.exec.Interrupted {
		return false
	}
	// One whose descriptors cannot be read may be the app.
	pipes, _ := r.pipesOf(p.PID)
	return slices.ContainsFunc(pipes, func(end proc.PipeEnd) bool {
		return end.FD == 1 && (t.outputs.has(end.Pipe) || t.awaited.has(end.Pipe))
	})
}

// noteAwaited remembers the pipes that a foreground process reads, as the end of that process closes them.
func (t *Tree) noteAwaited(r *reading, p proc.Process) {
	pipes, _ := r.pipesOf(p.PID)
	for _, end := range pipes {
		if end.Reads {
			t.awaited.add(end.Pipe)
		}
	}
}
