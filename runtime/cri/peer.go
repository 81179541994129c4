package cri

import (
	"context"
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// PeerPID returns the process at the other end of a unix socket, or zero if that is in another PID namespace.
func PeerPID(conn syscall.Conn) (pid int) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0
	}
	_ = raw.Control(func(fd uintptr) {
		if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(credentials.Pid)
		}
	})
	return pid
}

// PID returns the runtime's process id.
func (l *Locator) PID(ctx context.Context) (int, error) {
	path, err := l.Locate(ctx)
	if err != nil {
		return 0, err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if pid := PeerPID(conn); pid != 0 {
		return pid, nil
	}
	return 0, errors.New("the runtime is in another PID namespace")
}
