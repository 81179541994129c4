package probes

import (
	"strings"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts"
)

// Cause is a kind of timeout.
type Cause struct {
	Mode   config.Mode
	Reason timeouts.Reason
}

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

func (e *Exec) countsKey() CountsKey {
	return CountsKey{ContainerName{e.Container.Pod.Namespace, e.Container.Name}, e.Mode}
}

// count needs the lock.
func (r *Recorder) count(e *Exec, more Counts) {
	counts := r.counts[e.countsKey()]
	r.counts[e.countsKey()] = Counts{counts.Execs + more.Execs, counts.Timeouts + more.Timeouts}
}

// countResult needs the lock. It counts only the probes of a pod's spec.
func (r *Recorder) countResult(e *Exec, result probestats.Result) {
	if len(e.Kinds) == 0 {
		return
	}
	kinds := make([]string, len(e.Kinds))
	for i, kind := range e.Kinds {
		kinds[i] = string(kind)
	}
	key := ResultsKey{e.countsKey(), e.Command.Workload, strings.Join(kinds, "+")}
	results := r.results[key]
	results[result]++
	r.results[key] = results
}
