package eviction

import "time"

// nearby is how close to its CRI calls a pass reads the cgroups.
const nearby = 500 * time.Millisecond

// Passes tells kubelet's eviction passes from scrapes of /stats/summary. Both
// make the same CRI calls, but a scrape takes cAdvisor's figures as they are. A
// pass has it read the top cgroup just before the calls, and the cgroup of all
// pods just after them. Its zero value is ready to use.
type Passes struct {
	top, called time.Time
	// open counts the calls in flight, and fresh is set if they followed a read of the top.
	open  int
	fresh bool
	last  time.Time
}

// TopRead notes that someone has read the top cgroup.
func (p *Passes) TopRead(at time.Time) {
	p.top = at
	// The news of a read can be overtaken by the call.
	p.fresh = p.fresh || p.open > 0 || at.Sub(p.called) < nearby/10
}

// CallBegins notes an ImageFsInfo call, or a list of stats.
func (p *Passes) CallBegins(at time.Time) {
	if p.open == 0 && at.Sub(p.called) > nearby {
		p.fresh = false
	}
	p.open++
	p.fresh = p.fresh || at.Sub(p.top) < nearby
}

// CallEnds follows CallBegins.
func (p *Passes) CallEnds(at time.Time) {
	p.open--
	p.called = at
}

// PodsRead notes that someone has read the cgroup of all pods.
func (p *Passes) PodsRead(at time.Time) {
	if p.fresh && (p.open > 0 || at.Sub(p.called) < nearby) {
		p.last, p.fresh = at, false
	}
}

// Last returns when the latest pass was, or zero. One whose calls are still in
// flight is now.
func (p *Passes) Last(now time.Time) time.Time {
	if p.fresh && p.open > 0 && !p.last.IsZero() && now.Sub(p.called) > nearby && now.Sub(p.top) > 4*nearby {
		return now
	}
	return p.last
}

// Forget drops the last pass.
func (p *Passes) Forget(time.Time) {
	p.last = time.Time{}
}
