package probes

import (
	"cmp"
	"maps"
	"slices"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// container needs the lock.
func (r *Recorder) container(c *index.Container) *container {
	if r.containers[c.ID] == nil {
		r.containers[c.ID] = &container{Container: c}
	}
	return r.containers[c.ID]
}

// find returns nil if the container has no such probe on record.
func (c *container) find(key probestats.Key) *probe {
	if i := slices.IndexFunc(c.probes, func(p *probe) bool { return p.key == key }); i >= 0 {
		return c.probes[i]
	}
	return nil
}

func (c *container) probe(call Call) *probe {
	if p := c.find(call.Key); p != nil {
		return p
	}
	if len(c.probes) == maxProbes {
		// What was run only once gives way first.
		oldest := slices.MinFunc(c.probes, func(a, b *probe) int {
			return cmp.Or(cmp.Compare(min(a.record.Runs(), 2), min(b.record.Runs(), 2)), a.arrived.Compare(b.arrived))
		})
		c.probes = slices.DeleteFunc(c.probes, func(p *probe) bool { return p == oldest })
	}
	p := &probe{key: call.Key, record: probestats.New(call.Asked)}
	c.probes = append(c.probes, p)
	return p
}

// Prune forgets the containers that the index has forgotten, and the counts of
// workloads that have none left.
func (r *Recorder) Prune() {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.containers, func(id string, _ *container) bool { return !r.opts.Containers.Has(id) })
	type workload struct {
		ContainerName
		name string
	}
	live := map[workload]bool{}
	for _, c := range r.containers {
		name := ContainerName{c.Pod.Namespace, c.Name}
		live[workload{name, ""}] = true
		for _, p := range c.probes {
			live[workload{name, p.command.Workload}] = true
		}
	}
	maps.DeleteFunc(r.counts, func(key CountsKey, _ Counts) bool { return !live[workload{key.ContainerName, ""}] })
	maps.DeleteFunc(r.results, func(key ResultsKey, _ Results) bool { return !live[workload{key.ContainerName, key.Workload}] })
}
