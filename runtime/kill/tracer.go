package kill

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// stopTimeout is how long processes get to stop before the first is ended.
	stopTimeout = 250 * time.Millisecond
	// blockedTimeout is how long a parent waits for a killed child that is in state D.
	blockedTimeout = time.Second
)

// tracer ends a tree of processes from the leaves up. The fields above mu may be used only on its thread.
type tracer struct {
	search *search
	target Target
	// victims are in the order in which they were found, so parents come first.
	victims  []*victim
	watchdog *watchdog
	// seizedStranger is set after errStranger. The tracer must then end, which frees the stranger.
	seizedStranger bool
	// signalled is set once SIGTERM has been sent. What is forked after that gets none.
	signalled bool

	// mu guards the fields below. Cleanly uses them from its own goroutine, even while the tracer's thread
	// is blocked. After killRest the handles are closed: they still describe their processes, but signal nothing.
	mu      sync.Mutex
	handles []*handle
	reaped  map[proc.ID]bool
	// left are the processes that are to run on, by pid.
	left map[int]proc.Process
	// fallback is the first reason why a process could not be ended cleanly.
	fallback error
}

// found returns the processes that are to end.
func (t *tracer) found() []*handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.handles), func(h *handle) bool { return t.left[h.PID].ID == h.ID })
}

// withoutLeft removes the processes that are to run on, and their descendants.
func (t *tracer) withoutLeft(found []proc.Process, err error) ([]proc.Process, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.left) == 0 {
		return found, err
	}
	return slices.DeleteFunc(parentsFirst(found), func(p proc.Process) bool {
		if _, below := t.left[p.Parent]; below {
			t.left[p.PID] = p
		}
		return t.left[p.PID].ID == p.ID
	}), err
}

// victim is a process that the tracer is to end.
type victim struct {
	process proc.Process
	tracee  *tracee
	// parent is nil unless the process's parent is a victim too.
	parent   *victim
	children []*victim
	// seized is when it was last asked to stop.
	seized time.Time
	// traceErr is why it cannot be made to reap or to exit, or nil. It is final once triaged is true.
	traceErr error
	triaged  bool
	// mayTerminate is true while it may yet be given SIGTERM.
	mayTerminate bool
	// endedAt is when it was killed or made to exit, and zero until then.
	endedAt time.Time
}

// run ends the victims. Each pass of its loop takes the first step that has something to
// do, so no process is ended until all have stopped and the search finds no more.
func (t *tracer) run(ctx context.Context) {
	t.watchdog.attach()
	defer t.killRest()
	var pause backoff
	mustSearch := true
	for ctx.Err() == nil && !t.seizedStranger {
		// A process that has just stopped may have been forking.
		if t.poll() {
			mustSearch = true
		}
		switch {
		case t.stopping():
			pause.sleep()
		case mustSearch:
			mustSearch = t.seizeNew()
			if mustSearch {
				t.watchdog.progress()
			}
		case allSettled(t.victims):
			return
		case t.triage():
		case t.terminateLeaves(ctx):
			mustSearch = true
		case t.endLeaves(ctx):
			pause = backoff{}
		default:
			t.watchdog.excuseIf(t.anyRunnable)
			pause.sleep()
		}
	}
}

// killRest kills the victims that have not been ended, and closes the handles. One that
// has not stopped would otherwise run on when the tracer's thread ends.
func (t *tracer) killRest() {
	for _, v := range t.victims {
		if v.endedAt.IsZero() && !v.tracee.dead() {
			t.kill(v, errors.New("the gentle way was given up"))
		}
	}
	for _, h := range t.handles {
		h.close()
	}
}

// seizeNew searches for more processes, and asks them to stop. It reports whether to search
// again: it found a new process, or one that had already exited and may have forked first.
func (t *tracer) seizeNew() bool {
	handles, progress := t.search.next()
	t.mu.Lock()
	t.handles = append(t.handles, handles...)
	t.mu.Unlock()
	byPID := map[int]*victim{}
	for _, v := range t.victims {
		byPID[v.process.PID] = v
	}
	for _, h := range handles {
		v := &victim{process: h.Process, tracee: newTracee(h, t.watchdog), parent: byPID[h.Parent], seized: time.Now()}
		v.mayTerminate = t.target.Terminate && !t.signalled && !t.target.RuntimeKills(h.Process)
		if held := t.target.Held; held != nil && held.tracee.handle.ID == h.ID {
			// This thread is its tracer already.
			v.tracee.stopped = held.tracee.stopped
		}
		byPID[h.PID] = v
		if v.parent != nil {
			v.parent.children = append(v.parent.children, v)
		}
		t.victims = append(t.victims, v)
		v.traceErr = v.tracee.seize()
		if errors.Is(v.traceErr, errStranger) {
			t.kill(v, v.traceErr)
		}
	}
	return progress
}

// triage deals with the new victims that cannot be traced, before any other is ended.
// It reports whether there were any new victims.
//
// Only SIGKILL can end such a victim. If PID 1 would reap it, PID 1 would hear of a signal
// that the runtime alone does not send. That victim is left to run on, with its descendants.
func (t *tracer) triage() (fresh bool) {
	left := map[*victim]bool{}
	for _, v := range t.victims {
		if v.triaged {
			continue
		}
		v.triaged = true
		fresh = true
		if tid := v.tracee.stoppedThread(); tid != 0 && v.traceErr == nil {
			if err := new(registers).read(tid); errors.Is(err, errUnknownABI) {
				v.traceErr = err
			}
		}
		parentCanReap := v.parent != nil && v.parent.traceErr == nil
		switch {
		case !v.endedAt.IsZero():
		case left[v.parent]:
			left[v] = true
		case v.traceErr == nil:
		case t.target.RuntimeKills(v.process) || parentCanReap:
			// It is killed before its children, so that it does not live to see one end.
			t.kill(v, v.traceErr)
		default:
			left[v] = true
			t.fallBack(fmt.Errorf("process %d runs on: %w", v.process.PID, v.traceErr))
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// Those that are left have no EXITKILL yet, so they run on when the tracer's thread ends.
	t.victims = slices.DeleteFunc(t.victims, func(v *victim) bool {
		if left[v] {
			t.left[v.process.PID] = v.process
		} else {
			v.children = slices.DeleteFunc(v.children, func(child *victim) bool { return left[child] })
		}
		return left[v]
	})
	return fresh
}

// poll notes which threads have stopped or exited. It reports whether one of a victim that is still to end has stopped.
func (t *tracer) poll() (stopped bool) {
	for _, v := range t.victims {
		if !v.tracee.collect() {
			continue
		}
		if !v.endedAt.IsZero() {
			// The victim has stopped again, so its exit_group was refused, as by a seccomp filter.
			t.kill(v, errors.New("it did not exit"))
			continue
		}
		stopped = true
		// The thread that has stopped may have just created another.
		err := v.tracee.seize()
		if err == nil {
			continue
		}
		if v.triaged || errors.Is(err, errStranger) {
			t.kill(v, err)
		} else {
			v.traceErr = err
		}
	}
	return stopped
}

// stopping reports whether a process is still being given time to stop.
func (t *tracer) stopping() bool {
	return slices.ContainsFunc(t.victims, func(v *victim) bool {
		return v.endedAt.IsZero() && v.tracee.running() && time.Since(v.seized) < stopTimeout
	})
}

func (t *tracer) anyRunnable() bool {
	return slices.ContainsFunc(t.victims, func(v *victim) bool { return v.tracee.runnable() })
}

// leaves returns the victims that have yet to end, and have no child left.
func (t *tracer) leaves() []*victim {
	// Only a process that has stopped can be made to die with criguard. If some
	// died with it and others were let go, those would run their next statement.
	for _, v := range t.victims {
		v.tracee.setOptions()
	}
	return slices.DeleteFunc(slices.Clone(t.victims), func(v *victim) bool {
		return !v.endedAt.IsZero() || v.tracee.dead() || !allSettled(v.children)
	})
}

// endLeaves ends the leaves that have stopped or never will, and reports whether there were any.
func (t *tracer) endLeaves(ctx context.Context) (progress bool) {
	for _, v := range t.leaves() {
		// A victim that has become a leaf since terminateLeaves looked is still due its SIGTERM.
		if v.mayTerminate && v.tracee.stoppedThread() != 0 {
			continue
		}
		if tid := v.tracee.stoppedThread(); tid != 0 {
			t.end(ctx, v, tid)
		} else if v.tracee.blocked() {
			// Most such waits, as for NFS, end for SIGKILL and for nothing else.
			t.kill(v, errors.New("it does not stop"))
		} else {
			continue
		}
		progress = true
		t.watchdog.progress()
	}
	return progress
}

// end has the stopped thread tid reap the victim's children, and exit.
func (t *tracer) end(ctx context.Context, v *victim, tid int) {
	injector, err := v.tracee.newInjector(tid)
	if err != nil {
		t.kill(v, err)
		return
	}
	// Children that were zombies already are in no cgroup, and were never found.
	if len(v.children) > 0 || len(proc.Children(v.process.PID)) > 0 {
		if err := injector.reap(ctx); err != nil {
			t.fallBack(fmt.Errorf("process %d: %w", v.process.PID, err))
		}
	}
	t.noteReaped(v)
	v.endedAt = time.Now()
	if err := injector.exit(ctx); err != nil {
		t.kill(v, err)
	}
}

func (t *tracer) noteReaped(v *victim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, child := range v.children {
		t.reaped[child.process.ID] = !child.tracee.handle.exists()
	}
}

// kill sends a victim SIGKILL, and records why it could not be ended cleanly.
func (t *tracer) kill(v *victim, why error) {
	v.endedAt = time.Now()
	if errors.Is(why, errStranger) {
		t.seizedStranger = true
	}
	// AtOnce tries again, and reports a failure.
	_ = v.tracee.handle.kill()
	t.fallBack(fmt.Errorf("process %d: %w", v.process.PID, why))
}

func (t *tracer) fallBack(why error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fallback == nil {
		t.fallback = why
	}
}

// settled reports whether v is dead, or was ended a while ago and is stuck in the kernel.
func (v *victim) settled() bool {
	if v.tracee.dead() {
		return true
	}
	return !v.endedAt.IsZero() && time.Since(v.endedAt) > blockedTimeout && v.tracee.blocked()
}

func allSettled(victims []*victim) bool {
	return !slices.ContainsFunc(victims, func(v *victim) bool { return !v.settled() })
}
