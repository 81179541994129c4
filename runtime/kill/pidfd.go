package kill

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

// handle is a pidfd. A signal sent through it cannot reach a later process
// with the same pid.
type handle struct {
	proc.Process
	file *os.File
}

// Supported returns nil if the kernel has pidfds, without which nothing is
// ever signalled.
func Supported() error {
	fd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return fmt.Errorf("pidfd_open (Linux 5.3): %w", err)
	}
	return unix.Close(fd)
}

// open returns proc.ErrGone if p's pid no longer means p.
func open(p proc.Process) (*handle, error) {
	fd, err := unix.PidfdOpen(p.PID, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil, proc.ErrGone
	} else if err != nil {
		return nil, fmt.Errorf("open process %d: %w", p.PID, err)
	}
	// Non-blocking puts the file under Go's poller, so that waiting takes no thread.
	err = unix.SetNonblock(fd, true)
	h := &handle{Process: p, file: os.NewFile(uintptr(fd), "pidfd")}
	if err == nil {
		// The descriptor is of whichever process had the pid when it was
		// opened. If p has it still, that was p.
		var now proc.Process
		if now, err = proc.Read(p.PID); err == nil && now.ID != p.ID {
			err = proc.ErrGone
		}
	}
	if err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

func (h *handle) close() {
	_ = h.file.Close()
}

func (h *handle) kill() error {
	conn, err := h.file.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	err = conn.Control(func(fd uintptr) { sendErr = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	if err := errors.Join(err, sendErr); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("kill process %d: %w", h.PID, err)
	}
	return nil
}

// wait blocks until the process has exited or ctx ends, and reports whether
// it has exited.
func (h *handle) wait(ctx context.Context) bool {
	conn, err := h.file.SyscallConn()
	if err != nil {
		return false
	}
	var exited bool
	poll := func(fd uintptr) bool {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				exited = n > 0
				return exited
			}
		}
	}
	if conn.Control(func(fd uintptr) { poll(fd) }) != nil || exited || ctx.Err() != nil {
		return exited
	}

	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = h.file.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	_ = conn.Read(poll)
	if !stop() {
		<-interrupted
		_ = h.file.SetReadDeadline(time.Time{})
	}
	return exited
}
