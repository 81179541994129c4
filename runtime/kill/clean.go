package kill

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// gentleness is how long the gentle way may go without finding or ending a process,
	// and maxGentleness how long in all, before SIGKILL.
	gentleness    = 4 * time.Second
	maxGentleness = 20 * time.Second
	// lateness is how long past that the tracer is waited for. A call that it
	// makes can block behind a process that hangs in the kernel.
	lateness = 250 * time.Millisecond
	// stopping is how long processes get to stop before the first is ended.
	stopping = 250 * time.Millisecond
	// blocking is how long a parent waits for a killed child that is in state D.
	blocking = time.Second
)

// Cleanly ends what find returns without running any more of its code, and
// leaves no zombie of a process whose parent is among it.
//
// It stops them all with ptrace. Then, children first, each is made to reap its
// children and to exit with status 1. Whatever resists gets [AtOnce].
func Cleanly(ctx context.Context, find Find) (Result, error) {
	gentle, cancel := context.WithTimeout(ctx, maxGentleness)
	defer cancel()
	t := &tracer{reaped: map[proc.ID]bool{}, stalled: time.AfterFunc(gentleness, cancel)}
	defer t.stalled.Stop()
	var finding sync.Mutex
	t.search = newSearch(func() ([]proc.Process, error) {
		finding.Lock()
		defer finding.Unlock()
		if err := gentle.Err(); err != nil {
			return nil, err
		}
		return find()
	})
	done := onOwnThread(func() { t.run(gentle) })
	select {
	case <-done:
	case <-gentle.Done():
	}
	select {
	case <-done:
	case <-time.After(lateness):
		// It may be the search that blocks, so this must do without one.
		t.fallBack(errors.New("tracing blocked"))
		for _, h := range t.found() {
			_ = h.kill() // AtOnce tries again, and reports a failure
		}
	}
	cancel()

	finding.Lock()
	defer finding.Unlock()
	var (
		ended []proc.Process
		known = map[proc.ID]bool{}
	)
	for _, h := range t.found() {
		ended, known[h.ID] = append(ended, h.Process), true
	}
	// One that hangs in its exit may have lost the ties that found it.
	withEnded := func(more []proc.Process) []proc.Process {
		return slices.Concat(ended, slices.DeleteFunc(more, func(p proc.Process) bool { return known[p.ID] }))
	}
	result, err := AtOnce(ctx, func() ([]proc.Process, error) {
		found, err := find()
		return withEnded(found), err
	})

	t.mu.Lock()
	defer t.mu.Unlock()
	result.Ended, result.Fallback, result.reaped = withEnded(result.Ended), t.fallback, maps.Clone(t.reaped)
	return result, err
}

// tracer is the tracer. What is not under mu belongs to its thread.
type tracer struct {
	*search
	// victims are in the order of their finding, so parents first.
	victims []*victim
	// stalled ends the gentle way, unless it is reset.
	stalled *time.Timer
	// misled is set once a stranger has been seized.
	misled bool

	mu       sync.Mutex
	handles  []*handle
	reaped   map[proc.ID]bool
	fallback error
}

func (t *tracer) found() []*handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.handles)
}

type victim struct {
	*tracee
	children []*victim
	seized   time.Time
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
		for _, v := range t.victims {
			v.close()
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
				t.stalled.Reset(gentleness)
			}
		case !slices.ContainsFunc(t.victims, func(v *victim) bool { return !v.settled() }):
			return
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
	failures := make([]error, len(handles))
	fresh := make([]*victim, len(handles))
	for i, h := range handles {
		fresh[i] = &victim{tracee: newTracee(h), seized: time.Now()}
		byPID[h.PID] = fresh[i]
		failures[i] = fresh[i].seize()
	}
	t.victims = append(t.victims, fresh...)
	for i, v := range fresh {
		if parent := byPID[v.Parent]; parent != nil {
			parent.children = append(parent.children, v)
		}
		// One that cannot be stopped must not live to see a child end.
		if failures[i] != nil {
			t.kill(v, failures[i])
		}
	}
	return progress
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
			if err := v.seize(); err != nil {
				t.kill(v, err)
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

// endLeaves ends the processes that have no child left, and reports whether
// there were any.
func (t *tracer) endLeaves(ctx context.Context) (progress bool) {
	// Only a process that has stopped can be made to die with criguard. If some
	// died with it and others were let go, those would run their next statement.
	for _, v := range t.victims {
		v.arm()
	}
	for _, v := range t.victims {
		if !v.doomed.IsZero() || v.dead() || slices.ContainsFunc(v.children, func(c *victim) bool { return !c.settled() }) {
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
		t.stalled.Reset(gentleness)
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
	t.mu.Lock()
	for _, child := range v.children {
		t.reaped[child.ID] = !child.exists()
	}
	t.mu.Unlock()
	v.doomed = time.Now()
	if err := caller.exit(ctx); err != nil {
		t.kill(v, err)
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
