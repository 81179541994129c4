package execsync

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

// containerd does not answer a probe that leaves its output open, so kubelet sends
// only one in two minutes. A prompt answer lets one through in every period. While
// a probe's runs leave what criguard cannot remove, its calls are therefore delayed
// to that same pace, and then run.

const (
	// streakLength is how many runs in a row must have left something.
	streakLength = 3
	// A container may have a zombieShare-th of its pid limit in zombies of ours, and at most maxZombies.
	zombieShare = 10
	maxZombies  = 100
	// startReserve is kept of the caller's time for a slow start, or half of that time if it is less.
	startReserve = 15 * time.Second
	// recheckInterval is how soon a delayed call notices that the cause has gone.
	recheckInterval = 250 * time.Millisecond
	// maxResidue is how many processes of each kind are on one run's record.
	maxResidue = 16
)

// DelayCause is why a probe is under back-pressure.
type DelayCause string

const (
	notDelayed DelayCause = ""
	// Unkillable means processes in an uninterruptible wait.
	Unkillable DelayCause = "unkillable"
	// StuckRuntime means execs that the runtime has yet to start, or to finish with.
	StuckRuntime DelayCause = "stuck_runtime"
	// LeakedProcesses means processes that could not be proved a leak, or could not be killed cleanly.
	LeakedProcesses DelayCause = "leaked_processes"
	// Zombies means killed processes that the container's PID 1 has not reaped.
	Zombies DelayCause = "zombies"
)

// delay is the back-pressure on one call.
type delay struct {
	cause  DelayCause
	length time.Duration
}

// awaitBackPressure returns when the command may run, or with ctx's error.
func (c *call) awaitBackPressure(ctx context.Context) error {
	cause := c.backPressure()
	if cause == notDelayed {
		return nil
	}
	longest := cri.RequestTimeout
	if !c.callerDeadline.IsZero() {
		slack := time.Until(c.callerDeadline) - c.timeout
		longest = min(longest, slack-min(startReserve, slack/2))
	}
	if longest <= 0 {
		return nil
	}
	c.logger().Warn("delaying a probe whose runs leave what cannot be removed", zap.String("cause", string(cause)), zap.Duration("atMost", longest))
	c.delayEvent(cause)
	c.registry.setDelayed(c, cause)
	defer c.registry.setDelayed(c, notDelayed)
	began := time.Now()
	defer func() { c.delay = delay{cause, time.Since(began)} }()
	for left := longest; left > 0; left = longest - time.Since(began) {
		if !pause(ctx, min(left, recheckInterval)) {
			return ctx.Err()
		}
		// A successor has no record, and an upgrade must not wait for this.
		if c.opts.Control.Bypassed() || c.handedOver.Load() || c.backPressure() == notDelayed {
			break
		}
	}
	return nil
}

// backPressure returns why the call is to be delayed now.
func (c *call) backPressure() DelayCause {
	recent := c.probe.recentResidue()
	if len(recent) == 0 {
		return notDelayed
	}
	last := recent[len(recent)-1]
	cause := last.present()
	if cause != notDelayed && len(recent) == streakLength && !slices.ContainsFunc(recent, func(r *residue) bool { return r.present() == notDelayed }) {
		return cause
	}
	if (cause != notDelayed || last.hasZombies()) && c.registry.zombiesOf(c.container).count() >= zombieBudget(c.container.Host) {
		return Zombies
	}
	return notDelayed
}

func zombieBudget(host *index.Host) int {
	budget := uint64(maxZombies)
	if host != nil {
		// kubelet's podPidsLimit is on the pod's cgroup.
		for _, limit := range []*uint64{host.Meter.TaskLimit(), host.PodMeter.TaskLimit()} {
			if limit != nil {
				budget = min(budget, max(*limit/zombieShare, 1))
			}
		}
	}
	return int(budget)
}

// residue is what one run has left behind. It may grow after the run's answer.
type residue struct {
	mu sync.Mutex
	// pending is set while the runtime still has the exec.
	pending   DelayCause
	processes map[DelayCause][]proc.ID
}

func (r *residue) setPending(cause DelayCause) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending = cause
}

func (r *residue) add(cause DelayCause, ids []proc.ID) {
	if len(ids) == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.processes == nil {
		r.processes = map[DelayCause][]proc.ID{}
	}
	r.processes[cause] = append(r.processes[cause], ids[:min(len(ids), maxResidue)]...)
}

// present returns what of it is still there, apart from zombies.
func (r *residue) present() DelayCause {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, cause := range []DelayCause{Unkillable, LeakedProcesses} {
		if slices.ContainsFunc(r.processes[cause], proc.ID.Runs) {
			return cause
		}
	}
	return r.pending
}

func (r *residue) hasZombies() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.processes[Zombies], proc.ID.Exists)
}

// addResidue does nothing on a nil probe.
func (p *probe) addResidue(r *residue) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recent = append(slices.Clone(p.recent[max(0, len(p.recent)-streakLength+1):]), r)
}

func (p *probe) recentResidue() []*residue {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.recent
}

// zombies are the processes that kills have left for one container's PID 1 to reap.
type zombies struct {
	mu  sync.Mutex
	ids []proc.ID
}

func (z *zombies) add(ids []proc.ID) {
	if len(ids) == 0 || z.count() >= maxZombies {
		return
	}
	z.mu.Lock()
	defer z.mu.Unlock()
	z.ids = append(z.ids, ids[:min(len(ids), maxZombies)]...)
}

// count forgets those that have been reaped.
func (z *zombies) count() int {
	z.mu.Lock()
	defer z.mu.Unlock()
	z.ids = slices.DeleteFunc(z.ids, func(id proc.ID) bool { return !id.Exists() })
	return len(z.ids)
}
