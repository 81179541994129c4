package proctree

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// members returns the pids of the tree's members, and of the daemons among them.
func members(t *testing.T, tree *Tree, w *world) (all, daemons []int) {
	t.Helper()
	found, err := tree.Members(w.table())
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range found {
		if all = append(all, m.PID); m.Detached {
			daemons = append(daemons, m.PID)
		}
	}
	return all, daemons
}

func wantMembers(t *testing.T, tree *Tree, w *world, want ...*simulated) {
	t.Helper()
	if got, _ := members(t, tree, w); !slices.EqualFunc(got, want, func(pid int, p *simulated) bool { return pid == p.PID }) {
		t.Errorf("got %v, want %d others", got, len(want))
	}
}

// TestRandomWorlds checks each half of the rule: no stranger is ever a member,
// every process with the tag or a plain tie is, and daemons are told from the rest.
func TestRandomWorlds(t *testing.T) {
	tied, detached := 0, 0
	for seed := range uint64(4000) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(seed%2 == 0)
		for range 10 + random.IntN(60) {
			w.step(random)
		}
		for _, e := range w.execs {
			found, daemons := members(t, New(e), w)
			leader := w.processes[e.Leader]
			for pid, p := range w.processes {
				isMember := slices.Contains(found, pid)
				if isMember && p.owner != e.Leader {
					t.Fatalf("seed %d: exec %d was given %+v", seed, e.Leader, p)
				}
				holds := func(p *simulated) bool {
					return p != nil && slices.ContainsFunc(p.pipes, func(pipe string) bool { return slices.Contains(outputsOf(e.Leader), pipe) })
				}
				if p.tag == e.Tag || p.Session == e.Leader || slices.Contains(found, p.Parent) || holds(p) && holds(leader) {
					if tied++; !isMember {
						t.Fatalf("seed %d: exec %d lacks %+v", seed, e.Leader, p)
					}
				}
				if isDaemon := slices.Contains(daemons, pid); isMember && isDaemon != (p.Session != e.Leader && !holds(p) || slices.Contains(daemons, p.Parent)) {
					t.Fatalf("seed %d: exec %d, daemon %t: %+v", seed, e.Leader, isDaemon, p)
				}
			}
			detached += len(daemons)
		}
	}
	if tied < 10_000 || detached < 100 {
		t.Errorf("only %d members and %d daemons were tried", tied, detached)
	}
}

func TestDetachedProcesses(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	holder, daemon, reset := w.fork(leader), w.fork(leader), w.fork(leader)
	below := w.fork(holder)
	holder.Session, below.Session, below.pipes = holder.PID, holder.PID, nil
	daemon.Session, daemon.pipes = daemon.PID, nil
	reset.Session, reset.pipes, reset.tag = reset.PID, nil, 0

	before := New(w.execs[0])
	wantMembers(t, before, w, leader, holder, daemon, reset, below)
	w.exit(leader)
	wantMembers(t, before, w, holder, daemon, reset, below)
	wantMembers(t, New(w.execs[0]), w, holder, daemon, below)
	if got, err := New(w.execs[0]).Holders(w.table()); err != nil || len(got) != 2 || got[0].PID != holder.PID || got[1].PID != below.PID {
		t.Errorf("want the holder and its child, got %v, %v", got, err)
	}
}

// With crun before 1.20 the session is that of a process that has exited.
func TestSessionThatIsNotTheLeadersPID(t *testing.T) {
	w := newWorld(false)
	w.tagged = false
	leader := w.exec()
	leader.Session = 999
	middle := w.fork(leader)
	orphan := w.fork(middle)
	orphan.pipes = nil
	w.exit(middle)
	if all, daemons := members(t, New(w.execs[0]), w); !slices.Equal(all, []int{leader.PID, orphan.PID}) || len(daemons) > 0 {
		t.Errorf("got %v, with the daemons %v", all, daemons)
	}
}

func TestWhatIsDetached(t *testing.T) {
	const pipe, appsLog = "pipe:[1]", "pipe:[2]"
	for name, test := range map[string]struct {
		// arrange changes a leader, its child and its grandchild, which all begin in the foreground.
		arrange     func(leader, child, grandchild *simulated)
		interrupted bool
		detached    int
	}{
		"a quiet foreground child":              {func(_, c, g *simulated) { c.pipes, g.pipes = nil, nil }, false, 0},
		"a job with the exec's output":          {func(_, c, _ *simulated) { c.Name = "background" }, false, 0},
		"a job with its own, and all below it":  {func(_, c, _ *simulated) { c.Name, c.pipes = "background", nil }, false, 2},
		"a session with only the exec's stderr": {func(_, _, g *simulated) { g.Session, g.pipes[0] = g.PID, appsLog }, false, 1},
		"a session that the leader reads":       {func(l, _, g *simulated) { g.Session, g.pipes[0], l.reads = g.PID, pipe, []string{pipe} }, false, 0},
		"a pipeline of jobs that ends in the exec's output": {func(_, c, g *simulated) {
			c.Name, g.Name, g.pipes[0], c.reads = "background", "background", pipe, []string{pipe}
		}, false, 0},
		"a job that writes where the leader does": {func(l, _, g *simulated) { g.Name, g.pipes[0], l.pipes[0] = "background", appsLog, appsLog }, false, 1},
		"any job of an interrupted exec":          {func(_, _, g *simulated) { g.Name = "background" }, true, 1},
	} {
		w := newWorld(false)
		leader := w.exec()
		child := w.fork(leader)
		test.arrange(leader, child, w.fork(child))
		w.execs[0].Interrupted = test.interrupted
		tree := New(w.execs[0])
		if all, detached := members(t, tree, w); len(all) != 3 || len(detached) != test.detached {
			t.Errorf("%s: of %v, %v are detached", name, all, detached)
		}
		// The end of the leader closes the pipes that it read, and changes nothing.
		w.exit(leader)
		if _, detached := members(t, tree, w); len(detached) != test.detached {
			t.Errorf("%s: without the leader, %v are detached", name, detached)
		}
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
	wantMembers(t, New(w.execs[0]), w)
}

func TestPipesPassedToTheApp(t *testing.T) {
	w := newWorld(false)
	leader := w.exec()
	w.processes[initPID].pipes = slices.Concat(w.processes[initPID].pipes, leader.pipes)
	worker := w.fork(w.processes[initPID])
	worker.Session = worker.PID
	wantMembers(t, New(w.execs[0]), w, leader)

	w.exit(leader)
	w.launch(-1)
	wantMembers(t, New(w.execs[0]), w)
}
