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
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
)

const (
	// answerWithin is how long the answer waits for the kill.
	answerWithin = 120 * time.Millisecond
	// maxSurvey bounds the wait for the diagnosis before that. On a node so
	// slow, it is worth an eighth of the timeout.
	maxSurvey = time.Second
	// killPatience bounds the identifying of an exec, and then its kill.
	killPatience = 30 * time.Second
	// replyPatience is how long the runtime gets to close a killed exec in order.
	replyPatience = time.Second
)

// kill ends a command that is overdue and answers that it ran too long. The
// answer is on time even if reading /proc or dying blocks.
func (s *supervisor) kill(ctx context.Context, seen execwatch.Sighting) {
	f := finding{reason: criguardv1.Reason_REASON_RAN_TOO_LONG, started: seen.Started, kill: criguardv1.Kill_KILL_PENDING}
	var soFar atomic.Pointer[finding]
	soFar.Store(new(f))
	answerAnyway := time.AfterFunc(s.limits.Within(time.Now(), min(s.limit/8, maxSurvey)), rescue.Func(func() { s.timeOut(*soFar.Load()) }))
	defer answerAnyway.Stop()

	// Identifying the exec may kill its leader, and with it the parent chain.
	scene := s.survey()
	answerAnyway.Reset(s.limits.Within(time.Now(), answerWithin))
	if s.upstream.replied() {
		return
	}
	identifying, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	finished, orphaned := false, OrphanAdopted
	exec := s.call.Identify(identifying, func() bool {
		finished, orphaned = s.upstream.replied(), OrphanDoubt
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

	family := s.family(*exec, scene, &f)
	soFar.Store(new(f))

	ended, err := s.end(ctx, *exec, family.Members, orphaned)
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
// that the runtime replies. Whatever else the command left running lives. It
// does not block, as the reply must not wait for a process that is slow to die.
func (s *supervisor) release(ctx context.Context, seen execwatch.Sighting) {
	if seen.Exec == nil {
		return
	}
	if s.holders == nil {
		s.holders = proctree.NewFamily(*seen.Exec).Holders
	} else {
		select {
		case <-s.releasing:
		default:
			return
		}
	}
	done := make(chan struct{})
	s.releasing = done
	s.background.Go(ctx, func(ctx context.Context) {
		defer close(done)
		if result, _ := s.end(ctx, *seen.Exec, s.holders, OrphanAdopted); len(result.Ended) > 0 {
			s.logger().Info("ended processes that held an exited exec's output open", zap.Strings("programs", names(result.Ended)))
		}
	})
}

// endBroken ends an overdue exec whose call has broken: all of it, or only the
// holders of its output if the command has exited by itself.
func (r *request) endBroken(ctx context.Context, exec proctree.Exec, family *proctree.Family, exited bool) {
	find := family.Members
	if exited {
		find = family.Holders
	}
	if result, _ := r.end(ctx, exec, find, OrphanAdopted); len(result.Ended) > 0 {
		r.logger().Warn("ended an overdue exec whose call broke", zap.Strings("programs", names(result.Ended)))
	}
}

// end kills as the settings say, and logs and counts what that leaves behind.
// orphaned is why any of the processes have lost their parent already.
func (r *request) end(ctx context.Context, exec proctree.Exec, find kill.Find, orphaned OrphanCause) (kill.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	method, bereaved := kill.AtOnce, OrphanAtOnce
	if r.settings.Kill == config.Clean && r.opts.CanTrace() {
		method, bereaved = kill.Cleanly, OrphanFallback
	}
	result, err := method(ctx, func() ([]proc.Process, error) {
		found, err := find()
		return slices.DeleteFunc(found, r.remains.survives), err
	})
	r.warn("cannot end all of the exec's processes", err)
	r.warn("the kill was not wholly clean", result.Fallback)
	adopted, reparented := result.Orphans(exec.Monitor)
	r.remains.count(orphaned, adopted)
	r.remains.count(bereaved, reparented)
	r.remains.add(r, result.Survivors)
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
