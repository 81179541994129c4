package probes

import (
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/timeouts"
)

// remembered is how many timeouts a History holds.
const remembered = 256

// Timeout is an exec that timed out, or in mode audit would have.
type Timeout struct {
	// Sequence counts from 1, and goes on across restarts.
	Sequence uint64
	Time     time.Time
	Mode     config.Mode
	Kind     config.Kind
	Err      *timeouts.Error
}

// History is the latest timeouts. It never changes one that it has handed out,
// and never waits for a reader.
type History struct {
	mu       sync.Mutex
	timeouts []Timeout
	sequence uint64
	// grown is closed and replaced when a timeout is added.
	grown chan struct{}
}

func newHistory() *History {
	return &History{grown: make(chan struct{})}
}

// History returns the latest timeouts.
func (r *Recorder) History() *History {
	return r.history
}

// After returns the timeouts with a higher sequence number, oldest first, and
// a channel that is closed once there are more.
func (h *History) After(sequence uint64) ([]Timeout, <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.timeouts), func(t Timeout) bool { return t.Sequence <= sequence }), h.grown
}

func (h *History) add(e *Exec, err *timeouts.Error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.timeouts) == remembered {
		h.timeouts = slices.Delete(h.timeouts, 0, 1)
	}
	h.sequence++
	e.sequence = h.sequence
	h.timeouts = append(h.timeouts, Timeout{Sequence: h.sequence, Time: time.Now(), Mode: e.Mode, Kind: e.Kind, Err: err})
	close(h.grown)
	h.grown = make(chan struct{})
}

// Amend lets change say, on a copy of an exec's timeout, what has become of its processes since the answer.
func (h *History) Amend(e *Exec, change func(*criguardv1.ExecTimeout)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.IndexFunc(h.timeouts, func(t Timeout) bool { return t.Sequence == e.sequence })
	if i < 0 {
		return
	}
	detail := proto.CloneOf(h.timeouts[i].Err.Detail)
	change(detail)
	h.timeouts[i].Err = &timeouts.Error{Detail: detail}
}

func (h *History) restore(timeouts []Timeout) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.timeouts = timeouts
	if len(timeouts) > 0 {
		h.sequence = timeouts[len(timeouts)-1].Sequence
	}
}
