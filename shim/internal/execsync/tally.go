package execsync

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts"
)

// maxProbes is how many commands are recorded for one container. A pod's spec
// has three at most, but people run others with crictl.
const maxProbes = 16

// Workload is the containers of one name in one namespace.
type Workload struct {
	Namespace, Container string
}

// Counts are of the execs of one workload in one mode.
type Counts struct {
	Execs, Timeouts uint64
}

// CountsKey says what Counts are of.
type CountsKey struct {
	Workload
	Mode config.Mode
}

// Cause is a kind of timeout.
type Cause struct {
	Mode   config.Mode
	Reason timeouts.Reason
}

// tally holds the execs in flight, and sums up those that have ended. Its size
// follows the number of containers.
type tally struct {
	// seed keeps a command's hash from telling anything about its arguments.
	seed maphash.Seed

	mu         sync.Mutex
	inFlight   map[*request]struct{}
	containers map[string]*probed
	counts     map[CountsKey]Counts
	causes     map[Cause]uint64
	// lastRan is when the latest exec arrived that the runtime is known to have run.
	lastRan time.Time
}

type probed struct {
	*index.Container
	probes []*probe
	stall  stall
}

// probe is the execs of one container that have one command and timeout.
type probe struct {
	hash    uint64
	program string
	command []string
	mode    config.Mode
	arrived time.Time
	record  *probestats.Record
}

func newTally() *tally {
	return &tally{
		seed:       maphash.MakeSeed(),
		inFlight:   map[*request]struct{}{},
		containers: map[string]*probed{},
		counts:     map[CountsKey]Counts{},
		causes:     map[Cause]uint64{},
	}
}

func workloadOf(c *index.Container) Workload {
	return Workload{Namespace: c.Pod.Namespace, Container: c.Name}
}

func (t *tally) hash(r *request) uint64 {
	var h maphash.Hash
	h.SetSeed(t.seed)
	maphash.WriteComparable(&h, r.asked)
	for _, arg := range r.message.GetCmd() {
		maphash.WriteComparable(&h, len(arg))
		_, _ = h.WriteString(arg)
	}
	return h.Sum64()
}

// begin returns how many execs are now in flight.
func (t *tally) begin(r *request) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inFlight[r] = struct{}{}
	t.count(r, Counts{Execs: 1})
	c := t.containers[r.container.ID]
	if c == nil {
		c = &probed{Container: r.container}
		t.containers[c.ID] = c
	}
	if r.asked > 0 {
		r.probe = c.probe(r.hash, r)
		r.probe.mode, r.probe.arrived = r.settings.Mode, r.arrived
		r.probe.record.Arrive(r.arrived)
	}
	return len(t.inFlight)
}

func (c *probed) probe(hash uint64, r *request) *probe {
	if i := slices.IndexFunc(c.probes, func(p *probe) bool { return p.hash == hash }); i >= 0 {
		return c.probes[i]
	}
	if len(c.probes) == maxProbes {
		// What was run only once gives way first.
		oldest := slices.MinFunc(c.probes, func(a, b *probe) int {
			return cmp.Or(cmp.Compare(min(a.record.Runs(), 2), min(b.record.Runs(), 2)), a.arrived.Compare(b.arrived))
		})
		c.probes = slices.DeleteFunc(c.probes, func(p *probe) bool { return p == oldest })
	}
	p := &probe{hash: hash, program: program(r.message.GetCmd()), command: r.command(), record: probestats.New(r.asked)}
	c.probes = append(c.probes, p)
	return p
}

func (t *tally) count(r *request, more Counts) {
	key := CountsKey{workloadOf(r.container), r.settings.Mode}
	t.counts[key] = Counts{t.counts[key].Execs + more.Execs, t.counts[key].Timeouts + more.Timeouts}
}

func (t *tally) timeout(r *request, reason timeouts.Reason) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.count(r, Counts{Timeouts: 1})
	t.causes[Cause{r.settings.Mode, reason}]++
}

// cannotRun is [probestats.Record.CannotRun].
func (t *tally) cannotRun(r *request, answered time.Time) (periods int, retry bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r.probe == nil {
		return 0, false
	}
	return r.probe.record.CannotRun(r.arrived, answered, t.lastRan)
}

func (t *tally) end(r *request, answered time.Time, run probestats.Run) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, open := t.inFlight[r]; !open {
		return
	}
	delete(t.inFlight, r)
	if c := t.containers[r.container.ID]; c != nil && run.Ran != nil {
		c.stall = stall{}
	}
	if run.Ran != nil && r.arrived.After(t.lastRan) {
		t.lastRan = r.arrived
	}
	if r.probe != nil {
		run.Arrived, run.Answered = r.arrived, answered
		r.probe.record.Add(run)
	}
}

// Prune forgets the containers that the index has forgotten, and the counts of
// workloads that have none left.
func (h *Handler) Prune() {
	h.circuit.prune(h.opts.Index.Runs)
	t := h.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.containers, func(id string, _ *probed) bool { return h.opts.Index.Cached(id) == nil })
	live := map[Workload]bool{}
	for _, c := range t.containers {
		live[workloadOf(c.Container)] = true
	}
	maps.DeleteFunc(t.counts, func(key CountsKey, _ Counts) bool { return !live[key.Workload] })
}
