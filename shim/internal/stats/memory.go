package stats

import (
	"maps"
	"sync"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cgroup"
)

const (
	// retention is how long an entry that no answer has used is kept.
	retention = 10 * time.Minute
	// rateInterval is the shortest time that CPU use is averaged over.
	rateInterval = 500 * time.Millisecond
)

// memory holds the runtime's last answer for each container and pod. It never
// changes a message that it has been given.
type memory struct {
	mu      sync.Mutex
	entries map[string]*entry
	// shape is the latest stats of any running container. Which fields the
	// runtime fills depends on its version and on the kernel.
	shape *runtimeapi.ContainerStats
}

// entry is of a container or of a pod.
type entry struct {
	container *runtimeapi.ContainerStats
	pod       *runtimeapi.PodSandboxStats
	// layer is our own last measurement of the writable layer, or nil.
	layer *runtimeapi.FilesystemUsage
	// answered is zero if the runtime never has. inPod is when it last did as part of a pod.
	answered, inPod time.Time
	used            time.Time

	// cpu was read at sampled, and rate is in nanocores up to then.
	cpu     uint64
	sampled time.Time
	rate    *uint64
}

func newMemory() *memory {
	return &memory{entries: map[string]*entry{}}
}

func (m *memory) use(id string) *entry {
	e := m.entries[id]
	if e == nil {
		e = &entry{}
		m.entries[id] = e
	}
	e.used = time.Now()
	return e
}

// store takes an answer of the runtime's. If it covers the whole node, entries
// that have not been used for a while are of what has gone.
func (m *memory) store(r result, whole bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range r.containers {
		m.storeContainer(c)
	}
	for _, p := range r.pods {
		if id := p.GetAttributes().GetId(); id != "" {
			e := m.use(id)
			e.pod, e.answered = p, e.used
			e.take(p.GetLinux().GetCpu())
		}
		for _, c := range p.GetLinux().GetContainers() {
			m.storeContainer(c).inPod = time.Now()
		}
	}
	if whole {
		maps.DeleteFunc(m.entries, func(_ string, e *entry) bool { return time.Since(e.used) > interest })
	}
}

func (m *memory) storeContainer(c *runtimeapi.ContainerStats) *entry {
	e := m.use(c.GetAttributes().GetId())
	e.container, e.answered = c, e.used
	e.take(c.GetCpu())
	if c.GetCpu() != nil && c.GetMemory() != nil {
		m.shape = c
	}
	return e
}

func (m *memory) storeLayer(id string, layer *runtimeapi.FilesystemUsage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.use(id).layer = layer
}

// layerAge returns how old the latest figures of a writable layer are, ours or the runtime's.
func (m *memory) layerAge(id string) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	var latest int64
	if e := m.entries[id]; e != nil {
		latest = max(e.layer.GetTimestamp(), e.container.GetWritableLayer().GetTimestamp())
	}
	return time.Since(time.Unix(0, latest))
}

// take begins the average at the runtime's reading, unless there is a later one.
func (e *entry) take(cpu *runtimeapi.CpuUsage) {
	at := time.Unix(0, cpu.GetTimestamp())
	if cpu.GetUsageCoreNanoSeconds() == nil || !at.After(e.sampled) {
		return
	}
	if rate := cpu.GetUsageNanoCores(); rate != nil {
		e.cpu, e.sampled, e.rate = cpu.GetUsageCoreNanoSeconds().GetValue(), at, new(rate.GetValue())
	} else {
		e.sample(cpu.GetUsageCoreNanoSeconds().GetValue(), at)
	}
}

func (e *entry) sample(cpu uint64, at time.Time) {
	elapsed := at.Sub(e.sampled)
	switch {
	case e.sampled.IsZero() || elapsed < 0 || cpu < e.cpu:
		e.rate = nil
	case elapsed < rateInterval:
		return
	default:
		e.rate = new(uint64(float64(cpu-e.cpu) / elapsed.Seconds()))
	}
	e.cpu, e.sampled = cpu, at
}

// recollection is what is known of a container or pod besides its usage now.
type recollection struct {
	container, shape *runtimeapi.ContainerStats
	pod              *runtimeapi.PodSandboxStats
	layer            *runtimeapi.FilesystemUsage
	// rate is nil until there have been two readings.
	rate *uint64
}

// recall also takes note of the reading.
func (m *memory) recall(id string, now cgroup.Usage) recollection {
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.use(id)
	if now.CPU != nil && !now.Time.Before(e.sampled) {
		e.sample(*now.CPU, now.Time)
	}
	return recollection{container: e.container, pod: e.pod, layer: e.layer, shape: m.shape, rate: e.rate}
}

// age returns how old the last answer for a container is, or that for its pod.
// Without one it is the longest duration.
func (m *memory) age(id string, ofPod bool) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	var at time.Time
	if e := m.entries[id]; e != nil && ofPod {
		at = e.inPod
	} else if e != nil {
		at = e.answered
	}
	return time.Since(at)
}

func (m *memory) empty() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.shape == nil
}

func (m *memory) forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.entries, func(_ string, e *entry) bool { return time.Since(e.used) > retention })
}
