package execsync

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/proc"
)

// survivorInterval is how often the processes that have outlived SIGKILL are looked at.
const survivorInterval = time.Second

// OrphanCause is why an ended process was left for the container's PID 1 to reap.
type OrphanCause string

const (
	// OrphanAdopted means that its parent had exited before the deadline.
	OrphanAdopted OrphanCause = "adopted"
	// OrphanDoubt means that the runtime killed the exec's first process, to show which it was.
	OrphanDoubt OrphanCause = "doubt"
	// OrphanFallback means that its parent could not be made to reap it.
	OrphanFallback OrphanCause = "fallback"
	// OrphanAtOnce means that the kill was not a clean one.
	OrphanAtOnce OrphanCause = "at_once"
)

// remains is what kills have left behind.
type remains struct {
	mu        sync.Mutex
	orphans   map[OrphanCause]uint64
	survivors map[proc.ID]survivor
}

type survivor struct {
	*criguardv1.Survivor
	log *zap.Logger
}

func newRemains() *remains {
	return &remains{
		orphans:   map[OrphanCause]uint64{OrphanAdopted: 0, OrphanDoubt: 0, OrphanFallback: 0, OrphanAtOnce: 0},
		survivors: map[proc.ID]survivor{},
	}
}

func (m *remains) count(cause OrphanCause, n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.orphans[cause] += uint64(n)
}

func (m *remains) counts() map[OrphanCause]uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.orphans)
}

// add reports processes of r that have outlived SIGKILL.
func (m *remains) add(r *request, survivors []proc.Process) {
	for _, p := range survivors {
		if now, err := proc.Read(p.PID); err == nil && now.ID == p.ID {
			p = now
		}
		process := describeProcess(p, detail{wait: proc.Waiting(p)})
		log := r.logger().With(zap.Int("pid", p.PID), zap.String("process", process.GetProgram()))
		log.Error("a process has not exited after SIGKILL", zap.String("state", p.State),
			zap.String("waitingOn", process.GetWaitingOn()), zap.String("waitChannel", process.GetWaitChannel()))
		m.mu.Lock()
		m.survivors[p.ID] = survivor{log: log, Survivor: &criguardv1.Survivor{
			Container: DescribeContainer(r.container), Pod: DescribePod(r.container), Process: process, Since: timestamppb.Now(),
		}}
		m.mu.Unlock()
	}
}

// survives reports whether p has had its SIGKILL, and is being watched.
func (m *remains) survives(p proc.Process) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, ok := m.survivors[p.ID]
	return ok
}

func (m *remains) watched() map[proc.ID]survivor {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.survivors)
}

// Survivors returns the processes that have outlived SIGKILL and are still
// there, oldest first.
func (h *Handler) Survivors() []*criguardv1.Survivor {
	var all []*criguardv1.Survivor
	for _, s := range h.remains.watched() {
		all = append(all, s.Survivor)
	}
	slices.SortFunc(all, func(a, b *criguardv1.Survivor) int { return a.GetSince().AsTime().Compare(b.GetSince().AsTime()) })
	return all
}

// WatchSurvivors notes when each of them goes, until ctx ends. It holds no
// descriptor for them: a probe on a dead file server adds one in every period.
func (h *Handler) WatchSurvivors(ctx context.Context) {
	for pause(ctx, survivorInterval) {
		for id, s := range h.remains.watched() {
			if !id.Runs() {
				s.log.Info("a process that outlived SIGKILL has gone", zap.Duration("after", time.Since(s.GetSince().AsTime()).Round(time.Second)))
				h.remains.mu.Lock()
				delete(h.remains.survivors, id)
				h.remains.mu.Unlock()
			}
		}
	}
}
