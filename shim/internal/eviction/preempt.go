package eviction

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
)

const (
	// hardGrace is what kubelet's own hard eviction gives a container, in seconds.
	hardGrace = 2
	stopTries = 3
	// remembered is how many cuts the status shows.
	remembered = 16
)

// CutKind is what cuts are counted by.
type CutKind struct {
	Mode   config.Mode
	Signal string
}

// cut ends the grace period of the containers that kubelet is stopping in a pod.
// It returns what blocks kubelet if it only audits.
func (h *Handler) cut(ctx context.Context, uid string, signal *criguardv1.Signal, mode config.Mode) (blocked string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.pods[uid]
	if p == nil || len(p.calls) == 0 {
		return ""
	}
	described, message := criguardv1.Mode_MODE_ENFORCE, "cut a pod's grace period, as it kept kubelet from a hard eviction"
	if mode == config.Audit {
		described, message = criguardv1.Mode_MODE_AUDIT, "would have "+message
		blocked = "the stop of " + p.Namespace + "/" + p.Name + ", which eviction.mode: enforce would cut"
		if p.audited {
			return blocked
		}
		p.audited = true
	} else {
		p.cut = time.Now()
	}

	left := max(time.Until(p.deadline), 0).Round(time.Second)
	h.opts.Log.Warn(message, zap.String("namespace", p.Namespace), zap.String("pod", p.Name), zap.String("signal", signal.GetName()),
		zap.Uint64("available", signal.GetAvailable()), zap.Uint64("threshold", signal.GetHard().GetValue()), zap.Duration("graceLeft", left))
	h.counts[CutKind{mode, signal.GetName()}]++
	h.cuts = append(h.cuts[max(0, len(h.cuts)-remembered+1):], &criguardv1.Cut{
		Time: timestamppb.Now(), Mode: described, Pod: &criguardv1.Pod{Namespace: p.Namespace, Name: p.Name, Uid: p.UID},
		Signal: signal.GetName(), Available: signal.GetAvailable(), Threshold: signal.GetHard().GetValue(), GraceLeft: durationpb.New(left),
	})
	if mode == config.Enforce {
		for c := range p.calls {
			rescue.Go(func() { h.stop(ctx, c) })
		}
	}
	return blocked
}

// stop sends a second StopContainer. kubelet's own call then returns by itself,
// where ending its hook would only bring on the rest of the grace period.
func (h *Handler) stop(ctx context.Context, c *index.Container) {
	// containerd drops its timer with the call, so this outlives what led to it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cri.RequestTimeout)
	defer cancel()
	for range stopTries {
		_, err := h.opts.Runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: hardGrace})
		if err == nil || h.opts.Settings().Mode != config.Enforce {
			return
		}
		h.opts.Log.Error("cannot stop a container of a pod that was cut", zap.String("namespace", c.Pod.Namespace),
			zap.String("pod", c.Pod.Name), zap.String("container", c.Name), zap.Error(err))
		time.Sleep(tick)
	}
}

// Status returns what has been seen and done. The mode is left for the caller to fill in.
func (h *Handler) Status() (*criguardv1.Eviction, map[CutKind]uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := &criguardv1.Eviction{BlockedBy: h.blocked, Cuts: slices.Clone(h.cuts)}
	if last, _ := h.passes.Last(time.Now()); !last.IsZero() {
		s.LastPass = timestamppb.New(last)
	}
	for _, p := range h.pods {
		if len(p.calls) > 0 {
			s.StopsInFlight++
		}
	}
	return s, maps.Clone(h.counts)
}

// Mode returns the one in force.
func (h *Handler) Mode() config.Mode {
	return h.opts.Settings().Mode
}
