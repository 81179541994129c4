package stuckshim

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
)

// lookupTimeout bounds what is asked of the runtime about a pod. None of it needs the shim.
const lookupTimeout = 5 * time.Second

// stop is a call that a watch has taken up. In mode audit it outlives the call.
type stop struct {
	*call
	progress
	// container is nil for a StopPodSandbox.
	container *index.Container
	// subjects are the containers whose modes count, and mode the weakest of those when the stop was taken up.
	subjects []*index.Container
	mode     config.Mode
}

// enlist puts a call under the watch on its pod's shim, and runs that if there
// is none. It leaves the call to the runtime if the shim is not ours to watch.
func (h *Handler) enlist(ctx context.Context, c *call) {
	// This covers a panic, and a read of /proc that blocks.
	late := time.AfterFunc(2*lookupTimeout, func() { c.decide(passOn) })
	s, shim, err := h.describe(ctx, c)
	if !late.Stop() || err != nil {
		h.opts.Log.Debug("a stop is left to the runtime", zap.String("id", c.id), zap.Error(err))
		c.decide(passOn)
		return
	}
	if s.mode == config.Audit {
		c.decide(passOn)
	}

	h.mu.Lock()
	podID := s.subjects[0].PodID
	w, running := h.watches[podID]
	if !running {
		w = newWatch(h, s.subjects[0], shim)
		h.watches[podID] = w
	}
	w.arrivals = append(w.arrivals, s)
	h.mu.Unlock()
	if c.watch.Store(w); running {
		w.wake()
	} else {
		w.run(ctx)
	}
}

func (h *Handler) describe(ctx context.Context, c *call) (s *stop, shim Shim, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	s = &stop{call: c}
	if c.ofPod {
		s.subjects, err = h.idlePod(ctx, c.id)
	} else {
		s.container, err = h.opts.Index.Lookup(ctx, c.id)
		s.subjects = []*index.Container{s.container}
	}
	if err != nil {
		return nil, nil, err
	}
	if s.mode = h.weakestMode(s.subjects); s.mode == config.Off {
		return nil, nil, errors.New("its mode is off")
	}
	shim, err = h.opts.FindShim(s.subjects[0].PodID, s.container)
	return s, shim, err
}

// idlePod returns enough of a pod's containers to tell their modes by, or one with
// no name if it has none. It fails if any runs: those have not had their grace period.
func (h *Handler) idlePod(ctx context.Context, id string) ([]*index.Container, error) {
	pods, err := h.opts.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{Id: id}})
	if err != nil || len(pods.GetItems()) != 1 {
		return nil, errors.Join(err, errors.New("the pod is unknown"))
	}
	sandbox := pods.GetItems()[0]
	m := sandbox.GetMetadata()
	pod := index.Pod{Namespace: m.GetNamespace(), Name: m.GetName(), UID: m.GetUid(), Labels: sandbox.GetLabels()}
	listed, err := h.containersOf(ctx, sandbox.GetId())
	var subjects []*index.Container
	for _, c := range listed {
		if mayRun(c) {
			return nil, errors.New("a container of the pod runs")
		}
		subjects = append(subjects, &index.Container{Name: c.GetMetadata().GetName(), Pod: pod, PodID: sandbox.GetId()})
	}
	if len(subjects) == 0 {
		subjects = append(subjects, &index.Container{Pod: pod, PodID: sandbox.GetId()})
	}
	return subjects, err
}

func (h *Handler) containersOf(ctx context.Context, podID string) ([]*runtimeapi.Container, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	reply, err := h.opts.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{PodSandboxId: podID}})
	return reply.GetContainers(), err
}

func mayRun(c *runtimeapi.Container) bool {
	return c.GetState() != runtimeapi.ContainerState_CONTAINER_EXITED && c.GetState() != runtimeapi.ContainerState_CONTAINER_CREATED
}

func (h *Handler) weakestMode(containers []*index.Container) config.Mode {
	weakest := config.Enforce
	for _, c := range containers {
		if mode := h.opts.Mode(c); mode == config.Off {
			return mode
		} else if mode == config.Audit {
			weakest = mode
		}
	}
	return weakest
}
