package socket

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/rescue"
)

// Callers is a unix listener that notes who connects.
type Callers struct {
	net.Listener

	mu   sync.Mutex
	seen map[proc.ID]proc.Process
}

// Accept implements [net.Listener].
func (c *Callers) Accept() (net.Conn, error) {
	conn, err := c.Listener.Accept()
	if unix, ok := conn.(syscall.Conn); ok {
		// One that has gone, or is in another PID namespace, stays unknown.
		_ = rescue.Run(func() {
			if p, err := proc.Read(peer(unix)); err == nil {
				c.note(p)
			}
		})
	}
	return conn, err
}

func peer(conn syscall.Conn) (pid int) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(credentials.Pid)
			}
		})
	}
	return pid
}

func (c *Callers) note(p proc.Process) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.seen == nil {
		c.seen = map[proc.ID]proc.Process{}
	}
	if _, known := c.seen[p.ID]; !known {
		c.prune()
	}
	c.seen[p.ID] = p
}

func (c *Callers) prune() {
	maps.DeleteFunc(c.seen, func(id proc.ID, _ proc.Process) bool { return !id.Runs() })
}

// List returns the processes that have connected and still run, by pid.
func (c *Callers) List() []proc.Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.prune()
	return slices.SortedFunc(maps.Values(c.seen), func(a, b proc.Process) int { return cmp.Compare(a.PID, b.PID) })
}
