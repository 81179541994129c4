package health

import (
	"context"
	"slices"
	"sync"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/rescue"
)

const (
	// askPause is how long one container's answer is waited for before the next is asked.
	askPause = 50 * time.Millisecond
	// maxSilent is how many pods can be to blame. With as many silent, it is the runtime.
	maxSilent = 8
)

// silentPods finds out which pods hold up the node's stats, by asking for each container's alone.
type silentPods struct {
	runtime runtimeapi.RuntimeServiceClient
	calls   sync.WaitGroup

	mu sync.Mutex
	// open has the calls without an answer, by container id. They are not
	// cancelled and sent again, as a stuck shim would keep each in its queue.
	open map[string]statsCall
}

type statsCall struct {
	pod  string
	sent time.Time
}

// silentAfter is when a stall is looked into, and when a container counts as
// silent. The pod is then known before the stall has lasted for a lease.
func silentAfter(lease time.Duration) time.Duration {
	return lease / 4
}

// FindSilentPods asks once in each lease while stats are stalled, until ctx ends.
func (h *Handler) FindSilentPods(ctx context.Context) {
	defer h.silent.calls.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var asked time.Time
	for {
		terms := h.terms()
		after := silentAfter(terms.LeaseDuration)
		if h.opts.StatsStalled() < after {
			asked = time.Time{}
		} else if time.Since(asked) >= terms.LeaseDuration {
			h.silent.askAll(ctx, checkTimeout(terms))
			asked = time.Now()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(max(after, askPause), maxSleep)):
		}
	}
}

func (s *silentPods) askAll(ctx context.Context, listTimeout time.Duration) {
	listing, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// If either fails there is nothing to ask, and the lease tells of the runtime.
	pods, _ := s.runtime.ListPodSandbox(listing, &runtimeapi.ListPodSandboxRequest{})
	containers, _ := s.runtime.ListContainers(listing, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	names := map[string]string{}
	for _, p := range pods.GetItems() {
		names[p.GetId()] = p.GetMetadata().GetNamespace() + "/" + p.GetMetadata().GetName()
	}
	for _, c := range containers.GetContainers() {
		if pod, known := names[c.GetPodSandboxId()]; known && ctx.Err() == nil && len(s.list(0)) < maxSilent {
			s.ask(ctx, c.GetId(), pod)
		}
	}
}

func (s *silentPods) ask(ctx context.Context, id, pod string) {
	s.mu.Lock()
	_, waiting := s.open[id]
	if !waiting {
		s.open[id] = statsCall{pod, time.Now()}
	}
	s.mu.Unlock()
	if waiting {
		return
	}
	answered := make(chan struct{})
	s.calls.Go(rescue.Func(func() {
		defer close(answered)
		// An error is an answer too.
		_, _ = s.runtime.ContainerStats(ctx, &runtimeapi.ContainerStatsRequest{ContainerId: id})
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.open, id)
	}))
	select {
	case <-answered:
	case <-time.After(askPause):
	}
}

// list returns the pods with a container that has been silent for d, as NAMESPACE/NAME and in order.
func (s *silentPods) list(d time.Duration) (pods []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, call := range s.open {
		if time.Since(call.sent) >= d {
			pods = append(pods, call.pod)
		}
	}
	slices.Sort(pods)
	return slices.Compact(pods)
}
