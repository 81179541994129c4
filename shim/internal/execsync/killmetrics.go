package execsync

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

// survivorInterval is how often the processes that have outlived SIGKILL are checked.
const survivorInterval = time.Second

// OrphanCause is why a killed process was left for the container's PID 1 to reap.
type OrphanCause string

const (
	// OrphanAdopted means that its parent had exited before the deadline.
	OrphanAdopted OrphanCause = "adopted"
	// OrphanFallback means that its parent could not be made to reap it.
	OrphanFallback OrphanCause = "fallback"
	// OrphanAtOnce means that the settings ask for SIGKILL only.
	OrphanAtOnce OrphanCause = "at_once"
)

// Survivor is a process that has outlived SIGKILL, as it was when that was noticed.
type Survivor struct {
	WaitingProcess
	Container *index.Container
	Since     time.Time

	log *zap.Logger
}

// killMetrics is what kills have left behind on the node.
type killMetrics struct {
	mu        sync.Mutex
	orphans   map[OrphanCause]uint64
	survivors map[proc.ID]Survivor
}

func newKillMetrics() *killMetrics {
	return &killMetrics{orphans: map[OrphanCause]uint64{OrphanAdopted: 0, OrphanFallback: 0, OrphanAtOnce: 0}, survivors: map[proc.ID]Survivor{}}
}

func (m *killMetrics) count(cause OrphanCause, n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.orphans[cause] += uint64(n)
}

func (m *killMetrics) counts() map[OrphanCause]uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.orphans)
}

func (m *killMetrics) addSurvivors(c *call, survivors []proc.Process) {
	for _, p := range survivors {
		if now, err := proc.Read(p.PID); err == nil && now.ID == p.ID {
			p = now
		}
		s := Survivor{WaitingProcess: WaitingProcess{Process: p, Wait: proc.Waiting(p)}, Container: c.container, Since: time.Now()}
		s.log = c.logger().With(zap.Int("pid", p.PID), zap.String("process", truncate(p.Name, maxNameBytes)))
		s.log.Error("a process has not exited after SIGKILL", zap.String("state", p.State), zap.String("waitingOn", s.On), zap.String("waitChannel", s.Channel))
		m.mu.Lock()
		m.survivors[p.ID] = s
		m.mu.Unlock()
	}
}

// Survivors returns those that are still there, oldest first.
func (h *Handler) Survivors() []Survivor {
	h.kills.mu.Lock()
	defer h.kills.mu.Unlock()
	return slices.SortedFunc(maps.Values(h.kills.survivors), func(a, b Survivor) int { return a.Since.Compare(b.Since) })
}

// WatchSurvivors notes when each of them goes, until ctx ends. It holds no
// descriptor for them, as they can pile up for as long as a file server is dead.
func (h *Handler) WatchSurvivors(ctx context.Context) {
	for pause(ctx, survivorInterval) {
		for _, s := range h.Survivors() {
			if !s.Runs() {
				s.log.Info("a process that outlived SIGKILL has gone", zap.Duration("after", time.Since(s.Since).Round(time.Second)))
				h.kills.mu.Lock()
				delete(h.kills.survivors, s.ID)
				h.kills.mu.Unlock()
			}
		}
	}
}

// Unkillable returns how many survivors there are, and names the oldest.
func (h *Handler) Unkillable() (n int, oldest string) {
	survivors := h.Survivors()
	if len(survivors) == 0 {
		return 0, ""
	}
	s := survivors[0]
	return len(survivors), fmt.Sprintf("pid %d of %s/%s", s.PID, s.Container.Pod.Namespace, s.Container.Pod.Name)
}
