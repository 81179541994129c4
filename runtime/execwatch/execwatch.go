// Package execwatch is what criguard needs to know from a runtime about the
// exec behind an ExecSync call. No CRI field names it, so each runtime has its
// own way to find out.
package execwatch

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
)

const (
	// backstop is how many seconds the runtime's own timer is set after ours.
	backstop = 5
	// MaxTimeout is the longest timeout, in seconds, that can be guarded:
	// with its backstop it must fit conmon's int.
	MaxTimeout = math.MaxInt32 / 2
)

// ErrUnwatchable means that the container's execs cannot be followed now.
var ErrUnwatchable = errors.New("execs cannot be watched")

// Watcher follows the execs of one runtime.
type Watcher interface {
	// Admit registers a call that is about to be forwarded, and may hold it
	// back for about a second. The call must then be forwarded at once.
	Admit(ctx context.Context, r Request) (Call, error)
	// Recover takes up a call that has broken, in a
	// container whose processes can be seen. It returns nil if it cannot.
	Recover(ctx context.Context, c *index.Container, t Trail) Leftover
}

// Trail is what a later criguard needs to find a call's exec. But for NotBefore,
// it means something only to the watcher that made it.
type Trail struct {
	// NotBefore is when the call was admitted.
	NotBefore proc.Ticks
	// Key has at most 64 letters and digits.
	Key    string
	Leader int
	BornBy proc.Ticks
	Exited bool
}

// Leftover is the exec of a call that has broken.
type Leftover interface {
	// Look is that of a [Call]. A command that the break cut off counts as Running.
	Look(ctx context.Context) Sighting
	// Attended reports whether the exec that Look has found turns out to be
	// another caller's. It may block for seconds.
	Attended(ctx context.Context) bool
}

// Request describes an ExecSync call.
type Request struct {
	Container *index.Container
	// Timeout is in seconds.
	Timeout int64
	// Guarded is true if criguard will hold the call to Timeout, and false if
	// it is forwarded as it came.
	Guarded bool
	// Note, unless nil, is given each new trail until the call is done. It must not block.
	Note func(Trail)
}

// Forwarded returns the timeout to give the runtime. For a guarded call that
// is a backstop, made unique among the values that taken reports.
func (r Request) Forwarded(taken func(timeout int64) bool) int64 {
	if !r.Guarded {
		return r.Timeout
	}
	timeout := r.Timeout + backstop
	for taken(timeout) {
		timeout++
	}
	return timeout
}

// Call is one ExecSync in flight. One goroutine at a time may use it.
type Call interface {
	// Timeout is the number of seconds to put in the forwarded request.
	Timeout() int64
	// Look tells how far the command has come. It blocks only briefly.
	Look(ctx context.Context) Sighting
	// Identify returns the exec of a call that was seen running and is to be
	// ended, or nil if it cannot be proved. To find out it may call cancel,
	// which cancels the forwarded call and reports whether that was still open.
	Identify(ctx context.Context, cancel func() bool) *proctree.Exec
	// Times tells when the command ran, once the runtime has replied. It does
	// not block, and in doubt it guesses, so it is for statistics only.
	Times() Times
	// Trail is for a call that the runtime has dropped while the command was starting.
	Trail() Trail
	// Done ends the watch. failed is true unless the runtime replied with the
	// command's result.
	Done(failed bool)
}

// Times is when a call's command ran.
type Times struct {
	// Started is the start if Seen, and else the earliest that it can have been.
	Started time.Time
	Seen    bool
	// Exited is zero unless the first process was seen to exit.
	Exited time.Time
	// Failed is true if that was with a status other than 0.
	Failed bool
}

// Phase is how far a command has come.
type Phase int

const (
	// Unseen means that the runtime has not taken the call up, and would
	// drop it if it were cancelled.
	Unseen Phase = iota
	// Starting means that the command may yet start, even if the call is cancelled.
	Starting
	// Running means that the command's first process has not exited.
	Running
	// Exited means that it has, or may have.
	Exited
)

// Sighting is the state of a call's command. When several execs could be the
// call's, it is the state that is kindest to the command.
type Sighting struct {
	Phase Phase
	// Started is no earlier than the command's start. Zero before Running.
	Started time.Time
	// Exec is nil if there is doubt, or if its processes cannot be seen.
	Exec *proctree.Exec
}
