package kill

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

// cleanUpTimeout is how long a process that catches SIGTERM gets to run after it.
const cleanUpTimeout = time.Second

// terminateLeaves sends SIGTERM to the leaves that are due one and catch it, and
// reports whether there were any. They run while all others stay stopped, and
// their children have exited by then, without which a shell would not run its trap.
func (t *tracer) terminateLeaves(ctx context.Context) bool {
	catchers := slices.DeleteFunc(t.leaves(), func(v *victim) bool {
		if !v.graceful || v.stoppedThread() == 0 {
			return true
		}
		v.graceful = false
		return !proc.Catches(v.PID, unix.SIGTERM)
	})
	if len(catchers) == 0 {
		return false
	}
	t.signalled = true
	t.stalled.Reset(stallTimeout)
	for _, v := range catchers {
		// These calls fail only for a process that has gone.
		_ = v.signal(unix.SIGTERM)
		for tid, stopped := range v.stopped {
			if stopped {
				v.proceed(tid, 0)
			}
		}
	}
	follow(ctx, catchers, cleanUpTimeout, (*victim).cleanUp)
	for _, v := range catchers {
		v.interrupt()
	}
	follow(ctx, catchers, stopping, (*victim).halt)
	for _, v := range catchers {
		t.noteReaped(v)
		// It may have made threads.
		if err := v.seize(); err != nil {
			t.kill(v, err)
		}
	}
	return true
}

// follow passes each stop of the victims' threads to handle, until none runs or the time is up.
func follow(ctx context.Context, victims []*victim, timeout time.Duration, handle func(v *victim, tid int, status unix.WaitStatus)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for pause := (backoff{}); ctx.Err() == nil && slices.ContainsFunc(victims, (*victim).running); pause.sleep() {
		for _, v := range victims {
			for tid := range v.stopped {
				if status, ok := v.check(tid); ok && status.Stopped() {
					handle(v, tid, status)
					pause = backoff{}
				}
			}
		}
	}
}

// proceed lets a thread run its own code, with sig delivered unless that is 0.
// It stops at each system call, for maskExit.
func (v *victim) proceed(tid int, sig unix.Signal) {
	v.stopped[tid] = false
	_ = unix.PtraceSyscall(tid, int(sig))
}

// cleanUp lets a thread go on, unless it is about to die of a signal. bash and Go
// raise SIGTERM again when they are done, and are then made to exit like the rest.
func (v *victim) cleanUp(tid int, status unix.WaitStatus) {
	switch sig := status.StopSignal(); {
	case sig == syscallStop:
		v.maskExit(tid)
		v.proceed(tid, 0)
	case status>>16 != 0: // a stop of ptrace's own
		v.proceed(tid, 0)
	case proc.Catches(v.PID, sig):
		v.proceed(tid, sig)
	case proc.Ignores(v.PID, sig) || sig == unix.SIGCHLD || sig == unix.SIGURG || sig == unix.SIGWINCH || sig == unix.SIGCONT:
		v.proceed(tid, 0)
	default:
	}
}

// halt leaves a thread stopped, unless it is inside a system call, where no other can be made.
func (v *victim) halt(tid int, status unix.WaitStatus) {
	if status.StopSignal() == syscallStop {
		v.maskExit(tid)
		v.stopped[tid] = false
		_, _ = unix.PtraceInterrupt(tid), unix.PtraceCont(tid, 0)
	}
}

func (v *victim) interrupt() {
	v.seized = time.Now()
	for tid, stopped := range v.stopped {
		if !stopped {
			_ = unix.PtraceInterrupt(tid)
		}
	}
}

// maskExit changes the status with which a process exits, so that PID 1 does not hear of a trap's "exit 143".
func (v *victim) maskExit(tid int) {
	var regs registers
	if !enteringCall(tid) || regs.read(tid) != nil {
		return
	}
	if number, status := regs.call(); number == unix.SYS_EXIT_GROUP {
		*status = exitStatus
		_ = regs.write(tid) // it fails only for a process that has gone
	}
}

// enteringCall tells the stop at a system call's entry from the one at its exit.
func enteringCall(tid int) bool {
	message, err := unix.PtraceGetEventMsg(tid)
	return err == nil && message == unix.PTRACE_EVENTMSG_SYSCALL_ENTRY
}
