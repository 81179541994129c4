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

// traceOptions make a stopped tracee die with its tracer, where a process under SIGSTOP
// would stay stopped, and mark the stops at system calls.
const traceOptions = unix.PTRACE_O_EXITKILL | unix.PTRACE_O_TRACESYSGOOD

// errStranger means that a thread of another process was seized, because an id was reused
// at that moment. It has not been stopped and has no EXITKILL, so it runs on unharmed
// when the tracer's thread ends.
var errStranger = errors.New("its pid was reused")

// tracee is a process under ptrace. Only the thread that seized it may use it.
type tracee struct {
	handle   *handle
	watchdog *watchdog
	// stopped has an entry for each traced thread that has yet to exit. It is true while the thread is stopped.
	stopped map[int]bool
	// optionsSet is true if no thread has stopped since the last call of setOptions.
	optionsSet bool
	// wasDead caches a true result of dead.
	wasDead bool
}

func newTracee(h *handle, w *watchdog) *tracee {
	return &tracee{handle: h, watchdog: w, stopped: map[int]bool{}}
}

// seize asks the threads that are not traced yet to stop. Each does so before
// it runs another instruction of its own.
func (t *tracee) seize() error {
	tids, err := proc.Threads(t.handle.PID)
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
		// ptrace takes no pidfd, so the id may have been reused just before. It cannot be
		// reused while the thread is traced, so one more check settles whose it is.
		if !t.has(tid) {
			return errStranger
		}
		t.stopped[tid] = false
		// It fails only for a thread that has gone, which collect learns.
		_ = unix.PtraceInterrupt(tid)
	}
	return nil
}

// has reports whether tid is a thread of this very process.
func (t *tracee) has(tid int) bool {
	return unix.Tgkill(t.handle.PID, tid, 0) == nil && t.handle.exists()
}

// collect notes which threads have stopped or exited, without blocking. It reports whether one has newly stopped.
func (t *tracee) collect() (stopped bool) {
	for tid := range t.stopped {
		status, changed := t.check(tid)
		if changed && status.Stopped() {
			stopped = true
			t.optionsSet = false
		}
	}
	return stopped
}

// setOptions gives traceOptions to the threads that have stopped. A running thread cannot be given them.
func (t *tracee) setOptions() {
	for tid, stopped := range t.stopped {
		if stopped && !t.optionsSet {
			// It fails only for a thread that has gone.
			_ = unix.PtraceSetOptions(tid, traceOptions)
		}
	}
	t.optionsSet = true
}

// check notes whether a thread has stopped or exited, and reports false if it has done neither.
// It waits for that thread alone, as the process that we run in may have children of its own.
func (t *tracee) check(tid int) (unix.WaitStatus, bool) {
	var status unix.WaitStatus
	pid, err := unix.Wait4(tid, &status, unix.WNOHANG|unix.WALL, nil)
	switch {
	case errors.Is(err, unix.EINTR):
		return 0, false
	case err == nil && pid == 0:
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
		status, changed := t.check(tid)
		if changed && status.Stopped() {
			return status.StopSignal(), nil
		}
		if changed {
			return 0, proc.ErrGone
		}
		// A thread group's leader reports its end only after the others.
		if pause.atMax() && threadExited(tid) {
			return 0, proc.ErrGone
		}
		t.watchdog.excuseIf(t.runnable)
	}
	return 0, ctx.Err()
}

// running reports whether a thread has yet to stop.
func (t *tracee) running() bool {
	return slices.Contains(slices.Collect(maps.Values(t.stopped)), false)
}

// stoppedThread returns a stopped thread that can make a system call, or 0 if there is none.
func (t *tracee) stoppedThread() int {
	if t.stopped[t.handle.PID] {
		return t.handle.PID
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
	return t.hasThreadIn("D")
}

// runnable reports whether the process has yet to stop or to exit, and waits only for a CPU.
func (t *tracee) runnable() bool {
	return t.running() && t.hasThreadIn("R")
}

func (t *tracee) hasThreadIn(state string) bool {
	tids := append(slices.Collect(maps.Keys(t.stopped)), t.handle.PID)
	return slices.ContainsFunc(tids, func(tid int) bool {
		p, err := proc.Read(tid)
		return err == nil && p.State == state
	})
}

// dead reports whether the process has exited, and its parent can reap it.
func (t *tracee) dead() bool {
	if !t.wasDead && len(t.stopped) == 0 {
		t.wasDead = t.handle.exited()
	}
	return t.wasDead
}

func threadExited(tid int) bool {
	thread, err := proc.Read(tid)
	return errors.Is(err, proc.ErrGone) || thread.State == "Z" || thread.State == "X"
}
