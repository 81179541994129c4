package execsync

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// Totals are the handler's counters at one moment.
type Totals struct {
	InFlight int
	// Workloads holds those that still have a container.
	Workloads map[CountsKey]Counts
	// Timeouts are all since the start.
	Timeouts map[Cause]uint64
	// Orphans are the ended processes that were left for a PID 1 to reap.
	Orphans map[OrphanCause]uint64
}

// Totals returns the counters.
func (h *Handler) Totals() Totals {
	t := h.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	return Totals{InFlight: len(t.inFlight), Workloads: maps.Clone(t.counts), Timeouts: maps.Clone(t.causes), Orphans: h.remains.counts()}
}

// Execs returns the execs in flight, oldest first.
func (h *Handler) Execs() []*criguardv1.Exec {
	h.tally.mu.Lock()
	requests := slices.Collect(maps.Keys(h.tally.inFlight))
	h.tally.mu.Unlock()
	slices.SortFunc(requests, func(a, b *request) int { return a.arrived.Compare(b.arrived) })

	execs := make([]*criguardv1.Exec, len(requests))
	for i, r := range requests {
		execs[i] = &criguardv1.Exec{
			Container: DescribeContainer(r.container),
			Pod:       DescribePod(r.container),
			Program:   program(r.message.GetCmd()),
			Command:   r.command(),
			Kind:      describeKind(r.kind),
			Mode:      DescribeMode(r.settings.Mode),
			Timeout:   unlessZero(r.limit),
			Elapsed:   durationpb.New(time.Since(r.arrived)),
		}
	}
	return execs
}

// Probes returns the record of each probe, by namespace, pod and container.
func (h *Handler) Probes() []*criguardv1.Probe {
	h.tally.mu.Lock()
	defer h.tally.mu.Unlock()
	var probes []*criguardv1.Probe
	for _, c := range slices.SortedFunc(maps.Values(h.tally.containers), func(a, b *probed) int {
		return cmp.Or(cmp.Compare(a.Pod.Namespace, b.Pod.Namespace), cmp.Compare(a.Pod.Name, b.Pod.Name),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	}) {
		for _, p := range c.probes {
			s := p.record.Summary()
			probes = append(probes, &criguardv1.Probe{
				Container:              DescribeContainer(c.Container),
				Pod:                    DescribePod(c.Container),
				Program:                p.program,
				Command:                p.command,
				Mode:                   DescribeMode(p.mode),
				Timeout:                durationpb.New(s.Timeout),
				Period:                 unlessZero(s.Period),
				Runs:                   s.Runs,
				Timeouts:               s.Timeouts,
				P50:                    describeSpan(s.P50),
				P99:                    describeSpan(s.P99),
				Longest:                describeSpan(s.Longest),
				SuggestedTimeout:       describeSpan(s.Suggested),
				FailuresInARow:         uint32(s.InARow),
				EnforcedFailuresInARow: uint32(s.EnforcedInARow),
			})
		}
	}
	return probes
}

// DescribeContainer names c as the API does.
func DescribeContainer(c *index.Container) *criguardv1.Container {
	return &criguardv1.Container{Id: c.ID, Name: c.Name}
}

// DescribePod names the pod of c as the API does.
func DescribePod(c *index.Container) *criguardv1.Pod {
	return &criguardv1.Pod{Namespace: c.Pod.Namespace, Name: c.Pod.Name, Uid: c.Pod.UID}
}

// DescribeMode names m as the API does.
func DescribeMode(m config.Mode) criguardv1.Mode {
	switch m {
	case config.Enforce:
		return criguardv1.Mode_MODE_ENFORCE
	case config.Audit:
		return criguardv1.Mode_MODE_AUDIT
	default:
		return criguardv1.Mode_MODE_OFF
	}
}

func describeKind(k config.Kind) criguardv1.ExecKind {
	switch k {
	case config.Hook:
		return criguardv1.ExecKind_EXEC_KIND_HOOK
	case config.PreStop:
		return criguardv1.ExecKind_EXEC_KIND_PRE_STOP
	default:
		return criguardv1.ExecKind_EXEC_KIND_PROBE
	}
}

func describeSpan(s *probestats.Span) *criguardv1.Span {
	if s == nil {
		return nil
	}
	return &criguardv1.Span{Length: durationpb.New(s.Length), AtLeast: s.AtLeast}
}

func unlessZero(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}
