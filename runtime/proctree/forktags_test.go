package proctree

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
)

// kernelTags answers as the kernel does. The app's tag is as young as any.
type kernelTags struct{ *world }

func (k kernelTags) Read(id proc.ID) (*forktag.Tag, error) {
	return &forktag.Tag{PID: uint64(k.processes[id.PID].owner), Born: time.Hour}, nil
}

// inheritedTags gives every process the same old tag.
type inheritedTags struct{}

func (inheritedTags) Read(proc.ID) (*forktag.Tag, error) {
	return &forktag.Tag{PID: monitorPID}, nil
}

func TestTagsTieAllOfAnExecAndNothingElse(t *testing.T) {
	daemons := 0
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		w := newWorld(seed%2 == 0)
		w.tagged = false
		for range 10 + random.IntN(60) {
			w.step(random)
		}
		for _, e := range w.execs {
			tree := New(e)
			tree.UseForkTags(kernelTags{w})
			found, _ := members(t, tree, w)
			without, _ := members(t, New(e), w)
			daemons += len(found) - len(without)
			for pid, p := range w.processes {
				isMember, ours := slices.Contains(found, pid), p.owner == e.Leader
				if isMember && !ours || !isMember && ours && w.processes[e.Leader] != nil {
					t.Fatalf("seed %d: exec %d, member %t: %+v", seed, e.Leader, isMember, p)
				}
			}
		}
	}
	if daemons == 0 {
		t.Error("no daemon was tried")
	}
}

func TestTagThatTheRuntimePassedDownTiesNoOne(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	w.fork(w.processes[initPID])
	tree := New(w.execs[0])
	tree.UseForkTags(inheritedTags{})
	wantMembers(t, tree, w, leader)
}
