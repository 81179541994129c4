package proctree

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
)

// tags answers as the kernel does. The app's tag is as young as any.
func (w *world) tags(id proc.ID) (*forktag.Tag, error) {
	return &forktag.Tag{PID: uint64(w.processes[id.PID].owner), Born: time.Hour}, nil
}

func TestTagsTieAllOfAnExecAndNothingElse(t *testing.T) {
	daemons := 0
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		w := newWorld(seed%2 == 0)
		for range 10 + random.IntN(60) {
			w.step(random)
		}
		for _, e := range w.execs {
			f := NewFamily(e)
			f.IncludeDaemons(w.tags)
			found := members(t, f, w)
			daemons += len(found) - len(members(t, NewFamily(e), w))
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
	f := NewFamily(w.execs[0])
	f.IncludeDaemons(func(proc.ID) (*forktag.Tag, error) { return &forktag.Tag{PID: monitorPID}, nil })
	if got := members(t, f, w); !slices.Equal(got, []int{leader.PID}) {
		t.Errorf("got %v", got)
	}
}
