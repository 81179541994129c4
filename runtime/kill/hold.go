package kill

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/criguard/criguard/runtime/thread"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// seizeTimeout bounds the wait for ptrace, which blocks while the process is in an execve that hangs.
	seizeTimeout = 2 * time.Second
	// maxHeldFiles is the most descriptors that a held process is made to close.
	maxHeldFiles = 1024
	// maxHeldPause is how soon the tracer takes the news of a held process's threads at the latest.
	maxHeldPause = 100 * time.Millisecond
)

// Held is a process that is stopped for good, but has yet to exit. It stays the
// parent of its children, so that the container's PID 1 never hears of them. It
// dies with criguard, and with its container.
//
// Pass it to [Cleanly], or call Kill, to free it.
type Held struct {
	// process belongs to the thread that traces it, apart from its handle.
	process *tracee
	// jobs are run on that thread. One that returns true is its last.
	jobs chan func() (last bool)
	// ended is closed when the thread has.
	ended <-chan struct{}
}

// Hold stops a process before it runs another instruction. If that fails, it kills the process.
func Hold(p proc.Process) (*Held, error) {
	handle, err := open(p)
	if err != nil {
		return nil, err
	}
	h := &Held{process: newTracee(handle), jobs: make(chan func() bool)}
	seized := make(chan error, 1)
	h.ended = thread.Disposable(func() {
		defer handle.close()
		// The thread's end would let go of a process that has yet to stop.
		defer h.Kill()
		err := h.process.seize()
		if err == nil && len(h.process.stopped) == 0 && !handle.exited() {
			err = errors.New("it cannot be signalled")
		}
		seized <- err
		if err == nil {
			h.serve()
		}
	})
	select {
	case err = <-seized:
	case <-time.After(seizeTimeout):
		err = errors.New("tracing blocked")
	}
	if err != nil {
		h.Kill()
		return nil, fmt.Errorf("process %d: %w", p.PID, err)
	}
	return h, nil
}

// serve runs jobs until the process has died. Its parent learns of that only after
// the tracer, and its container cannot stop before then.
func (h *Held) serve() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer cancel()
		h.process.wait(ctx)
	}()
	for pause := time.Millisecond; h.settle() == nil; pause = min(2*pause, maxHeldPause) {
		// The pidfd tells of the death of a process that has one thread. Nothing tells of a stop, or of another thread.
		var poll <-chan time.Time
		if h.process.running() || len(h.process.stopped) != 1 {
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

// settle takes the news of the threads, and has those that have stopped die with the tracer.
func (h *Held) settle() error {
	if h.process.collect() {
		// It may have been making a thread.
		if err := h.process.seize(); err != nil {
			return err
		}
	}
	h.process.arm()
	if h.process.dead() {
		return proc.ErrGone
	}
	return nil
}

// CloseFiles closes the process's descriptors, so that its children see what its
// death would show them: its locks are free, and its pipes have ended. If that
// fails, it kills the process.
func (h *Held) CloseFiles(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stallTimeout)
	defer cancel()
	closed := make(chan error, 1)
	job := func() bool {
		closed <- h.closeFiles(ctx)
		return false
	}
	select {
	case h.jobs <- job:
	case <-h.ended:
		return nil
	}
	var err error
	select {
	case err = <-closed:
	case <-ctx.Done():
		err = errors.New("it did not close its files")
	}
	if err != nil {
		h.Kill()
		return fmt.Errorf("process %d: %w", h.process.PID, err)
	}
	return nil
}

func (h *Held) closeFiles(ctx context.Context) error {
	began := time.Now()
	for pause := (backoff{}); h.process.running(); pause.sleep() {
		if err := errors.Join(h.settle(), ctx.Err()); err != nil {
			return err
		}
		if time.Since(began) > stopping && h.process.blocked() {
			return errors.New("it does not stop")
		}
	}
	tid := h.process.stoppedThread()
	fds, err := proc.Descriptors(tid, maxHeldFiles+1)
	if err != nil {
		return err
	}
	if len(fds) > maxHeldFiles {
		return fmt.Errorf("it has over %d files open", maxHeldFiles)
	}
	caller, err := h.process.caller(tid)
	if err != nil {
		return err
	}
	for _, fd := range fds {
		if err := caller.closeFile(ctx, fd); err != nil {
			return err
		}
	}
	return nil
}

// Kill sends the process SIGKILL. It does nothing once the process has died.
func (h *Held) Kill() {
	_ = h.process.kill()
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
