package leftovers

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/shim/config"
)

const (
	// killTimeout bounds a kill from when it has its turn.
	killTimeout = 30 * time.Second
	// leaveTimeout is how long a held main process may hold up a shutdown that has been aborted.
	leaveTimeout = 3 * time.Second

	fellBack = "the clean kill fell back to SIGKILL"
)

// OrphanCause is why a killed process was left for the container's PID 1 to reap.
type OrphanCause string

const (
	// OrphanAdopted means that its parent had exited before the kill.
	OrphanAdopted OrphanCause = "adopted"
	// OrphanFallback means that its parent could not be made to reap it.
	OrphanFallback OrphanCause = "fallback"
	// OrphanAtOnce means that the settings ask for SIGKILL only.
	OrphanAtOnce OrphanCause = "at_once"
)

// tracing reports whether the run is to be killed cleanly, and can be.
func (f *Follower) tracing() bool {
	return f.overdue.Settings.Kill == config.Clean && f.keeper.control.CanTrace()
}

// killAllInTurn kills what remains of the run once its turn has come. A kill of more than the main process must wait for that.
func (f *Follower) killAllInTurn(ctx context.Context) {
	hadTime := f.beginDying()
	endTurn := f.keeper.kills.Take(ctx, f.run.probe.Container.ID)
	defer endTurn()
	f.killAll(ctx, hadTime)
}

func (f *Follower) killAllNow(ctx context.Context) {
	f.killAll(ctx, f.beginDying())
}

// beginDying reports whether the run has had so long to finish that it gets SIGTERM first.
func (f *Follower) beginDying() (hadTime bool) {
	f.run.update(func(s *runState) { s.stage = dying })
	return time.Since(f.began) >= sigtermAfter
}

// killAll kills what remains of the run, as the settings say.
func (f *Follower) killAll(ctx context.Context, hadTime bool) {
	if ctx.Err() != nil {
		f.leave(ctx)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	f.search.beginKill()

	var result kill.Result
	var err error
	// An inherited run may have outlived its runner.
	runnerReaps := f.overdue.Exec.Resident && !f.overdue.Inherited
	switch {
	case f.tracing():
		result, err = kill.Cleanly(ctx, kill.Target{Find: f.search.remains, RuntimeKills: f.search.runtimeKills, Held: f.held, Terminate: hadTime})
		f.held = nil
	case f.overdue.Settings.Kill == config.AtOnce || runnerReaps:
		result, err = kill.AtOnce(ctx, f.search.remains)
	default:
		// Only what the runtime would kill is killed. PID 1 would hear of a SIGKILL to
		// any other process, and may take that for the crash of a child of its own.
		result, err = kill.Only(ctx, f.search.remains, f.search.runtimeKills)
	}
	f.warn("cannot kill all of the exec's processes", err)
	f.warn(fellBack, result.Fallback)
	f.account(result, err)
}

// account puts a kill on record, with what it has left behind.
func (f *Follower) account(result kill.Result, err error) {
	switch {
	case len(result.Survivors) > 0 || err != nil:
		f.setFate(criguardv1.Kill_KILL_PENDING)
	case len(result.Left) > 0:
		f.setFate(criguardv1.Kill_KILL_LEFT_TO_RUNTIME)
	default:
		f.setFate(criguardv1.Kill_KILL_COMPLETE)
	}
	complete := f.Fate().Kill == criguardv1.Kill_KILL_COMPLETE
	f.run.update(func(s *runState) {
		if complete {
			s.search = nil
		}
		for _, p := range result.Survivors {
			s.survivors = append(s.survivors, p.ID)
			s.cause = criguardv1.DelayCause_DELAY_CAUSE_UNKILLABLE
		}
	})
	f.keeper.addSurvivors(f.run.probe.Container, result.Survivors, f.overdue.Log)
	if !f.overdue.Exec.Resident {
		f.countOrphans(result)
	}

	programs := zap.Strings("programs", names(result.Ended))
	switch {
	case len(result.Ended) == 0:
	case f.overdue.Exited:
		f.overdue.Log.Info("killed processes that the probe keeps leaving, which held its output open", programs)
	case f.overdue.Inherited:
		f.overdue.Log.Warn("killed an overdue exec whose call broke", programs)
	case f.Fate().Grace > 0:
		f.overdue.Log.Info("killed the children of an overdue exec, which had not finished", programs, zap.Duration("after", time.Since(f.began).Round(time.Millisecond)))
	}
}

// countOrphans counts the killed processes that the container's PID 1 is left to reap.
func (f *Follower) countOrphans(result kill.Result) {
	first := f.search.firstSeen()
	var ended []proc.Process
	if f.leader.PID != 0 {
		// It may have had SIGKILL before the rest.
		ended = append(ended, f.leader)
	}
	for _, p := range result.Ended {
		if earlier, seen := first[p.ID]; seen {
			p = earlier
		}
		ended = append(ended, p)
	}
	result.Ended = ended
	adopted, reparented := result.Orphans(f.overdue.Exec.Monitor)
	cause := OrphanFallback
	if f.overdue.Settings.Kill == config.AtOnce {
		cause = OrphanAtOnce
	}
	f.keeper.mu.Lock()
	defer f.keeper.mu.Unlock()
	f.keeper.orphans[OrphanAdopted] += uint64(len(adopted))
	f.keeper.orphans[cause] += uint64(len(reparented))
}

// closeLeadersFiles closes the descriptors of a held main process. Its children then
// see the ends of pipes and the release of locks that its death would have caused.
func (f *Follower) closeLeadersFiles(ctx context.Context) {
	if f.held == nil {
		return
	}
	endTurn := f.keeper.kills.Take(ctx, f.run.probe.Container.ID)
	defer endTurn()
	if err := f.held.CloseFiles(ctx); err != nil {
		f.warn(fellBack, err)
		f.held = nil
	}
}

// endLeader has a held main process reap the children that have exited, and exit too. Any others run on.
func (f *Follower) endLeader(ctx context.Context) {
	if f.held == nil {
		return
	}
	killing, cancel := context.WithTimeout(context.WithoutCancel(ctx), killTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(leaveTimeout, cancel) })
	defer stop()
	result, err := kill.Cleanly(killing, kill.Target{
		Find:         func() ([]proc.Process, error) { return []proc.Process{f.leader}, nil },
		RuntimeKills: f.isLeader,
		Held:         f.held,
	})
	f.held = nil
	f.warn("cannot kill the exec's main process", err)
	f.warn(fellBack, result.Fallback)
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
