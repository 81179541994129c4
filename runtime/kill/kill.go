// Package kill ends processes. It is the only code in criguard that signals one.
package kill

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/proc"
)

// dying is how long killed processes get to exit before the last search for
// children that they were forking meanwhile.
const dying = 100 * time.Millisecond

// Find returns the processes that are to end, as they are now. With an error
// it may return some of them.
type Find func() ([]proc.Process, error)

// Result is the outcome of a kill.
type Result struct {
	// Signalled are the processes that were sent SIGKILL.
	Signalled []proc.Process
	// Survivors are those of them that had not exited when the context ended.
	Survivors []proc.Process
}

// All sends SIGKILL to what find returns, again and again until it returns
// nothing new, and waits for all of it to exit or for ctx to end. An error
// about one process does not spare the others.
func All(ctx context.Context, find Find) (Result, error) {
	k := &killer{find: find, seen: map[proc.ID]bool{}}
	for ctx.Err() == nil {
		if k.round() {
			continue
		}
		brief, cancel := context.WithTimeout(ctx, dying)
		k.await(brief)
		cancel()
		if len(k.seen) == 0 && k.err == nil && k.unopened == nil || !k.round() {
			break
		}
	}
	k.await(ctx)
	for _, h := range k.dying {
		k.result.Survivors = append(k.result.Survivors, h.Process)
		h.close()
	}
	return k.result, errors.Join(k.err, k.unopened)
}

type killer struct {
	find   Find
	seen   map[proc.ID]bool
	dying  []*handle
	result Result
	err    error // the first
	// unopened is why the last round passed a process over. The next tries again.
	unopened error
}

// round kills the processes that are new, and reports whether there were any.
func (k *killer) round() bool {
	found, err := k.find()
	k.note(err)
	found = slices.DeleteFunc(found, func(p proc.Process) bool { return k.seen[p.ID] })

	var (
		handles  []*handle
		progress bool
	)
	k.unopened = nil
	for _, p := range parentsFirst(found) {
		h, err := open(p)
		if err == nil {
			handles = append(handles, h)
		} else if !errors.Is(err, proc.ErrGone) {
			k.unopened = err
			continue
		}
		// One that has just gone may have forked first.
		k.seen[p.ID], progress = true, true
	}
	for _, h := range handles {
		if err := h.kill(); err != nil {
			k.note(err)
			h.close()
			continue
		}
		k.dying = append(k.dying, h)
		k.result.Signalled = append(k.result.Signalled, h.Process)
	}
	return progress
}

func (k *killer) await(ctx context.Context) {
	k.dying = slices.DeleteFunc(k.dying, func(h *handle) bool {
		exited := h.wait(ctx)
		if exited {
			h.close()
		}
		return exited
	})
}

func (k *killer) note(err error) {
	if k.err == nil {
		k.err = err
	}
}

// parentsFirst orders processes by the height of the tree below them, so that
// no shell outlives its child and goes on to its next statement.
func parentsFirst(processes []proc.Process) []proc.Process {
	parents := make(map[int]int, len(processes))
	for _, p := range processes {
		parents[p.PID] = p.Parent
	}
	height := map[int]int{}
	for _, p := range processes {
		for h, pid := 1, p.Parent; h <= len(processes) && height[pid] < h; h++ {
			parent, ok := parents[pid]
			if !ok {
				break
			}
			height[pid], pid = h, parent
		}
	}
	slices.SortStableFunc(processes, func(a, b proc.Process) int { return height[b.PID] - height[a.PID] })
	return processes
}
