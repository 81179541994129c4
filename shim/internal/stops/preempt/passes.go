package preempt

import "time"

const (
	// nearby is how close to its CRI calls a pass reads the cgroups.
	nearby = 500 * time.Millisecond
	// period is the time from one pass to the next, within lag.
	period, lag = 10 * time.Second, 3 * time.Second
)

// Passes tells kubelet's eviction passes from scrapes of /stats/summary. Both
// make the same CRI calls, but a scrape takes cAdvisor's figures as they are. A
// pass has it read the top cgroup just before the calls, and the cgroup of all
// pods just after them. Its zero value is ready to use.
type Passes struct {
	top, called time.Time
	// open counts the calls in flight, and fresh is set if they followed a read of the top.
	open  int
	fresh bool
	// collecting counts the removals in flight, and reclaiming is set if a pass led to them.
	collecting int
	reclaiming bool

	last time.Time
	// sign is the latest of all that may have been part of a pass.
	sign time.Time
	// waiting is set if a stop began with the last pass, and none has ended since.
	waiting bool
	// halfway is set while a pass that was due lacks its second half.
	halfway bool
}

// TopRead notes that someone has read the top cgroup.
func (p *Passes) TopRead(at time.Time) {
	p.top = at
	// The news of a read can be overtaken by the call.
	if p.open > 0 || at.Sub(p.called) < nearby/10 {
		p.begin(at)
	}
}

// CallBegins notes an ImageFsInfo call, a list of stats, or a list of images that stands for those.
func (p *Passes) CallBegins(at time.Time) {
	if p.open == 0 && at.Sub(p.called) > nearby {
		p.fresh, p.halfway = false, false
	}
	p.open++
	if at.Sub(p.top) < nearby {
		p.begin(at)
	}
}

// begin notes the first half of a pass.
func (p *Passes) begin(at time.Time) {
	gap := at.Sub(p.sign)
	p.fresh, p.halfway = true, p.halfway || gap >= period && gap < period+lag/2
}

// CallEnds follows CallBegins.
func (p *Passes) CallEnds(at time.Time) {
	p.open--
	p.called = at
}

// PodsRead notes that someone has read the cgroup of all pods.
func (p *Passes) PodsRead(at time.Time) {
	if late := p.open == 0 && at.Sub(p.called) > nearby; late || !p.fresh {
		// On a slow node that is still a sign of life, where a pass was due.
		if p.halfway && at.Sub(p.called) < lag {
			p.sign, p.halfway = at, false
		}
		return
	}
	// Now and then a scrape falls between two of cAdvisor's own reads. A loop
	// that was blocked does not make one pass out of the blue, and then none.
	if !p.waiting || at.Sub(p.sign) < period+lag {
		p.last, p.waiting = at, false
	}
	p.fresh, p.halfway, p.sign = false, false, at
}

// StopBegins notes the beginning of a pod's stop.
func (p *Passes) StopBegins(at time.Time) {
	p.waiting = p.waiting || at.Sub(p.last).Abs() < onset
}

// StopEnds notes the end of a call that kubelet may have been waiting for.
func (p *Passes) StopEnds(time.Time) {
	p.waiting = false
}

// RemovalBegins notes a call with which kubelet may be freeing disk space, in
// the middle of a pass.
func (p *Passes) RemovalBegins(at time.Time) {
	// Its routine collection runs beside a loop that is blocked, too.
	if p.collecting++; at.Sub(p.sign) < lag {
		p.sign, p.reclaiming = at, true
	}
}

// RemovalEnds follows RemovalBegins.
func (p *Passes) RemovalEnds(at time.Time) {
	if p.collecting--; p.reclaiming {
		p.sign, p.reclaiming = at, p.collecting > 0
	}
}

// Last returns when the latest pass was, or zero, and when there was last a
// sign of one. While its calls are in flight, that is now.
func (p *Passes) Last(now time.Time) (pass, sign time.Time) {
	if p.reclaiming || p.fresh && p.open > 0 && now.Sub(p.top) > 4*nearby {
		return p.last, now
	}
	return p.last, p.sign
}

// Forget drops the last pass.
func (p *Passes) Forget(time.Time) {
	p.last = time.Time{}
}
