package execsync

import (
	"context"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/timeouts/verdict"
)

// What follows ends an exec whose caller has had an answer that ended nothing.

const (
	// lateStartPatience is how long a command that was answered as never
	// started is watched for, to end it.
	lateStartPatience = 10 * time.Minute
	// doubtPatience is how long, besides its timeout, an exec gets to be told from others.
	doubtPatience = time.Minute
)

// endLateStart keeps the call open: cancelled in mid-start, containerd lets
// the command start and forgets it.
func (s *supervisor) endLateStart(ctx context.Context) {
	since := time.Now()
	for time.Since(since) < lateStartPatience && s.sleep(verdict.Poll(time.Now(), since)) {
		switch seen := s.look(ctx, s.call); {
		case s.mayBeSuccessors(seen):
			return
		case seen.Phase == execwatch.Running:
			s.kill(ctx, seen)
			return
		case seen.Phase == execwatch.Exited:
			s.release(ctx, seen)
		}
	}
}

// mayBeSuccessors reports whether the exec may be one that the next criguard has sent.
// One with a monitor of its own is told by its timeout, which is unique only within a process.
func (s *supervisor) mayBeSuccessors(seen execwatch.Sighting) bool {
	return s.handedOver.Load() && seen.Exec != nil && seen.Exec.Shared == nil
}

// endWithheld keeps the call open until the exec is known: once that is
// cancelled, nothing ties the holders of its output to it.
func (s *supervisor) endWithheld(ctx context.Context, seen execwatch.Sighting) {
	since := time.Now()
	for seen.Exec == nil && seen.Phase != execwatch.Running {
		if time.Since(since) > s.limit+doubtPatience || !s.sleep(verdict.Poll(time.Now(), since)) {
			return
		}
		// This is no news of whether the container's execs start.
		seen = s.call.Look(ctx)
	}
	switch {
	case seen.Started.After(since) || s.mayBeSuccessors(seen):
		// It is not the exec that the answer was for.
	case seen.Phase == execwatch.Running:
		s.kill(ctx, seen)
	default:
		s.release(ctx, seen)
		<-s.releasing
	}
}

// endStranded does at its deadline what kill or release would, to an exec whose
// runtime went away. After a restart the runtime no longer knows of it.
func (s *supervisor) endStranded(ctx context.Context, seen execwatch.Sighting) {
	deadline := s.limits.Next(time.Now(), verdict.Running, seen.Started).Again
	if !pause(ctx, time.Until(deadline)) || s.opts.Bypassed() {
		return
	}
	// A monitor of the exec's own exits with the command, and its pid may be another's by now.
	if runs := leaderRuns(seen); runs || seen.Exec.Shared != nil {
		s.endBroken(ctx, *seen.Exec, s.family(*seen.Exec, nil, nil), !runs)
	}
}
