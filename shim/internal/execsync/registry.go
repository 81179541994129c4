package execsync

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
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

// registry holds the execs in flight, and sums up those that have ended. Its size
// follows the number of containers.
type registry struct {
	// seed keeps a command's hash from telling anything about its arguments.
	seed maphash.Seed

	mu         sync.Mutex
	inFlight   map[*call]DelayCause
	containers map[string]*probed
	counts     map[CountsKey]Counts
	causes     map[Cause]uint64
	delays     map[DelayCause]uint64
	// lastRan is when the latest exec arrived that the runtime is known to have run.
	lastRan time.Time
}

// probed is a container that has had an exec.
type probed struct {
	*index.Container
	probes  []*probe
	stall   stall
	death   death
	zombies zombies
	// fellBack is set once the log has said that the runtime keeps its deadlines.
	fellBack bool
}

// probe is the execs of one container that have one command and timeout.
type probe struct {
	// These are under the registry's lock.
	hash    uint64
	command Command
	arrived time.Time
	record  *probestats.Record

	// mu guards what earlier runs have left. Using that reads /proc, which must
	// not hold up other probes.
	mu     sync.Mutex
	spared []proc.ID
	// recent is of the last streakLength runs, oldest first. It is replaced, never changed.
	recent []*residue
}

func newRegistry() *registry {
	return &registry{
		seed:       maphash.MakeSeed(),
		inFlight:   map[*call]DelayCause{},
		containers: map[string]*probed{},
		counts:     map[CountsKey]Counts{},
		causes:     map[Cause]uint64{},
		delays:     map[DelayCause]uint64{Unkillable: 0, StuckRuntime: 0, LeakedProcesses: 0, Zombies: 0},
	}
}

func workloadOf(c *index.Container) Workload {
	return Workload{Namespace: c.Pod.Namespace, Container: c.Name}
}

func (r *registry) hash(c *call) uint64 {
	var h maphash.Hash
	h.SetSeed(r.seed)
	maphash.WriteComparable(&h, c.asked)
	for _, arg := range c.request.GetCmd() {
		maphash.WriteComparable(&h, len(arg))
		_, _ = h.WriteString(arg)
	}
	return h.Sum64()
}

// begin returns how many execs are now in flight.
func (r *registry) begin(c *call) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inFlight[c] = notDelayed
	r.probed(c.container)
	r.count(c, Counts{Execs: 1})
	if c.asked > 0 {
		c.probe = r.probed(c.container).probe(c)
		c.probe.command, c.probe.arrived = c.describeCommand(), c.arrived
		c.probe.record.Arrive(c.arrived)
	}
	return len(r.inFlight)
}

// probed needs the lock.
func (r *registry) probed(c *index.Container) *probed {
	if r.containers[c.ID] == nil {
		r.containers[c.ID] = &probed{Container: c}
	}
	return r.containers[c.ID]
}

func (r *registry) zombiesOf(c *index.Container) *zombies {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &r.probed(c).zombies
}

// firstFallback is true once for each container.
func (r *registry) firstFallback(c *index.Container) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	pc := r.probed(c)
	first := !pc.fellBack
	pc.fellBack = true
	return first
}

func (r *registry) setDelayed(c *call, cause DelayCause) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inFlight[c] = cause; cause != notDelayed {
		r.delays[cause]++
	}
}

func (pc *probed) probe(c *call) *probe {
	if i := slices.IndexFunc(pc.probes, func(p *probe) bool { return p.hash == c.hash }); i >= 0 {
		return pc.probes[i]
	}
	if len(pc.probes) == maxProbes {
		// What was run only once gives way first.
		oldest := slices.MinFunc(pc.probes, func(a, b *probe) int {
			return cmp.Or(cmp.Compare(min(a.record.Runs(), 2), min(b.record.Runs(), 2)), a.arrived.Compare(b.arrived))
		})
		pc.probes = slices.DeleteFunc(pc.probes, func(p *probe) bool { return p == oldest })
	}
	p := &probe{hash: c.hash, record: probestats.New(c.asked)}
	pc.probes = append(pc.probes, p)
	return p
}

func (r *registry) count(c *call, more Counts) {
	key := CountsKey{workloadOf(c.container), c.settings.Mode}
	r.counts[key] = Counts{r.counts[key].Execs + more.Execs, r.counts[key].Timeouts + more.Timeouts}
}

func (r *registry) timeout(c *call, reason timeouts.Reason) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count(c, Counts{Timeouts: 1})
	r.causes[Cause{c.settings.Mode, reason}]++
}

// cannotRun is [probestats.Record.CannotRun].
func (r *registry) cannotRun(c *call, answered time.Time) (periods int, retry bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.probe == nil {
		return 0, false
	}
	return c.probe.record.CannotRun(c.arrived, answered, r.lastRan)
}

func (r *registry) end(c *call, answered time.Time, run probestats.Run) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, open := r.inFlight[c]; !open {
		return
	}
	delete(r.inFlight, c)
	if pc := r.containers[c.container.ID]; pc != nil && run.Ran != nil {
		pc.stall = stall{}
	}
	if run.Ran != nil && c.arrived.After(r.lastRan) {
		r.lastRan = c.arrived
	}
	if c.probe != nil {
		run.Arrived, run.Answered = c.arrived, answered
		c.probe.record.Add(run)
	}
}

// Prune forgets the containers that the index has forgotten, and the counts of
// workloads that have none left.
func (h *Handler) Prune() {
	h.circuit.prune(h.opts.Containers.Runs)
	r := h.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.containers, func(id string, _ *probed) bool { return h.opts.Containers.Cached(id) == nil })
	live := map[Workload]bool{}
	for _, c := range r.containers {
		live[workloadOf(c.Container)] = true
	}
	maps.DeleteFunc(r.counts, func(key CountsKey, _ Counts) bool { return !live[key.Workload] })
}
