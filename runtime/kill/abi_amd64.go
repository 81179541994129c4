package kill

import (
	"math"

	"golang.org/x/sys/unix"
)

const (
	syscallInstruction   = "\x0f\x05"
	instructionAlignment = 1

	// longMode is the code segment of 64-bit user code.
	longMode = 0x33
)

type registers struct {
	unix.PtraceRegs
}

func (r *registers) read(tid int) error {
	// A 32-bit thread fills only the first half.
	r.Cs = 0
	if err := unix.PtraceGetRegs(tid, &r.PtraceRegs); err != nil {
		return err
	}
	if r.Cs != longMode {
		return errUnknownABI
	}
	return nil
}

func (r *registers) prepare(tid int, site, number uint64, args syscallArgs) error {
	// With no call on record, the kernel does not restart the one that was interrupted.
	r.Orig_rax = math.MaxUint64
	r.Rip, r.Rax = site, number
	r.Rdi, r.Rsi, r.Rdx, r.R10 = uint64(args[0]), uint64(args[1]), uint64(args[2]), uint64(args[3])
	return unix.PtraceSetRegs(tid, &r.PtraceRegs)
}

func (r *registers) entering(site, number uint64) bool {
	return r.Orig_rax == number && r.Rip == site+uint64(len(syscallInstruction))
}

func (r *registers) result() int64 {
	return int64(r.Rax)
}

// call returns the number and the first argument of the system call that the thread is entering.
func (r *registers) call() (number uint64, first *uint64) {
	return r.Orig_rax, &r.Rdi
}

func (r *registers) write(tid int) error {
	return unix.PtraceSetRegs(tid, &r.PtraceRegs)
}
