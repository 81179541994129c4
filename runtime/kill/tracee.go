package kill

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

// With EXITKILL a stopped tracee dies with its tracer, where one under SIGSTOP
// would stay stopped.
const traceOptions = unix.PTRACE_O_EXITKILL | unix.PTRACE_O_TRACESYSGOOD

// errStranger means that a thread was seized just as its id was reused. It has
// not been stopped and has no EXITKILL. The end of the tracer lets go of it.
var errStranger = errors.New("its pid was reused")

// tracee is a process under ptrace. Only the thread that seized it may use it.
type tracee struct {
	*handle
	// stopped has an entry for each traced thread that has yet to exit.
	stopped map[int]bool
	// armed and wasDead spare calls to the kernel.
	armed, wasDead bool
}

func newTracee(h *handle) *tracee {
	return &tracee{handle: h, stopped: map[int]bool{}}
}

// seize asks the threads that are not traced yet to stop. Each does so before
// it runs another instruction of its own.
func (t *tracee) seize() error {
	tids, err := proc.Threads(t.PID)
	if errors.Is(err, proc.ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	for _, tid := range tids {
		if _, traced := t.stopped[tid]; traced {
			continue
		}
		if !t.has(tid) {
			continue
		}
		if err := unix.PtraceSeize(tid); err != nil {
			if threadExited(tid) {
				continue
			}
			return fmt.Errorf("cannot trace it: %w", err)
		}
		// ptrace takes no pidfd. A traced thread keeps its id, so if that is the
		// process's now it stays so.
		if !t.has(tid) {
			return errStranger
		}
		t.stopped[tid] = false
		// It fails only for a thread that has gone, which collect learns.
		_ = unix.PtraceInterrupt(tid)
	}
	return nil
}

func (t *tracee) has(tid int) bool {
	return unix.Tgkill(t.PID, tid, 0) == nil && t.exists()
}

// collect takes the threads' news without blocking, and reports whether one has stopped.
func (t *tracee) collect() (stopped bool) {
	for tid := range t.stopped {
		if status, ok := t.check(tid); ok && status.Stopped() {
			stopped, t.armed = true, false
		}
	}
	return stopped
}

// arm sets the options of the threads that have stopped.
func (t *tracee) arm() {
	for tid, stopped := range t.stopped {
		if stopped && !t.armed {
			// It fails only for a thread that has gone.
			_ = unix.PtraceSetOptions(tid, traceOptions)
		}
	}
	t.armed = true
}

// check reports false if a thread has no news. It waits for that thread alone,
// as the process that we run in may have children of its own.
func (t *tracee) check(tid int) (unix.WaitStatus, bool) {
	var status unix.WaitStatus
	pid, err := unix.Wait4(tid, &status, unix.WNOHANG|unix.WALL, nil)
	switch {
	case errors.Is(err, unix.EINTR) || err == nil && pid == 0:
		return 0, false
	case err == nil && status.Stopped():
		t.stopped[tid] = true
	default:
		delete(t.stopped, tid)
	}
	return status, true
}

// resume lets a stopped thread run to the next edge of a system call. A signal
// that it stopped for is dropped.
func (t *tracee) resume(tid int) error {
	t.stopped[tid] = false
	return unix.PtraceSyscall(tid, 0)
}

// await returns the signal that a resumed thread next stops with.
func (t *tracee) await(ctx context.Context, tid int) (unix.Signal, error) {
	for pause := (backoff{}); ctx.Err() == nil; pause.sleep() {
		if status, ok := t.check(tid); ok && status.Stopped() {
			return status.StopSignal(), nil
		} else if ok {
			return 0, proc.ErrGone
		}
		// A thread group's leader reports its end only after the others.
		if pause.long() && threadExited(tid) {
			return 0, proc.ErrGone
		}
	}
	return 0, ctx.Err()
}

// running reports whether a thread has yet to stop.
func (t *tracee) running() bool {
	return slices.Contains(slices.Collect(maps.Values(t.stopped)), false)
}

// stoppedThread returns one that can make a system call, or 0 if there is none.
func (t *tracee) stoppedThread() int {
	if t.stopped[t.PID] {
		return t.PID
	}
	for tid, stopped := range t.stopped {
		if !stopped {
			continue
		}
		if thread, err := proc.Read(tid); err == nil && !thread.Worker {
			return tid
		}
	}
	return 0
}

// blocked reports whether a thread is in an uninterruptible wait.
func (t *tracee) blocked() bool {
	return slices.ContainsFunc(append(slices.Collect(maps.Keys(t.stopped)), t.PID), func(tid int) bool {
		p, err := proc.Read(tid)
		return err == nil && p.State == "D"
	})
}

// dead reports whether the process has exited, and its parent can reap it.
func (t *tracee) dead() bool {
	t.wasDead = t.wasDead || len(t.stopped) == 0 && t.exited()
	return t.wasDead
}

func threadExited(tid int) bool {
	thread, err := proc.Read(tid)
	return errors.Is(err, proc.ErrGone) || thread.State == "Z" || thread.State == "X"
}
