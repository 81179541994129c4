package stats

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
)

// Status says who has been answering.
func (h *Handler) Status() *criguardv1.Stats {
	s := &criguardv1.Stats{
		Stalled:           h.calls.troubled(),
		AnsweredByRuntime: h.byRuntime.Load(),
		AnsweredByCgroups: h.byCgroups.Load(),
	}
	if settings := h.opts.Settings(); !settings.Off {
		s.Budget = durationpb.New(settings.Budget)
	}
	return s
}

// Stalled returns for how long a stats call has been overdue, or zero.
func (h *Handler) Stalled() time.Duration {
	return h.calls.overdue()
}

// Measure is Usage for a person who waits: it takes the time to have a CPU rate
// and a recent writable layer for each container.
func (h *Handler) Measure(ctx context.Context) ([]*criguardv1.PodUsage, error) {
	if !h.opts.Settings().Off {
		h.wanted.set()
		h.askNowAndThen(ctx)
	}
	if _, err := h.Usage(ctx); err != nil {
		return nil, err
	}
	select {
	case <-time.After(rateInterval):
	case <-ctx.Done():
	}
	return h.Usage(ctx)
}

// Usage returns that of the running containers, by namespace and pod. It asks
// the runtime for its listings, but for no stats.
func (h *Handler) Usage(ctx context.Context) ([]*criguardv1.PodUsage, error) {
	containers, err := h.containers(ctx, &runtimeapi.ContainerFilter{State: running})
	if err != nil {
		return nil, err
	}
	sandboxes, err := h.opts.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	h.prepare(ctx, containers, false)
	members := map[string][]*criguardv1.ContainerUsage{}
	for _, c := range containers {
		now := usageOf(h.host(c))
		known := h.memory.recall(c.GetId(), now)
		// These figures have no timestamp to tell their age by.
		if age, _ := h.memory.age(c.GetId(), false); age > interest {
			known.container = nil
		}
		members[c.GetPodSandboxId()] = append(members[c.GetPodSandboxId()], &criguardv1.ContainerUsage{
			Container: &criguardv1.Container{Id: c.GetId(), Name: c.GetMetadata().GetName()},
			Usage:     figures(overlayContainer(c, known, now), now),
		})
	}

	var pods []*criguardv1.PodUsage
	for _, s := range sandboxes.GetItems() {
		if m, own := s.GetMetadata(), members[s.GetId()]; len(own) > 0 {
			slices.SortFunc(own, func(a, b *criguardv1.ContainerUsage) int {
				return cmp.Compare(a.GetContainer().GetName(), b.GetContainer().GetName())
			})
			pods = append(pods, &criguardv1.PodUsage{
				Pod: &criguardv1.Pod{Namespace: m.GetNamespace(), Name: m.GetName(), Uid: m.GetUid()}, Usage: total(own), Containers: own,
			})
		}
	}
	slices.SortFunc(pods, func(a, b *criguardv1.PodUsage) int {
		return cmp.Or(cmp.Compare(a.GetPod().GetNamespace(), b.GetPod().GetNamespace()), cmp.Compare(a.GetPod().GetName(), b.GetPod().GetName()))
	})
	return pods, nil
}

func figures(stats *runtimeapi.ContainerStats, now cgroup.Usage) *criguardv1.Usage {
	value := func(v *runtimeapi.UInt64Value) *uint64 {
		if v == nil {
			return nil
		}
		return new(v.GetValue())
	}
	u := &criguardv1.Usage{
		CpuNanoseconds:      value(stats.GetCpu().GetUsageCoreNanoSeconds()),
		CpuNanocores:        value(stats.GetCpu().GetUsageNanoCores()),
		WorkingSetBytes:     value(stats.GetMemory().GetWorkingSetBytes()),
		WritableLayerBytes:  value(stats.GetWritableLayer().GetUsedBytes()),
		WritableLayerInodes: value(stats.GetWritableLayer().GetInodesUsed()),
		Tasks:               now.Tasks,
	}
	if now.Swap != nil {
		u.SwapBytes = &now.Swap.Usage
	}
	return u
}

// total leaves a figure unset only if every container lacks it.
func total(containers []*criguardv1.ContainerUsage) *criguardv1.Usage {
	sum := (&criguardv1.Usage{}).ProtoReflect()
	for _, c := range containers {
		for field, value := range c.GetUsage().ProtoReflect().Range {
			sum.Set(field, protoreflect.ValueOfUint64(sum.Get(field).Uint()+value.Uint()))
		}
	}
	usage, _ := sum.Interface().(*criguardv1.Usage)
	return usage
}
