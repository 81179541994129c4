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
	// stopping is how long processes get to stop before the first is ended.
	stopping = 250 * time.Millisecond
	// blocking is how long a parent waits for a killed child that is in state D.
	blocking = time.Second
)

// tracer takes a tree of processes apart. What is not under mu belongs to its thread.
type tracer struct {
	*search
	target Target
	// victims are in the order of their finding, so parents first.
	victims []*victim
	// stalled ends the gentle way, unless it is reset.
	stalled *time.Timer
	// misled is set once a stranger has been seized.
	misled bool
	// signalled is set once SIGTERM has been sent. What is forked after that gets none.
	signalled bool

	mu      sync.Mutex
	handles []*handle
	reaped  map[proc.ID]bool
	// left are the processes that are to run on, by pid.
	left     map[int]proc.Process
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

type victim struct {
	*tracee
	// parent is nil unless that is a victim too.
	parent   *victim
	children []*victim
	seized   time.Time
	// resists is why it cannot be made to reap or to exit, once vetted.
	resists error
	vetted  bool
	// graceful is true while it may yet be given SIGTERM.
	graceful bool
	// doomed is when it was killed or made to exit, and zero until then.
	doomed time.Time
}

func (t *tracer) run(ctx context.Context) {
	// The thread's end would let go of those that have not stopped yet.
	defer func() {
		for _, v := range t.victims {
			if v.doomed.IsZero() && !v.dead() {
				t.kill(v, errors.New("the gentle way was given up"))
			}
		}
		for _, h := range t.handles {
			h.close()
		}
	}()
	var pause backoff
	for stale := true; ctx.Err() == nil && !t.misled; {
		// A process that has just stopped may have been forking.
		stale = t.poll() || stale
		switch {
		case t.stopping():
			pause.sleep()
		case stale:
			if stale = t.seizeNew(); stale {
				t.stalled.Reset(stallTimeout)
			}
		case !slices.ContainsFunc(t.victims, func(v *victim) bool { return !v.settled() }):
			return
		case t.vet():
		case t.terminateLeaves(ctx):
			stale = true
		case t.endLeaves(ctx):
			pause = backoff{}
		default:
			pause.sleep()
		}
	}
}

// seizeNew reports whether it found anything new.
func (t *tracer) seizeNew() bool {
	handles, progress := t.next()
	t.mu.Lock()
	t.handles = append(t.handles, handles...)
	t.mu.Unlock()
	byPID := map[int]*victim{}
	for _, v := range t.victims {
		byPID[v.PID] = v
	}
	for _, h := range handles {
		v := &victim{tracee: newTracee(h), parent: byPID[h.Parent], seized: time.Now()}
		v.graceful = t.target.Terminate && !t.signalled && !t.target.RuntimeKills(h.Process)
		if held := t.target.Held; held != nil && held.process.ID == h.ID {
			// This thread is its tracer already.
			v.stopped = held.process.stopped
		}
		byPID[h.PID] = v
		if v.parent != nil {
			v.parent.children = append(v.parent.children, v)
		}
		t.victims = append(t.victims, v)
		if v.resists = v.seize(); errors.Is(v.resists, errStranger) {
			t.kill(v, v.resists)
		}
	}
	return progress
}

// vet deals with the new victims that resist, before any other is ended, and
// reports whether there were new ones.
//
// Only SIGKILL can end those. If PID 1 would reap one, it would hear of a signal
// that the runtime alone does not send. So that one runs on, with its descendants.
func (t *tracer) vet() (fresh bool) {
	left := map[*victim]bool{}
	for _, v := range t.victims {
		if v.vetted {
			continue
		}
		v.vetted, fresh = true, true
		if tid := v.stoppedThread(); tid != 0 && v.resists == nil {
			if err := new(registers).read(tid); errors.Is(err, errUnknownABI) {
				v.resists = err
			}
		}
		switch {
		case !v.doomed.IsZero():
		case left[v.parent]:
			left[v] = true
		case v.resists == nil:
		case t.target.RuntimeKills(v.Process) || v.parent != nil && v.parent.resists == nil:
			// It must not live to see a child end.
			t.kill(v, v.resists)
		default:
			left[v] = true
			t.fallBack(fmt.Errorf("process %d runs on: %w", v.PID, v.resists))
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// They have no EXITKILL, so the end of the tracer lets go of them.
	t.victims = slices.DeleteFunc(t.victims, func(v *victim) bool {
		if left[v] {
			t.left[v.PID] = v.Process
		} else {
			v.children = slices.DeleteFunc(v.children, func(child *victim) bool { return left[child] })
		}
		return left[v]
	})
	return fresh
}

// poll reports whether a thread has newly stopped.
func (t *tracer) poll() (stopped bool) {
	for _, v := range t.victims {
		switch {
		case !v.collect():
		case !v.doomed.IsZero():
			t.kill(v, errors.New("it did not exit"))
		default:
			stopped = true
			// It may have been making a thread.
			if err := v.seize(); err != nil && (v.vetted || errors.Is(err, errStranger)) {
				t.kill(v, err)
			} else if err != nil {
				v.resists = err
			}
		}
	}
	return stopped
}

// stopping reports whether a process is still being given time to stop.
func (t *tracer) stopping() bool {
	return slices.ContainsFunc(t.victims, func(v *victim) bool {
		return v.doomed.IsZero() && v.running() && time.Since(v.seized) < stopping
	})
}

// leaves returns the victims that have yet to end, and have no child left.
func (t *tracer) leaves() []*victim {
	// Only a process that has stopped can be made to die with criguard. If some
	// died with it and others were let go, those would run their next statement.
	for _, v := range t.victims {
		v.arm()
	}
	return slices.DeleteFunc(slices.Clone(t.victims), func(v *victim) bool {
		return !v.doomed.IsZero() || v.dead() || slices.ContainsFunc(v.children, func(c *victim) bool { return !c.settled() })
	})
}

// endLeaves reports whether it ended any.
func (t *tracer) endLeaves(ctx context.Context) (progress bool) {
	for _, v := range t.leaves() {
		// It has become a leaf since terminateLeaves looked.
		if v.graceful && v.stoppedThread() != 0 {
			continue
		}
		if tid := v.stoppedThread(); tid != 0 {
			t.end(ctx, v, tid)
		} else if v.blocked() {
			// Most such waits, as for NFS, end for SIGKILL and for nothing else.
			t.kill(v, errors.New("it does not stop"))
		} else {
			continue
		}
		progress = true
		t.stalled.Reset(stallTimeout)
	}
	return progress
}

func (t *tracer) end(ctx context.Context, v *victim, tid int) {
	caller, err := v.caller(tid)
	if err != nil {
		t.kill(v, err)
		return
	}
	// Children that were zombies already are in no cgroup, and were never found.
	if len(v.children) > 0 || len(proc.Children(v.PID)) > 0 {
		if err := caller.reap(ctx); err != nil {
			t.fallBack(fmt.Errorf("process %d: %w", v.PID, err))
		}
	}
	t.noteReaped(v)
	v.doomed = time.Now()
	if err := caller.exit(ctx); err != nil {
		t.kill(v, err)
	}
}

func (t *tracer) noteReaped(v *victim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, child := range v.children {
		t.reaped[child.ID] = !child.exists()
	}
}

func (t *tracer) kill(v *victim, why error) {
	v.doomed = time.Now()
	t.misled = t.misled || errors.Is(why, errStranger)
	// AtOnce tries again, and reports a failure.
	_ = v.kill()
	t.fallBack(fmt.Errorf("process %d: %w", v.PID, why))
}

func (t *tracer) fallBack(why error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fallback == nil {
		t.fallback = why
	}
}

// settled reports whether v is dead, or not worth waiting for.
func (v *victim) settled() bool {
	return v.dead() || !v.doomed.IsZero() && time.Since(v.doomed) > blocking && v.blocked()
}
