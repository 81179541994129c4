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

// terminateLeaves sends SIGTERM to each leaf that may have it and catches it, lets those
// run their handlers, and stops them again. It reports whether there were any. All other
// victims stay stopped. Only leaves get it, as a shell runs no trap while its child lives.
func (t *tracer) terminateLeaves(ctx context.Context) bool {
	var catchers []*victim
	for _, v := range t.leaves() {
		if !v.mayTerminate || v.tracee.stoppedThread() == 0 {
			continue
		}
		v.mayTerminate = false
		if proc.Catches(v.process.PID, unix.SIGTERM) {
			catchers = append(catchers, v)
		}
	}
	if len(catchers) == 0 {
		return false
	}
	t.signalled = true
	t.watchdog.progress()
	for _, v := range catchers {
		// These calls fail only for a process that has gone.
		_ = v.tracee.handle.signal(unix.SIGTERM)
		for tid, stopped := range v.tracee.stopped {
			if stopped {
				v.proceed(tid, 0)
			}
		}
	}
	follow(ctx, catchers, cleanUpTimeout, (*victim).cleanUp)
	for _, v := range catchers {
		v.interrupt()
	}
	follow(ctx, catchers, stopTimeout, (*victim).stayStopped)
	for _, v := range catchers {
		t.noteReaped(v)
		// The handler may have created threads.
		if err := v.tracee.seize(); err != nil {
			t.kill(v, err)
		}
	}
	return true
}

// follow passes each stop of the victims' threads to handle, until none runs or the time is up.
func follow(ctx context.Context, victims []*victim, timeout time.Duration, handle func(v *victim, tid int, status unix.WaitStatus)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	running := func(v *victim) bool { return v.tracee.running() }
	for pause := (backoff{}); ctx.Err() == nil && slices.ContainsFunc(victims, running); pause.sleep() {
		for _, v := range victims {
			for tid := range v.tracee.stopped {
				status, changed := v.tracee.check(tid)
				if changed && status.Stopped() {
					handle(v, tid, status)
					pause = backoff{}
				}
			}
		}
	}
}

// proceed lets a thread run its own code, with sig delivered unless that is 0.
// The thread stops at each system call, so that maskExit can see it.
func (v *victim) proceed(tid int, sig unix.Signal) {
	v.tracee.stopped[tid] = false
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
	case proc.Catches(v.process.PID, sig):
		v.proceed(tid, sig)
	case proc.Ignores(v.process.PID, sig) || sig == unix.SIGCHLD || sig == unix.SIGURG || sig == unix.SIGWINCH || sig == unix.SIGCONT:
		v.proceed(tid, 0)
	default: // the signal would kill or stop the process, so the thread stays stopped
	}
}

// stayStopped leaves a thread stopped. One that is inside a system call is made to stop
// again after that call, since no call can be injected before then.
func (v *victim) stayStopped(tid int, status unix.WaitStatus) {
	if status.StopSignal() == syscallStop {
		v.maskExit(tid)
		v.tracee.stopped[tid] = false
		// These calls fail only for a thread that has gone.
		_ = unix.PtraceInterrupt(tid)
		_ = unix.PtraceCont(tid, 0)
	}
}

// interrupt asks the running threads to stop.
func (v *victim) interrupt() {
	v.seized = time.Now()
	for tid, stopped := range v.tracee.stopped {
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
