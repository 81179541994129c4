package probes

import (
	"cmp"
	"maps"
	"slices"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// Totals are the counters at one moment.
type Totals struct {
	InFlight int
	// Counts and Results hold those that have a container, or for Results had one lately.
	Counts  map[CountsKey]Counts
	Results map[ResultsKey]Results
	// These are all since the start.
	Timeouts  map[Cause]uint64
	Delays    map[criguardv1.DelayCause]uint64
	Unguarded map[process.Reason]uint64
}

// Totals returns the counters.
func (r *Recorder) Totals() Totals {
	r.mu.Lock()
	defer r.mu.Unlock()
	return Totals{
		InFlight: len(r.inFlight), Counts: maps.Clone(r.counts), Results: maps.Clone(r.results),
		Timeouts: maps.Clone(r.causes), Delays: maps.Clone(r.delays), Unguarded: maps.Clone(r.unguarded),
	}
}

// Command is what a call runs, and where.
type Command struct {
	Container *index.Container
	// Workload is empty unless the pod watch has its pod, or had it for an earlier criguard.
	Workload string
	// Name is that of the script or program, where Program may be a shell.
	Program, Name string
	// Args is nil unless arguments may be shown.
	Args []string
	Mode config.Mode
}

// Command returns that of a probe's latest call. It has only the container if there is no such probe on record.
func (r *Recorder) Command(c *index.Container, key probestats.Key) (command Command) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.container(c).find(key); p != nil {
		command = p.command
	}
	command.Container = c
	return command
}

// InFlight is a call that has yet to be answered.
type InFlight struct {
	*Exec
	// DelayedBy is unspecified unless it is under back-pressure now.
	DelayedBy criguardv1.DelayCause
}

// Execs returns the calls in flight, oldest first.
func (r *Recorder) Execs() (execs []InFlight) {
	r.mu.Lock()
	for e, cause := range r.inFlight {
		execs = append(execs, InFlight{e, cause})
	}
	r.mu.Unlock()
	slices.SortFunc(execs, func(a, b InFlight) int { return a.Arrived.Compare(b.Arrived) })
	return execs
}

// Probe sums up the runs of one command.
type Probe struct {
	Command
	probestats.Summary
	// HungIn is the program in which its latest timeout hung, if that was seen.
	HungIn string
	// Missing is true while the runtime cannot find its program.
	Missing  bool
	Erroring Erroring
	// Quickest is the quickest start by what has started it last, or zero.
	Quickest Start
}

// Probes returns the record of each probe, by namespace, pod and container.
func (r *Recorder) Probes() (probes []Probe) {
	r.eachProbe(func(p *probe) {
		probes = append(probes, p.summary(time.Now()))
	})
	return probes
}

func (p *probe) summary(now time.Time) Probe {
	return Probe{p.command, p.record.Summary(now), p.hungIn, p.missing, p.erroring, p.quickest}
}

// eachProbe takes the lock for one container at a time, so that a reader holds up no call.
func (r *Recorder) eachProbe(visit func(*probe)) {
	r.mu.Lock()
	containers := slices.Collect(maps.Values(r.containers))
	r.mu.Unlock()
	slices.SortFunc(containers, func(a, b *container) int {
		return cmp.Or(cmp.Compare(a.Pod.Namespace, b.Pod.Namespace), cmp.Compare(a.Pod.Name, b.Pod.Name),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	})
	visitAll := func(c *container) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, p := range c.probes {
			visit(p)
		}
	}
	for _, c := range containers {
		visitAll(c)
	}
}
