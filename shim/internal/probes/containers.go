package probes

import (
	"cmp"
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
