package kill

import "golang.org/x/sys/unix"

const (
	// svc #0
	syscallInstruction   = "\x01\x00\x00\xd4"
	instructionAlignment = 4

	numberRegister = 8
	branchType     = 3 << 10
)

type registers struct {
	unix.PtraceRegs
}

func (r *registers) read(tid int) error {
	// A 32-bit thread fills only the beginning.
	r.Pc = 0
	if err := unix.PtraceGetRegs(tid, &r.PtraceRegs); err != nil {
		return err
	}
	if r.Pc == 0 {
		return errUnknownABI
	}
	return nil
}

// The kernel restarts an interrupted call only if the program counter is unchanged.
func (r *registers) prepare(tid int, site, number uint64, args syscallArgs) error {
	r.Pc, r.Regs[numberRegister] = site, number
	// An indirect branch that was under way would fault at the instruction.
	r.Pstate &^= branchType
	for i, arg := range args {
		r.Regs[i] = uint64(arg)
	}
	return unix.PtraceSetRegs(tid, &r.PtraceRegs)
}

func (r *registers) entering(site, number uint64) bool {
	return r.Regs[numberRegister] == number && r.Pc == site+uint64(len(syscallInstruction))
}

func (r *registers) result() int64 {
	return int64(r.Regs[0])
}

// call returns the number and the first argument of the system call that the thread is entering.
func (r *registers) call() (number uint64, first *uint64) {
	return r.Regs[numberRegister], &r.Regs[0]
}

func (r *registers) write(tid int) error {
	return unix.PtraceSetRegs(tid, &r.PtraceRegs)
}
