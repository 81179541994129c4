package execsync

import (
	"cmp"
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

// Cause is a kind of timeout.
type Cause struct {
	Mode   config.Mode
	Reason timeouts.Reason
}

// registry holds the execs in flight, and sums up those that have ended. Its size
// follows the number of containers.
type registry struct {
	mu         sync.Mutex
	inFlight   map[*call]DelayCause
	containers map[string]*probed
	counts     map[CountsKey]Counts
	results    map[ResultsKey]Results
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
	key     probestats.Key
	command Command
	arrived time.Time
	record  *probestats.Record
	// hungIn is the program in which its latest timeout hung. missing is set while its own is not found.
	hungIn  string
	missing bool

	// mu guards what earlier runs have left. Using that reads /proc, which must
	// not hold up other probes.
	mu     sync.Mutex
	spared []proc.ID
	// recent is of the last streakLength runs, oldest first. It is replaced, never changed.
	recent []*residue
}

func newRegistry() *registry {
	return &registry{
		results:    map[ResultsKey]Results{},
		inFlight:   map[*call]DelayCause{},
		containers: map[string]*probed{},
		counts:     map[CountsKey]Counts{},
		causes:     map[Cause]uint64{},
		delays:     map[DelayCause]uint64{Unkillable: 0, StuckRuntime: 0, LeakedProcesses: 0, Zombies: 0},
	}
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
		c.workload = cmp.Or(c.workload, c.probe.command.Workload)
		c.probe.command, c.probe.arrived = c.describeCommand(), c.arrived
		c.probe.record.Expect(c.pod.Probes(c.container.Name, c.key))
		c.probe.record.Arrive(c.arrived)
		started, _ := c.pod.State(c.container.Name, c.container.ID)
		c.kinds = c.probe.record.KindsOf(c.arrived, started)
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
	if i := slices.IndexFunc(pc.probes, func(p *probe) bool { return p.key == c.key }); i >= 0 {
		return pc.probes[i]
	}
	if len(pc.probes) == maxProbes {
		// What was run only once gives way first.
		oldest := slices.MinFunc(pc.probes, func(a, b *probe) int {
			return cmp.Or(cmp.Compare(min(a.record.Runs(), 2), min(b.record.Runs(), 2)), a.arrived.Compare(b.arrived))
		})
		pc.probes = slices.DeleteFunc(pc.probes, func(p *probe) bool { return p == oldest })
	}
	p := &probe{key: c.key, record: probestats.New(c.asked)}
	pc.probes = append(pc.probes, p)
	return p
}

// nameOf spares most calls the parsing of their script.
func (r *registry) nameOf(c *call) string {
	r.mu.Lock()
	var name string
	if pc := r.containers[c.container.ID]; pc != nil {
		if i := slices.IndexFunc(pc.probes, func(p *probe) bool { return p.key == c.key }); i >= 0 {
			name = pc.probes[i].command.Name
		}
	}
	r.mu.Unlock()
	if name == "" {
		return commandName(c.request.GetCmd())
	}
	return name
}

// overdue notes an audited call that enforcement would have failed at due.
func (r *registry) overdue(c *call, due time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.probe != nil {
		c.probe.record.Overdue(c.complete(probestats.Run{Due: due}))
	}
}

func (r *registry) timeout(c *call, err *timeouts.Error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count(c, Counts{Timeouts: 1})
	r.causes[Cause{c.settings.Mode, err.Reason()}]++
	if hung := err.HungProcess(); hung != nil && c.probe != nil {
		c.probe.hungIn = hung.GetProgram()
	}
}

// cannotRun is [probestats.Record.CannotRun].
func (r *registry) cannotRun(c *call, answered time.Time, missing bool) (periods int, retry bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.probe == nil {
		return 0, false
	}
	c.probe.missing = missing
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
		run.Answered, c.probe.missing = answered, c.probe.missing && run.Ran == nil
		c.probe.record.Add(c.complete(run))
		r.countResult(c, run.Enforced)
	}
}

// Prune forgets the containers that the index has forgotten, and the counts of
// workloads that have none left.
func (h *Handler) Prune() {
	h.circuit.prune(h.opts.Containers.Runs)
	r := h.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.containers, func(id string, _ *probed) bool { return !h.opts.Containers.Has(id) })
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
