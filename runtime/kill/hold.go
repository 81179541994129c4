package kill

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/thread"
)

const (
	// seizeTimeout is how long ptrace may block, as it does while the process is in an execve that hangs.
	seizeTimeout = 2 * time.Second
	// maxHeldFiles is the most descriptors that a held process is made to close.
	maxHeldFiles = 1024
	// maxHeldPause is the longest time between two polls of a held process's threads.
	maxHeldPause = 100 * time.Millisecond
)

// Held is a process that is stopped for good, but has yet to exit. It stays the
// parent of its children, so that the container's PID 1 never hears of them. It
// dies with criguard, and with its container.
//
// Pass it to [Cleanly], or call Kill, to free it.
type Held struct {
	// tracee may be used only on the tracer's thread. Its handle may be used on any.
	tracee *tracee
	// jobs are run on the tracer's thread, which ends after a job that returns true.
	jobs chan func() (last bool)
	// ended is closed when the tracer's thread has ended.
	ended <-chan struct{}
}

// Hold stops a process before it runs another instruction. If that fails, it kills the process.
func Hold(p proc.Process) (*Held, error) {
	handle, err := open(p)
	if err != nil {
		return nil, err
	}
	h := &Held{tracee: newTracee(handle, &watchdog{}), jobs: make(chan func() bool)}
	seized := make(chan struct{})
	var seizeErr error
	h.ended = thread.Disposable(func() {
		h.tracee.watchdog.attach()
		defer handle.close()
		// When the tracer's thread ends, a process that has not stopped yet would run on.
		defer h.Kill()
		seizeErr = h.tracee.seize()
		if seizeErr == nil && len(h.tracee.stopped) == 0 && !handle.exited() {
			seizeErr = errors.New("it cannot be signalled")
		}
		close(seized)
		if seizeErr == nil {
			h.serve()
		}
	})
	ctx, cancel := context.WithTimeout(context.Background(), maxDuration)
	defer cancel()
	err = errBlocked
	if h.tracee.watchdog.await(ctx, seized, seizeTimeout) {
		err = seizeErr
	}
	if err != nil {
		h.Kill()
		return nil, fmt.Errorf("process %d: %w", p.PID, err)
	}
	return h, nil
}

// serve runs jobs until the process has died. It must notice that death soon: the
// parent hears of it only after the tracer has, and until then the container cannot stop.
func (h *Held) serve() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer cancel()
		h.tracee.handle.wait(ctx)
	}()
	for pause := time.Millisecond; h.poll() == nil; pause = min(2*pause, maxHeldPause) {
		// The pidfd signals the death of a process that has one thread. A stop, and the exit
		// of one thread among several, can only be polled for.
		var poll <-chan time.Time
		if h.tracee.running() || len(h.tracee.stopped) != 1 {
			poll = time.After(pause)
		}
		select {
		case job := <-h.jobs:
			if job() {
				return
			}
		case <-poll:
		case <-ctx.Done():
			return
		}
	}
}

// poll notes which threads have stopped or exited, and makes the stopped ones die
// with the tracer. It returns proc.ErrGone once the process has died.
func (h *Held) poll() error {
	if h.tracee.collect() {
		// The thread that has stopped may have just created another.
		if err := h.tracee.seize(); err != nil {
			return err
		}
	}
	h.tracee.setOptions()
	if h.tracee.dead() {
		return proc.ErrGone
	}
	return nil
}

// CloseFiles closes the process's descriptors, so that its children see what its
// death would show them: its locks are free, and its pipes have ended. If that
// fails, it kills the process.
func (h *Held) CloseFiles(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, maxDuration)
	defer cancel()
	closed := make(chan struct{})
	var closeErr error
	job := func() bool {
		defer close(closed)
		closeErr = h.closeFiles(ctx)
		return false
	}
	select {
	case h.jobs <- job:
	case <-h.ended:
		return nil
	}
	err := errors.New("it did not close its files")
	if h.tracee.watchdog.await(ctx, closed, stallTimeout) {
		err = closeErr
	}
	if err != nil {
		h.Kill()
		return fmt.Errorf("process %d: %w", h.tracee.handle.PID, err)
	}
	return nil
}

func (h *Held) closeFiles(ctx context.Context) error {
	began := time.Now()
	for pause := (backoff{}); h.tracee.running(); pause.sleep() {
		if err := errors.Join(h.poll(), ctx.Err()); err != nil {
			return err
		}
		if time.Since(began) > stopTimeout && h.tracee.blocked() {
			return errors.New("it does not stop")
		}
		h.tracee.watchdog.excuseIf(h.tracee.runnable)
	}
	tid := h.tracee.stoppedThread()
	fds, err := proc.Descriptors(tid, maxHeldFiles+1)
	if err != nil {
		return err
	}
	if len(fds) > maxHeldFiles {
		return fmt.Errorf("it has over %d files open", maxHeldFiles)
	}
	injector, err := h.tracee.newInjector(tid)
	if err != nil {
		return err
	}
	for _, fd := range fds {
		if err := injector.closeFile(ctx, fd); err != nil {
			return err
		}
	}
	return nil
}

// Kill sends the process SIGKILL. It does nothing once the process has died.
func (h *Held) Kill() {
	_ = h.tracee.handle.kill()
}

// finishWith runs f on the thread that traces the process, or on a new one if the
// process has died. It closes the channel when f has returned.
func (h *Held) finishWith(f func()) <-chan struct{} {
	done := make(chan struct{})
	job := func() bool {
		f()
		return true
	}
	go func() {
		defer close(done)
		select {
		case h.jobs <- job:
			<-h.ended
		case <-h.ended:
			<-thread.Disposable(f)
		}
	}()
	return done
}
