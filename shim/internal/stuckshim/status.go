package stuckshim

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
)

// remembered is how many acts the status shows.
const remembered = 32

// Action is one part of seeing a stop through.
type Action string

// Signal is the container's stop signal.
const (
	Signal        Action = "signal"
	KillContainer Action = "kill_container"
	KillShim      Action = "kill_shim"
)

var messages = map[Action]string{
	Signal:        "sent a container its stop signal, as its shim is unresponsive",
	KillContainer: "killed a container at the end of its grace period, as its shim is unresponsive",
	KillShim:      "killed the unresponsive shim of a pod whose containers have all been stopped",
}

// Kind is what acts are counted by. In mode audit nothing was done.
type Kind struct {
	Mode   config.Mode
	Action Action
}

// Act is one that was taken, or would have been.
type Act struct {
	Kind
	Time time.Time
	Pod  index.Pod
	// Container is nil for KillShim.
	Container *index.Container
	ShimPID   int
}

// Unresponsive is a shim that has been silent since a stop was asked for.
type Unresponsive struct {
	Pod   index.Pod
	PID   int
	Since time.Time
	// Spared says why it still runs. It is empty while the stop is being seen through.
	Spared string
}

// Status is what has been seen and done.
type Status struct {
	// Both lists are oldest first.
	Unresponsive []Unresponsive
	Latest       []Act
	Counts       map[Kind]uint64
}

// Status returns a snapshot.
func (h *Handler) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := Status{Latest: slices.Clone(h.latest), Counts: maps.Clone(h.counts)}
	for _, w := range h.watches {
		if w.report != nil {
			s.Unresponsive = append(s.Unresponsive, *w.report)
		}
	}
	slices.SortFunc(s.Unresponsive, func(a, b Unresponsive) int { return cmp.Or(a.Since.Compare(b.Since), a.PID-b.PID) })
	return s
}

// Spared names the pods that cannot finish a stop, as their unresponsive shim still runs.
func (h *Handler) Spared() (pods []string) {
	for _, u := range h.Status().Unresponsive {
		if u.Spared != "" {
			pods = append(pods, u.Pod.Namespace+"/"+u.Pod.Name)
		}
	}
	return pods
}

func (w *watch) logger() *zap.Logger {
	return w.opts.Log.With(zap.String("namespace", w.pod.Namespace), zap.String("pod", w.pod.Name), zap.Int("shim", w.shim.PID()), zap.Duration("silence", w.silence))
}

func (w *watch) record(kind Kind, c *index.Container) {
	log, message := w.logger(), messages[kind.Action]
	reason, container := "ShimKilled", ""
	if c != nil {
		reason, container = "StoppedBehindShim", c.Name
		log = log.With(zap.String("container", c.Name))
	}
	if kind.Mode == config.Enforce {
		w.opts.Event(w.pod, container, reason, "criguard "+message)
	}
	if kind.Mode == config.Audit {
		message = "would have " + message
	}
	log.Warn(message)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.counts[kind]++
	w.latest = append(w.latest[max(0, len(w.latest)-remembered+1):], Act{Kind: kind, Time: time.Now(), Pod: w.pod, Container: c, ShimPID: w.shim.PID()})
}
