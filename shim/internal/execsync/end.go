package execsync

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/lineage"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/timeouts/verdict"
)

const (
	// answerWithin is how long the answer waits for the kill.
	answerWithin = 120 * time.Millisecond
	// maxSurvey bounds the wait for the diagnosis before that. On a node so
	// slow, it is worth an eighth of the timeout.
	maxSurvey = time.Second
	// killPatience is how long a kill goes on, and waits for its processes to exit.
	killPatience = 10 * time.Second
	// replyPatience is how long the runtime gets to close a killed exec in order.
	replyPatience = time.Second
)

// kill ends a command that is overdue and answers that it ran too long. The
// answer is on time even if reading /proc or dying blocks.
func (s *supervisor) kill(ctx context.Context, seen execwatch.Sighting) {
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	f := finding{reason: criguardv1.Reason_REASON_RAN_TOO_LONG, started: seen.Started, kill: criguardv1.Kill_KILL_PENDING}
	var soFar atomic.Pointer[finding]
	soFar.Store(new(f))
	answerAnyway := time.AfterFunc(s.limits.Within(time.Now(), min(s.limit/8, maxSurvey)), func() { s.timeOut(*soFar.Load()) })
	defer answerAnyway.Stop()

	// Identifying the exec may kill its leader, and with it the parent chain.
	scene, err := s.survey()
	s.warn("cannot read the container's processes", err)
	answerAnyway.Reset(s.limits.Within(time.Now(), answerWithin))
	if s.upstream.replied() {
		return
	}
	finished := false
	exec := s.call.Identify(ctx, func() bool {
		finished = s.upstream.replied()
		s.upstream.stop()
		return !finished
	})
	if finished {
		return
	}
	if exec == nil {
		// The answer may have gone already, with the kill still pending.
		s.logger().Warn("no process could be proved to be the exec's: the kill is left to the runtime")
		f.kill = criguardv1.Kill_KILL_LEFT_TO_RUNTIME
		s.timeOut(f)
		s.history.amend(s.request, f)
		return
	}

	family := lineage.NewFamily(*exec)
	if scene != nil {
		members, err := family.MembersIn(scene.table)
		s.warn("cannot read the pipes of the container's processes", err)
		f.processes, f.count = scene.describe(members), len(members)
		soFar.Store(new(f))
	}

	ended, err := s.end(ctx, family.Members)
	runs, _ := exec.LeaderRuns()
	switch {
	case runs && len(ended.Survivors) == 0:
		// It has left the cgroup, or the kernel has no pidfds.
		f.kill = criguardv1.Kill_KILL_LEFT_TO_RUNTIME
	case len(ended.Survivors) > 0 || err != nil:
		f.kill = criguardv1.Kill_KILL_PENDING
	default:
		f.kill = criguardv1.Kill_KILL_COMPLETE
	}
	s.timeOut(f)
	s.history.amend(s.request, f)
	if !runs {
		s.upstream.await(replyPatience)
	}
}

// release ends the processes that keep an exited command's output open, so
// that the runtime replies. Whatever else the command left running lives.
func (s *supervisor) release(ctx context.Context, seen execwatch.Sighting) {
	if seen.Exec == nil {
		return
	}
	if s.family == nil {
		s.family = lineage.NewFamily(*seen.Exec)
	}
	// The reply must not wait for a process that is slow to die.
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	result, err := kill.All(ctx, s.family.Holders)
	s.warn("cannot end the processes that hold the exec's output", err)
	if len(result.Signalled) > 0 {
		s.logger().Info("ended processes that held an exited exec's output open", zap.Strings("programs", names(result.Signalled)))
	}
}

// endStranded ends, at its deadline, a command whose runtime went away. After
// a restart the runtime no longer knows of it.
func (s *supervisor) endStranded(ctx context.Context, seen execwatch.Sighting) {
	select {
	case <-time.After(time.Until(s.limits.Next(time.Now(), verdict.Running, seen.Started).Again)):
	case <-ctx.Done():
		return
	}
	if runs, _ := seen.Exec.LeaderRuns(); !runs || s.opts.Bypassed() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	result, _ := s.end(ctx, lineage.NewFamily(*seen.Exec).Members)
	s.logger().Warn("ended an overdue exec that outlived its call to the runtime", zap.Strings("programs", names(result.Signalled)))
}

// end logs what goes wrong.
func (s *supervisor) end(ctx context.Context, find kill.Find) (kill.Result, error) {
	result, err := kill.All(ctx, find)
	s.warn("cannot end all of the exec's processes", err)
	if len(result.Survivors) > 0 {
		s.logger().Error("processes of the exec have not exited after SIGKILL", zap.Strings("programs", names(result.Survivors)))
	}
	return result, err
}

// names returns the distinct names of processes.
func names(processes []proc.Process) []string {
	all := make([]string, len(processes))
	for i, p := range processes {
		all[i] = p.Name
	}
	slices.Sort(all)
	return slices.Compact(all)
}
