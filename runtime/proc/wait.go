package proc

import (
	"strings"

	"github.com/prometheus/procfs"
)

// Wait is what keeps a process from finishing.
type Wait struct {
	// On is a phrase for people, such as "a pipe".
	On string
	// Channel is the kernel function that the process sleeps in, or empty.
	Channel string
}

// channels maps parts of kernel function names, which vary a little between
// kernels, to their meaning. The first match counts.
var channels = []struct {
	on    string
	parts []string
}{
	{"a timer", []string{"nanosleep"}},
	{"a child process", []string{"do_wait", "kernel_wait", "kernel_clone", "vfork"}},
	{"a pipe", []string{"pipe", "fifo", "wait_for_partner"}},
	{"a lock or another thread", []string{"futex"}},
	{"a file lock", []string{"flock", "locks_", "setlk"}},
	{"a signal", []string{"sigsuspend", "sigtimedwait", "pause"}},
	{"the container to be thawed", []string{"refrigerator", "freezer"}},
	{"a network or FUSE file system", []string{"nfs", "rpc_", "fuse", "request_wait_answer", "ceph", "cifs"}},
	{"a socket", []string{"sk_", "sock", "tcp_", "inet_", "unix_", "skb", "wait_woken"}},
	{"a socket, pipe or timer (poll)", []string{"poll", "select"}},
	{"a disk", []string{"io_schedule", "folio", "wait_on_page", "jbd2", "blk_", "balance_dirty"}},
}

// Waiting says what p is waiting on now.
func Waiting(p Process) Wait {
	// Without a channel the state still tells something.
	channel, _ := read(p.PID, procfs.Proc.Wchan)
	return Wait{On: waitingOn(p.State, channel), Channel: channel}
}

func waitingOn(state, channel string) string {
	switch state {
	case "R":
		return "the CPU"
	case "T":
		return "SIGCONT"
	case "t":
		return "a debugger"
	case "Z":
		return "its other threads"
	}
	for _, c := range channels {
		for _, part := range c.parts {
			if strings.Contains(channel, part) {
				return c.on
			}
		}
	}
	if state == "D" {
		return "the kernel (uninterruptible)"
	}
	return "an event"
}
