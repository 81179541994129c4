package proctree

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func members(t *testing.T, f *Family, w *world) []int {
	t.Helper()
	found, err := f.MembersIn(w.table())
	if err != nil {
		t.Fatal(err)
	}
	var pids []int
	for _, p := range found {
		pids = append(pids, p.PID)
	}
	return pids
}

// TestRandomWorlds checks both halves of the rule: no stranger is ever a
// member, and every process with a plain tie is.
func TestRandomWorlds(t *testing.T) {
	tied := 0
	for seed := range uint64(4000) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(seed%2 == 0)
		for range 10 + random.IntN(60) {
			w.step(random)
		}
		for _, e := range w.execs {
			found := members(t, NewFamily(e), w)
			leader := w.processes[e.Leader]
			for pid, p := range w.processes {
				isMember := slices.Contains(found, pid)
				if isMember && p.owner != e.Leader {
					t.Fatalf("seed %d: exec %d was given %+v", seed, e.Leader, p)
				}
				sharesOutput := leader != nil && slices.ContainsFunc(p.pipes, func(pipe string) bool {
					return slices.Contains(outputsOf(e.Leader), pipe) && slices.Contains(leader.pipes, pipe)
				})
				if p.Session == e.Leader || slices.Contains(found, p.Parent) || sharesOutput {
					if tied++; !isMember {
						t.Fatalf("seed %d: exec %d lacks %+v", seed, e.Leader, p)
					}
				}
			}
		}
	}
	if tied < 10_000 {
		t.Errorf("only %d members were tried", tied)
	}
}

func TestDetachedProcesses(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	holder, daemon := w.fork(leader), w.fork(leader)
	holder.Session = holder.PID
	daemon.Session, daemon.pipes = daemon.PID, nil

	before := NewFamily(w.execs[0])
	if got, want := members(t, before, w), []int{leader.PID, holder.PID, daemon.PID}; !slices.Equal(got, want) {
		t.Errorf("with the leader: got %v, want %v", got, want)
	}
	w.exit(leader)
	if got, want := members(t, before, w), []int{holder.PID, daemon.PID}; !slices.Equal(got, want) {
		t.Errorf("remembered: got %v, want %v", got, want)
	}
	if got, want := members(t, NewFamily(w.execs[0]), w), []int{holder.PID}; !slices.Equal(got, want) {
		t.Errorf("first seen after the leader's exit: got %v, want %v", got, want)
	}
}

func TestReusedLeaderPID(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	w.exit(leader)
	w.now++
	w.lastPID = leader.PID - 1
	stranger := w.fork(w.processes[initPID])
	stranger.Session = stranger.PID
	w.fork(stranger)
	if got := members(t, NewFamily(w.execs[0]), w); len(got) > 0 {
		t.Errorf("got %v", got)
	}
}

func TestPipesPassedToTheApp(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	w.processes[initPID].pipes = slices.Concat(w.processes[initPID].pipes, leader.pipes)
	worker := w.fork(w.processes[initPID])
	worker.Session = worker.PID
	if got := members(t, NewFamily(w.execs[0]), w); !slices.Equal(got, []int{leader.PID}) {
		t.Errorf("got %v", got)
	}

	// Now the count of open outputs fits an exec that no event has told of yet.
	w.exit(leader)
	w.launch(-1)
	if got := members(t, NewFamily(w.execs[0]), w); len(got) > 0 {
		t.Errorf("after the leader's exit: got %v", got)
	}
}
