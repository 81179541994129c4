// Package verdict decides what to do about an exec that has not been answered.
// It does no I/O.
package verdict

import "time"

const (
	// Grace is added to every timeout, as a start may be seen a moment before
	// the command runs.
	Grace = 50 * time.Millisecond

	// lead is how far ahead of the earliest possible deadline an exec is first
	// looked at, so that doubts have time to clear.
	lead = 300 * time.Millisecond

	// An answer is sent this far ahead of the caller's deadline, or a
	// callerShare-th of the caller's time if that is less.
	callerMargin = 250 * time.Millisecond
	callerShare  = 20

	// A situation that may change at any moment is looked at again after a
	// fortieth of its age, within these bounds.
	minPoll = 25 * time.Millisecond
	maxPoll = time.Second
)

// Phase is how far the command has come.
type Phase int

const (
	// NotStarted means that the command, or an exec that may be it, has yet to start.
	NotStarted Phase = iota
	// Running means that the command's first process runs.
	Running
	// Exited means that the command's first process has exited, or may have.
	Exited
)

// Action is what to do next.
type Action int

const (
	// Wait does nothing.
	Wait Action = iota
	// Kill ends the command and answers that it ran too long.
	Kill
	// Release ends the processes that hold an exited command's output open.
	Release
	// NeverStarted answers that the command did not start.
	NeverStarted
	// NoReply answers that the runtime withholds an exited command's result.
	NoReply
)

// Step is an action, and when to look again if the exec is still there.
type Step struct {
	Action Action
	Again  time.Time
}

// Limits are the times that bound one request.
type Limits struct {
	Arrived time.Time
	Timeout time.Duration
	// Allowance is how long past Timeout the runtime may take to start the
	// command or to deliver its result. Nil leaves that to CallerDeadline.
	Allowance *time.Duration
	// CallerDeadline is zero if the caller has none.
	CallerDeadline time.Time
}

// FirstLook is when to look at an exec for the first time.
func (l Limits) FirstLook() time.Time {
	return earlier(l.deadline(l.Arrived).Add(-lead), l.patience(l.Arrived))
}

// Next decides about an unanswered request. started is ignored in NotStarted.
func (l Limits) Next(now time.Time, phase Phase, started time.Time) Step {
	if phase == NotStarted {
		limit := l.patience(l.Arrived)
		if reached(now, limit) {
			return Step{NeverStarted, Poll(now, now)}
		}
		return Step{Wait, earlier(Poll(now, l.FirstLook()), limit)}
	}

	deadline := l.deadline(started)
	if now.Before(deadline) {
		return Step{Wait, deadline}
	}
	if phase == Running {
		return Step{Kill, now}
	}
	// The reply that a release frees needs a moment to arrive, however small
	// the allowance.
	limit := l.patience(started.Add(maxPoll))
	if reached(now, limit) {
		return Step{NoReply, now}
	}
	return Step{Release, earlier(Poll(now, deadline), limit)}
}

// Within cuts a wait before the answer short, if the caller would miss the answer.
func (l Limits) Within(now time.Time, wait time.Duration) time.Duration {
	if limit := l.lastAnswer(); now.Before(limit) {
		return min(wait, limit.Sub(now))
	}
	return wait
}

// Poll returns when to look again at something that has been so since since.
func Poll(now, since time.Time) time.Time {
	return now.Add(min(max(now.Sub(since)/40, minPoll), maxPoll))
}

func (l Limits) deadline(started time.Time) time.Time {
	return started.Add(l.Timeout + Grace)
}

// patience is when to stop waiting for the runtime, or zero for never.
func (l Limits) patience(from time.Time) time.Time {
	limit := l.lastAnswer()
	if l.Allowance != nil {
		limit = earlier(from.Add(l.Timeout).Add(*l.Allowance), limit)
	}
	return limit
}

// lastAnswer is just before the caller's deadline, or zero if it has none.
func (l Limits) lastAnswer() time.Time {
	if l.CallerDeadline.IsZero() {
		return time.Time{}
	}
	return l.CallerDeadline.Add(-min(callerMargin, l.CallerDeadline.Sub(l.Arrived)/callerShare))
}

func reached(now, limit time.Time) bool {
	return !limit.IsZero() && !now.Before(limit)
}

// earlier returns t, or limit if that is set and comes first.
func earlier(t, limit time.Time) time.Time {
	if reached(t, limit) {
		return limit
	}
	return t
}
