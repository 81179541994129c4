package execsync

import (
	"strings"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// ContainerName is the containers of one name in one namespace.
type ContainerName struct {
	Namespace, Container string
}

// Counts are of the execs of one ContainerName in one mode.
type Counts struct {
	Execs, Timeouts uint64
}

// CountsKey says what Counts are of.
type CountsKey struct {
	ContainerName
	Mode config.Mode
}

// ResultsKey is one probe of a workload's pods, in one mode.
type ResultsKey struct {
	CountsKey
	Workload string
	// Kind joins two with a "+", for runs of a shared command that could be either.
	Kind string
}

// Results counts runs by what came of them, or in audit would have.
type Results [probestats.Abandoned + 1]uint64

func (c *call) countsKey() CountsKey {
	return CountsKey{ContainerName{c.container.Pod.Namespace, c.container.Name}, c.settings.Mode}
}

// count needs the lock.
func (r *registry) count(c *call, more Counts) {
	counts := r.counts[c.countsKey()]
	r.counts[c.countsKey()] = Counts{counts.Execs + more.Execs, counts.Timeouts + more.Timeouts}
}

// countResult needs the lock. It counts only the probes of a pod's spec.
func (r *registry) countResult(c *call, result probestats.Result) {
	if len(c.kinds) == 0 {
		return
	}
	kinds := make([]string, len(c.kinds))
	for i, kind := range c.kinds {
		kinds[i] = string(kind)
	}
	key := ResultsKey{c.countsKey(), c.workload, strings.Join(kinds, "+")}
	results := r.results[key]
	results[result]++
	r.results[key] = results
}
