package probes

import (
	"maps"
	"slices"
	"time"

	"github.com/criguard/criguard/shim/internal/probestats"
)

const (
	// afterlife is how long a workload's series outlast its containers. It spans several of the slowest scrapes.
	afterlife = 15 * time.Minute
	// maxDeparted is nine probes for each of 110 pods.
	maxDeparted = 1000
)

// departure is a probe of a pod's spec whose container has gone.
type departure struct {
	Probe
	at time.Time
}

// Prune forgets the containers that the index has forgotten, and the counts of
// workloads that have none left.
func (r *Recorder) Prune() {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for id, c := range r.containers {
		if !r.opts.Containers.Has(id) {
			r.depart(c, now)
			delete(r.containers, id)
		}
	}
	r.departed = slices.DeleteFunc(r.departed, func(d departure) bool { return now.Sub(d.at) >= afterlife })
	r.departed = slices.Delete(r.departed, 0, max(len(r.departed)-maxDeparted, 0))
	r.pruneCounts()
}

// depart needs the lock.
func (r *Recorder) depart(c *container, now time.Time) {
	for _, p := range c.probes {
		if summary := p.summary(now); len(summary.Forecasts) > 0 {
			r.departed = append(r.departed, departure{summary, now})
		}
	}
}

// pruneCounts needs the lock.
func (r *Recorder) pruneCounts() {
	type workload struct {
		ContainerName
		name string
	}
	names := map[ContainerName]bool{}
	workloads := map[workload]bool{}
	for _, c := range r.containers {
		name := ContainerName{c.Pod.Namespace, c.Name}
		names[name] = true
		for _, p := range c.probes {
			workloads[workload{name, p.command.Workload}] = true
		}
	}
	for _, d := range r.departed {
		name := ContainerName{d.Container.Pod.Namespace, d.Container.Name}
		workloads[workload{name, d.Workload}] = true
	}
	maps.DeleteFunc(r.counts, func(key CountsKey, _ Counts) bool { return !names[key.ContainerName] })
	maps.DeleteFunc(r.results, func(key ResultsKey, _ Results) bool { return !workloads[workload{key.ContainerName, key.Workload}] })
}

// Departed returns the probes of containers that have lately gone, each with only the
// forecasts of a change. Without them a scrape could miss a pod's verdict altogether.
func (r *Recorder) Departed() (probes []Probe) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.departed {
		p := d.Probe
		p.Forecasts = slices.DeleteFunc(slices.Clone(p.Forecasts), func(f probestats.Forecast) bool { return f.Verdict == probestats.NoChange })
		if len(p.Forecasts) > 0 {
			probes = append(probes, p)
		}
	}
	return probes
}
