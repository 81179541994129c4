package kill

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Supported returns nil if the kernel has pidfds, without which nothing is
// ever signalled.
func Supported() error {
	fd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return fmt.Errorf("pidfd_open (Linux 5.3): %w", err)
	}
	return unix.Close(fd)
}

// CanTrace returns nil if the node lets this process use [Cleanly].
func CanTrace() (err error) {
	if syscallInstruction == "" {
		return errors.New("criguard cannot trace on this architecture")
	}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("capget: %w", err)
	}
	if sets[0].Effective&(1<<unix.CAP_SYS_PTRACE) == 0 {
		return errors.New("criguard lacks CAP_SYS_PTRACE")
	}
	<-onOwnThread(func() { err = traceChild() })
	return err
}

// traceChild leaves the first ptrace to a child, as a seccomp filter may answer
// it with death. The child stops before its first instruction.
func traceChild() error {
	pid, err := syscall.ForkExec("/proc/self/exe", []string{"criguard", "--version"},
		&syscall.ProcAttr{Sys: &syscall.SysProcAttr{Ptrace: true, Pdeathsig: unix.SIGKILL}})
	if err != nil {
		return fmt.Errorf("ptrace: %w", err)
	}
	var status unix.WaitStatus
	wait := func() (err error) {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Wait4(pid, &status, 0, nil)
		}
		return err
	}
	if err := wait(); err != nil {
		return fmt.Errorf("wait for a traced child: %w", err)
	}
	if !status.Stopped() {
		return fmt.Errorf("ptrace ends a process with %q", status.Signal())
	}
	// It is our child and has not been reaped, so the pid is its own.
	return errors.Join(unix.Kill(pid, unix.SIGKILL), wait())
}
