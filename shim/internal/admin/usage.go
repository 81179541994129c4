package admin

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/status"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/eviction"
)

// listTimeout is how long the runtime's listings are waited for. The signals
// are of most use when it is in trouble.
const listTimeout = 3 * time.Second

func (a *api) GetUsage(ctx context.Context, _ *criguardv1.GetUsageRequest) (*criguardv1.GetUsageResponse, error) {
	reply := &criguardv1.GetUsageResponse{}
	measuring, cancel := context.WithTimeout(ctx, 2*listTimeout)
	defer cancel()
	var err error
	if reply.Pods, err = a.Stats.Measure(measuring); err != nil {
		reply.PodsError = status.Convert(err).Message()
	}
	updating, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	a.Signals.Update(updating)
	reply.Kubelet, reply.Signals = a.Signals.Found(), a.Signals.Read()
	return reply, nil
}

var (
	statsAnswers = describe("stats_answers_total", "Stats calls, by who answered.", "source")
	statsStalled = describe("stats_stalled", "Whether the runtime is failing to give stats for the node.")

	signalAvailable = describe("eviction_signal_available", "What is left of an eviction signal's resource, in bytes, inodes or pids.", "signal")
	signalCapacity  = describe("eviction_signal_capacity", "How much of that resource there is.", "signal")
	signalThreshold = describe("eviction_signal_threshold", "kubelet's threshold for the signal.", "signal", "type")

	evictionCuts    = describe("eviction_cuts_total", "Pods whose grace period was cut, or in audit mode would have been.", "mode", "signal")
	evictionBlocked = describe("eviction_blocked", "Whether kubelet cannot act on a hard threshold, and is not being freed.")
)

func describeUsage(name, help string) *prometheus.Desc {
	return describe("container_"+name, help, "namespace", "pod", "container")
}

var usageMetrics = []struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	scale float64
	field func(*criguardv1.Usage) *uint64
}{
	{describeUsage("cpu_seconds_total", "CPU time used."), prometheus.CounterValue, 1e-9, func(u *criguardv1.Usage) *uint64 { return u.CpuNanoseconds }},
	{describeUsage("working_set_bytes", "Memory used, less inactive file pages."), prometheus.GaugeValue, 1, func(u *criguardv1.Usage) *uint64 { return u.WorkingSetBytes }},
	{describeUsage("swap_bytes", "Swap used."), prometheus.GaugeValue, 1, func(u *criguardv1.Usage) *uint64 { return u.SwapBytes }},
	{describeUsage("writable_layer_bytes", "The writable layer, as the runtime last gave it."), prometheus.GaugeValue, 1, func(u *criguardv1.Usage) *uint64 { return u.WritableLayerBytes }},
	{describeUsage("writable_layer_inodes", "Its inodes."), prometheus.GaugeValue, 1, func(u *criguardv1.Usage) *uint64 { return u.WritableLayerInodes }},
	{describeUsage("tasks", "Processes and threads."), prometheus.GaugeValue, 1, func(u *criguardv1.Usage) *uint64 { return u.Tasks }},
}

func (c collector) collectUsage(e emitter) {
	stats := c.Stats.Status()
	e.counter(statsAnswers, stats.GetAnsweredByRuntime(), "runtime")
	e.counter(statsAnswers, stats.GetAnsweredByCgroups(), "cgroups")
	e.gauge(statsStalled, oneIf(stats.GetStalled()))
	watch, cuts := c.Stops.Status()
	e.gauge(evictionBlocked, oneIf(watch.GetBlockedBy() != ""))
	for kind, n := range cuts {
		e.counter(evictionCuts, n, string(kind.Mode), kind.Signal)
	}
	if c.Control.State() == criguardv1.State_STATE_BYPASSED {
		return
	}

	for _, s := range c.Signals.Read() {
		// A counter must be seen at zero for its first step to count.
		if kind := (eviction.CutKind{Mode: c.Stops.Mode(), Signal: s.GetName()}); s.GetHard() != nil && kind.Mode != config.Off && cuts[kind] == 0 {
			e.counter(evictionCuts, 0, string(kind.Mode), kind.Signal)
		}
		e.gauge(signalAvailable, float64(s.GetAvailable()), s.GetName())
		e.gauge(signalCapacity, float64(s.GetCapacity()), s.GetName())
		for kind, t := range map[string]*criguardv1.Threshold{"hard": s.GetHard(), "soft": s.GetSoft()} {
			if t != nil {
				e.gauge(signalThreshold, float64(t.GetValue()), s.GetName(), kind)
			}
		}
	}

	ctx, cancel := context.WithTimeout(context.Background(), listTimeout)
	defer cancel()
	// Without the runtime there are no such series, and the rest of the page says why.
	pods, _ := c.Stats.Usage(ctx)
	sent := map[[3]string]bool{}
	for _, p := range pods {
		for _, container := range p.GetContainers() {
			// A pod that is made anew can overlap with the one before.
			labels := [3]string{p.GetPod().GetNamespace(), p.GetPod().GetName(), container.GetContainer().GetName()}
			for _, m := range usageMetrics {
				if n := m.field(container.GetUsage()); n != nil && !sent[labels] {
					e.send(m.desc, m.kind, float64(*n)*m.scale, labels[:])
				}
			}
			sent[labels] = true
		}
	}
}
