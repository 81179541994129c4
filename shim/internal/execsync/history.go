package execsync

import (
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/timeouts"
)

// remembered is how many timeouts a History holds.
const remembered = 256

// History is the latest timeouts. It never changes one that it has handed out,
// and never waits for a reader.
type History struct {
	mu       sync.Mutex
	timeouts []*criguardv1.Timeout
	sequence uint64
	// grown is closed and replaced when a timeout is added.
	grown chan struct{}
}

func newHistory() *History {
	return &History{grown: make(chan struct{})}
}

// History returns the handler's timeouts.
func (h *Handler) History() *History {
	return h.history
}

// After returns the timeouts with a higher sequence number, oldest first, and
// a channel that is closed once there are more.
func (h *History) After(sequence uint64) ([]*criguardv1.Timeout, <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.timeouts), func(t *criguardv1.Timeout) bool { return t.GetSequence() <= sequence }), h.grown
}

func (h *History) add(r *request, err *timeouts.Error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.timeouts) == remembered {
		h.timeouts = slices.Delete(h.timeouts, 0, 1)
	}
	h.sequence++
	r.sequence = h.sequence
	h.timeouts = append(h.timeouts, &criguardv1.Timeout{
		Sequence:  h.sequence,
		Time:      timestamppb.Now(),
		Mode:      DescribeMode(r.settings.Mode),
		Kind:      describeKind(r.kind),
		Detail:    err.Detail,
		Diagnosis: err.Error(),
	})
	close(h.grown)
	h.grown = make(chan struct{})
}

// amend records how the kill of a timeout that was answered earlier has ended.
func (h *History) amend(r *request, f finding) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.IndexFunc(h.timeouts, func(t *criguardv1.Timeout) bool { return t.GetSequence() == r.sequence })
	if i < 0 {
		return
	}
	t := proto.CloneOf(h.timeouts[i])
	t.Detail.Kill, t.Detail.Processes, t.Detail.ProcessCount = f.kill, f.processes, uint32(f.count)
	t.Diagnosis = (&timeouts.Error{Detail: t.GetDetail()}).Error()
	h.timeouts[i] = t
}
