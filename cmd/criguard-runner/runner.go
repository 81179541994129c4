package main

import (
	"errors"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/criguard/criguard/runtime/resident/wire"
)

const (
	// idleTimeout is longer than criguard's, so it counts only if that has gone unnoticed.
	idleTimeout = 10 * time.Minute
	// tick is how soon an orphan is reaped at the latest.
	tick = time.Second
	// Output that nobody waits for is read a pipeful at a time, with a rest between: about 4 MiB a second.
	pipeSize = 64 << 10
	rest     = 16 * time.Millisecond
	// chunk is the most output in one frame.
	chunk = 8 << 10

	closed                      = -1
	pollIn, pollOut, pollHangUp = 1, 4, 16
)

// probe is a command between its start and its end.
type probe struct {
	id  uint32
	pid int
	// pidfd is closed once the command has been reaped, and each of outputs once it has ended.
	pidfd    int
	outputs  [2]int
	deadline time.Time
	// discards is set once nobody waits for its output, which is then not read before rested.
	discards bool
	rested   time.Time
}

type pollFD struct {
	fd              int32
	events, revents int16
}

type runner struct {
	*starter
	// input is closed once criguard has gone, or has let the runner go.
	input int
	// heard is when criguard last sent something, or a command ended.
	heard       time.Time
	probes      []probe
	hasChildren bool
	// in has the beginning of a frame, and out the frames that are due.
	in, out []byte
	polled  []pollFD
	garbage int
}

// Pages of these count only once they have been used.
var (
	inBuffer  [wire.HeaderSize + wire.MaxPayload]byte
	outBuffer [2 * chunk]byte
	discarded [pipeSize]byte
)

func newRunner(s *starter, probes []probe) *runner {
	return &runner{starter: s, input: syscall.Stdin, heard: time.Now(), probes: probes, hasChildren: true, in: inBuffer[:0], out: outBuffer[:0]}
}

func (r *runner) serve() {
	for len(r.probes) > 0 || r.input != closed && time.Since(r.heard) < idleTimeout {
		r.polled = append(r.polled[:0], pollFD{fd: int32(r.input), events: pollIn})
		timeout := idleTimeout
		if r.hasChildren || len(r.probes) > 0 {
			timeout = tick
		}
		for _, p := range r.probes {
			outputs := p.outputs
			if time.Now().Before(p.rested) {
				outputs = [2]int{closed, closed}
				timeout = min(timeout, rest)
			}
			if left := time.Until(p.deadline); r.input == closed && left > 0 {
				timeout = min(timeout, left)
			}
			r.polled = append(r.polled, pollFD{fd: int32(outputs[0]), events: pollIn}, pollFD{fd: int32(outputs[1]), events: pollIn}, pollFD{fd: int32(p.pidfd), events: pollIn})
		}
		poll(r.polled, timeout)

		for i := range r.probes {
			for stream := range r.probes[i].outputs {
				if r.polled[1+3*i+stream].revents != 0 {
					r.read(&r.probes[i], stream)
				}
			}
		}
		r.reap()
		r.probes = slices.DeleteFunc(r.probes, r.settle)
		if r.polled[0].revents&pollHangUp != 0 {
			// Nobody waits for a command that is still in the pipe.
			r.input = closed
		} else if r.polled[0].revents != 0 {
			r.receive()
		}
		r.flush()
		// The new runner would take a changed file of users for the one that the runtime read.
		if r.garbage > maxGarbage && r.polled[0].revents == 0 && len(r.in) == 0 && r.input != closed && statUsers() == r.users {
			_, r.garbage = renew(r.environment, r.probes), 0
		}
	}
}

// poll passes over negative descriptors. An interruption counts as a timeout.
func poll(fds []pollFD, timeout time.Duration) {
	limit := syscall.NsecToTimespec(timeout.Nanoseconds())
	_, _, errno := syscall.Syscall6(syscall.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)), uintptr(unsafe.Pointer(&limit)), 0, 0, 0)
	if errno != 0 && errno != syscall.EINTR {
		must(errno)
	}
}

// read takes output from a pipe that has some, or has ended.
func (r *runner) read(p *probe, stream int) {
	fd := &p.outputs[stream]
	// Without criguard, a command that is in time must still not be slowed.
	if !p.discards && (r.input != closed || time.Now().Before(p.deadline)) {
		r.relay(p.id, wire.Stdout+wire.Kind(stream), fd)
		return
	}
	p.rested = time.Now().Add(rest)
	if n, err := syscall.Read(*fd, discarded[:]); n <= 0 && !errors.Is(err, syscall.EINTR) {
		release(fd)
	}
}

func (r *runner) relay(id uint32, kind wire.Kind, fd *int) {
	if len(r.out)+wire.HeaderSize+chunk > cap(r.out) {
		r.flush()
	}
	payload := r.out[len(r.out):cap(r.out)][wire.HeaderSize:][:chunk]
	if n, err := syscall.Read(*fd, payload); n > 0 {
		r.out = wire.Header{Kind: kind, ID: id, Size: n}.Append(r.out)[:len(r.out)+wire.HeaderSize+n]
	} else if !errors.Is(err, syscall.EINTR) {
		release(fd)
	}
}

func release(fd *int) {
	_, *fd = syscall.Close(*fd), closed
}

// reap takes the commands' exits, and those of the orphans that they have left.
func (r *runner) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WALL, nil)
		if r.hasChildren = !errors.Is(err, syscall.ECHILD); pid <= 0 {
			return
		}
		for i, p := range r.probes {
			if p.pid != pid || p.pidfd == closed {
				continue
			}
			code := status.ExitStatus()
			if status.Signaled() {
				code = 128 + int(status.Signal())
			}
			r.out = wire.AppendNumber(r.out, wire.Exited, p.id, uint32(code))
			release(&r.probes[i].pidfd)
		}
	}
}

// settle reports whether a command has ended. It keeps the deadline that criguard no longer can.
func (r *runner) settle(p probe) bool {
	if r.input == closed && time.Now().After(p.deadline) {
		p.kill()
	}
	if p.pidfd != closed || p.outputs != [2]int{closed, closed} {
		return false
	}
	r.tell(wire.End, p.id)
	r.heard = time.Now()
	return true
}

// kill ends the main process only, as the runtime would. Until that is reaped, its pid cannot be reused.
func (p probe) kill() {
	if p.pidfd != closed {
		_ = syscall.Kill(p.pid, syscall.SIGKILL)
	}
}

func (r *runner) receive() {
	n, err := syscall.Read(r.input, r.in[len(r.in):cap(r.in)])
	if n <= 0 {
		if !errors.Is(err, syscall.EINTR) {
			r.input = closed
		}
		return
	}
	unread := r.in[:len(r.in)+n]
	for r.heard = time.Now(); len(unread) >= wire.HeaderSize; {
		h, ok := wire.ParseHeader(unread)
		if !ok {
			r.input = closed
			return
		} else if len(unread) < wire.HeaderSize+h.Size {
			break
		}
		r.obey(h, unread[wire.HeaderSize:][:h.Size])
		unread = unread[wire.HeaderSize+h.Size:]
	}
	r.in = append(r.in[:0], unread...)
}

func (r *runner) obey(h wire.Header, payload []byte) {
	i := slices.IndexFunc(r.probes, func(p probe) bool { return p.id == h.ID })
	switch {
	case h.Kind == wire.Ping:
		r.tell(wire.Pong, h.ID)
	case h.Kind == wire.Run:
		r.run(h.ID, payload)
	case h.Kind == wire.Kill && i >= 0:
		r.probes[i].kill()
	case h.Kind == wire.Discard && i >= 0:
		r.probes[i].discards = true
	}
}

func (r *runner) run(id uint32, payload []byte) {
	r.garbage += garbageOf(r.environment, payload)
	c, ok := wire.ParseCommand(payload)
	if !ok {
		r.tell(wire.Declined, id)
		return
	}
	switch p, err := r.start(c); {
	case err == nil:
		p.id, p.deadline = id, time.Now().Add(c.Timeout+wire.Backstop)
		r.probes, r.out = append(r.probes, p), wire.AppendNumber(r.out, wire.Started, id, uint32(p.pid))
	case errors.Is(err, errUnfit):
		r.tell(wire.Unfit, id)
	default:
		r.tell(wire.Declined, id)
	}
}

func (r *runner) tell(kind wire.Kind, id uint32) {
	r.out = wire.Header{Kind: kind, ID: id}.Append(r.out)
}

// flush waits for room only while criguard is there. The shim keeps the output open without it.
func (r *runner) flush() {
	for unsent := r.out; len(unsent) > 0 && r.input != closed; {
		n, err := syscall.Write(syscall.Stdout, unsent)
		if err == nil {
			unsent = unsent[n:]
			continue
		}
		fds := [...]pollFD{{fd: int32(r.input)}, {fd: int32(syscall.Stdout), events: pollOut}}
		if poll(fds[:], idleTimeout); fds[0].revents != 0 || !errors.Is(err, syscall.EAGAIN) && !errors.Is(err, syscall.EINTR) {
			r.input = closed
		}
	}
	r.out = outBuffer[:0]
}
