package kill

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

const (
	// exitStatus is the one besides 0 that PostgreSQL, as PID 1, does not take
	// for a crash of one of its own.
	exitStatus = 1
	// syscallStop is how TRACESYSGOOD marks a stop at a system call.
	syscallStop = unix.SIGTRAP | 0x80
)

var errUnknownABI = errors.New("it has an ABI that criguard does not know")

// syscallArgs are the first arguments of a system call.
type syscallArgs [4]int

// caller makes system calls in a stopped thread. It points the thread at a
// system call instruction in the vDSO, so it writes no memory and runs none of
// the process's code. The thread can never go back to what it was doing.
type caller struct {
	*tracee
	tid  int
	regs registers
	// site is the address of the instruction.
	site uint64
	// lost is set once the thread is not known to be stopped outside a call.
	lost bool
}

func (t *tracee) caller(tid int) (*caller, error) {
	c := &caller{tracee: t, tid: tid}
	if err := c.regs.read(tid); err != nil {
		return nil, err
	}
	code, address, err := proc.VDSO(tid)
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(code); i += instructionAlignment {
		if bytes.HasPrefix(code[i:], []byte(syscallInstruction)) {
			c.site = uint64(address) + uint64(i)
			return c, nil
		}
	}
	return nil, errors.New("its vDSO makes no system call")
}

// reap has the process reap all of its children that have exited.
func (c *caller) reap(ctx context.Context) error {
	for {
		switch result, err := c.call(ctx, unix.SYS_WAIT4, syscallArgs{-1, 0, unix.WNOHANG | unix.WALL, 0}); {
		case err != nil:
			return err
		case result == 0 || result == -int64(unix.ECHILD):
			return nil
		case result < 0:
			return fmt.Errorf("its wait4 failed: %w", unix.Errno(-result))
		}
	}
}

// closeFile has the process close a descriptor.
func (c *caller) closeFile(ctx context.Context, fd int) error {
	result, err := c.call(ctx, unix.SYS_CLOSE, syscallArgs{fd})
	if err == nil && result < 0 {
		return fmt.Errorf("its close failed: %w", unix.Errno(-result))
	}
	return err
}

// call returns the call's result, which is a negative errno if it has failed.
func (c *caller) call(ctx context.Context, number uint64, args syscallArgs) (int64, error) {
	if err := c.enter(ctx, number, args); err != nil {
		return 0, err
	}
	if err := c.step(ctx); err != nil {
		return 0, err
	}
	c.lost = false
	return c.regs.result(), nil
}

// exit returns once the process is on its way. If the thread stops again, the
// call was refused.
func (c *caller) exit(ctx context.Context) error {
	if err := c.enter(ctx, unix.SYS_EXIT_GROUP, syscallArgs{exitStatus}); err != nil {
		return err
	}
	return c.resume(c.tid)
}

// enter returns with the thread stopped at the entry of the call.
func (c *caller) enter(ctx context.Context, number uint64, args syscallArgs) error {
	if c.lost {
		return errors.New("it is out of control")
	}
	c.lost = true
	if err := c.regs.prepare(c.tid, c.site, number, args); err != nil {
		return err
	}
	if err := c.step(ctx); err != nil {
		return err
	}
	// SIGKILL at this stop keeps a call that is not ours from being made.
	if !c.regs.entering(c.site, number) {
		return errors.New("it began another system call")
	}
	return nil
}

// step runs the thread to the next entry or exit of a system call.
func (c *caller) step(ctx context.Context) error {
	for {
		if err := c.resume(c.tid); err != nil {
			return err
		}
		signal, err := c.await(ctx, c.tid)
		if err != nil {
			return err
		}
		switch signal {
		case syscallStop:
			return c.regs.read(c.tid)
		case unix.SIGSEGV, unix.SIGBUS, unix.SIGILL, unix.SIGSYS:
			return fmt.Errorf("it faulted: %s", signal)
		default:
		}
	}
}
