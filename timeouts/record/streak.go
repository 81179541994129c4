package record

import (
	"cmp"
	"time"
)

// streak counts failures in a row as kubelet does. Two probes with one command
// fail side by side, so it counts no more than one in each cycle.
type streak struct {
	length, longest int
	// next is when the failure after those counted can be sent.
	next time.Time
}

// add counts run, and the probes that would have been sent every cycle and
// failed in the time by which it overran. cycle is zero if unknown.
func (s *streak) add(run Run, result Result, cycle, overrun time.Duration) {
	switch result {
	case Errored, Abandoned:
		return
	case Passed:
		s.length, s.next = 0, time.Time{}
		return
	case Failed, TimedOut:
	}
	step := cmp.Or(cycle, defaultPeriod)
	failures := 1 + int(overrun/step)
	next := run.Arrived.Add(time.Duration(failures)*step - step/4)
	if cycle == 0 {
		next = run.Answered
	}
	if counted := s.next.Sub(run.Arrived); counted > 0 {
		failures -= int((counted + step - 1) / step)
	}
	if failures > 0 {
		s.length += failures
		s.longest = max(s.longest, s.length)
		s.next = next
	}
}
