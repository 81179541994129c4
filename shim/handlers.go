package shim

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/containerd"
	"github.com/criguard/criguard/runtime/evictionsignal"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/eviction"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/gracefulstop"
	"github.com/criguard/criguard/shim/internal/health"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/relist"
	"github.com/criguard/criguard/shim/internal/stats"
	"github.com/criguard/criguard/shim/internal/stuckshim"
)

// pingMethod is the one call that criguard answers without the runtime. Its
// request and reply are empty.
const pingMethod = "/criguard.v1.Proxy/Ping"

// handlers are the parts that do more than forward calls.
type handlers struct {
	index     *index.Index
	execs     *execsync.Handler
	leftovers *leftovers.Keeper
	probes    *probes.Recorder
	circuit   *breaker.Circuit
	stats     *stats.Handler
	signals   *stats.Signals
	stops     *eviction.Handler
	shims     *stuckshim.Handler
	resumer   *gracefulstop.StopResumer
	health    *health.Handler
	relist    *relist.Guard
	residents *residents
}

func (s *Shim) makeHandlers(opts Options, own string) {
	client, mounts := runtimeapi.NewRuntimeServiceClient(s.runtime.conn), s.prepare(opts, own)
	s.journal = journal.New(journal.Options{
		Dir:     opts.StateDir.Journal(),
		Problem: func(err error) { s.problems.Set("cannot record what is in flight, so a crash would cost more", err) },
		Log:     opts.Log,
	})
	runtimeName := func() string { return s.runtime.identity.Load().GetName() }
	inspector := containerd.NewInspector(s.runtime.conn)
	s.index = index.New(client, mounts)
	s.stats = stats.New(stats.Options{
		Runtime:     client,
		RuntimeName: runtimeName,
		Index:       s.index,
		Layers:      inspector,
		Settings:    s.control.stats,
		Log:         opts.Log,
	})
	s.signals = &stats.Signals{
		Kubelet: &kubelet.Finder{File: opts.KubeletConfig},
		Mounts:  mounts,
		Images:  runtimeapi.NewImageServiceClient(s.runtime.conn),
		Paused:  s.control.Bypassed,
		Problem: func(err error) { s.problems.Set("kubelet's eviction thresholds are unknown", err) },
		Log:     opts.Log,
	}
	s.shims = stuckshim.New(stuckshim.Options{
		Runtime:       client,
		Index:         s.index,
		FindShim:      func(podID string, c *index.Container) (stuckshim.Shim, error) { return inspector.Shim(podID, c) },
		Mode:          s.mode,
		BlamedForShim: s.blamedForShim,
		Event:         s.control.pods.Event,
		Log:           opts.Log,
	})
	s.stops = eviction.New(eviction.Options{
		Runtime:     client,
		RuntimeName: runtimeName,
		Socket:      own,
		Index:       s.index,
		Pods:        s.control.pods,
		Settings:    s.control.eviction,
		Node:        s.signals.Node,
		Signals:     s.signals.Read,
		UsedByPod:   s.stats.UsedByPod,
		Shorten:     s.shims.Shorten,
		Problem: func(err error) {
			s.problems.Set("kubelet's eviction passes cannot be seen, so no pod is preempted", err)
		},
		Log: opts.Log,
	})
	s.circuit = breaker.NewCircuit(s.control, s.control.pods, opts.Log)
	s.leftovers = leftovers.New(s.control, s.journal)
	s.probes = probes.New(probes.Options{Containers: s.index, Events: s.control.pods, Circuit: s.circuit, ShowArgs: opts.ShowArgs, Log: opts.Log})
	s.execs = execsync.New(execsync.Options{
		Containers: s.index,
		Pods:       s.control.pods,
		Runtime:    s.runtime,
		Control:    s.control,
		Leftovers:  s.leftovers,
		Probes:     s.probes,
		Circuit:    s.circuit,
		Load:       s.pace,
		Journal:    s.journal,
		ShowArgs:   opts.ShowArgs,
		Log:        opts.Log,
	})
	s.resumer = gracefulstop.NewStopResumer(gracefulstop.Options{Runtime: client, Journal: s.journal, Seamless: s.sockets.Succeeds(), Log: opts.Log})
	s.relist = relist.New(client, opts.Log)
	s.residents = newResidents(s.runtime, s.control, s.problems)
	s.health = health.New(health.Options{
		Runtime:      client,
		Settings:     s.control.health,
		Kubelet:      func() *kubelet.Settings { return s.signals.Node().Kubelet },
		Socket:       own,
		Callers:      s.listener.List,
		StatsStalled: s.stats.Stalled,
		Unstarted:    s.probes.Unstarted,
		StuckStops:   s.shims.Spared,
		Unkillable:   s.leftovers.Unkillable,
		Circuit:      s.circuit.Status,
		Problem:      func(err error) { s.problems.Set("health.renewInterval is refused, and its default is in force", err) },
		Log:          opts.Log,
	})
}

func (s *Shim) listenAdmin(ctx context.Context, opts Options, own string) *admin.Server {
	return admin.Listen(ctx, admin.Options{
		Socket:         opts.StateDir.AdminSocket(),
		MetricsAddress: opts.MetricsAddress,
		Version:        opts.Version,
		CRISocket:      own,
		Sockets:        s.sockets,
		Callers:        s.listener,
		Health:         s.health,
		Control:        s.control,
		Runtime:        s.runtime.status,
		Resident:       s.residents.status,
		Index:          s.index,
		Pods:           s.control.pods,
		Probes:         s.probes,
		Leftovers:      s.leftovers,
		Circuit:        s.circuit,
		Stats:          s.stats,
		Signals:        s.signals,
		Stops:          s.stops,
		Shims:          s.shims,
		Relist:         s.relist,
		Problems:       s.problems,

		DroppedLogLines: s.logs.Dropped,
	})
}

// handler is the table of intercepted methods.
func (s *Shim) handler(method string) proxy.Handler {
	switch {
	case method == pingMethod:
		return s.ping
	case s.control.State() != criguardv1.State_STATE_ACTIVE:
		return nil
	case method == runtimeapi.RuntimeService_ExecSync_FullMethodName:
		return s.stops.Around(method, s.execs.Handle)
	case method == runtimeapi.RuntimeService_StopContainer_FullMethodName:
		return s.stops.Around(method, s.pastStuckShims(s.resumer.StopContainer, s.shims.StopContainer))
	case method == runtimeapi.RuntimeService_StopPodSandbox_FullMethodName:
		return s.pastStuckShims(s.resumer.StopPodSandbox, s.shims.StopPodSandbox)
	case method == runtimeapi.RuntimeService_ContainerStatus_FullMethodName:
		return s.relist.ContainerStatus
	case method == runtimeapi.RuntimeService_PodSandboxStatus_FullMethodName:
		return s.relist.PodSandboxStatus
	case method == runtimeapi.RuntimeService_CheckpointContainer_FullMethodName || method == runtimeapi.RuntimeService_CheckpointPod_FullMethodName:
		return s.checkpoint
	}
	if handler := s.residents.handler(method); handler != nil {
		return handler
	}
	return s.stops.Around(method, s.stats.For(method))
}

// checkpoint takes criguard out of the way first. A resident runner descends from no
// process of the container's, and a held process cannot be traced by another.
func (s *Shim) checkpoint(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	// The request for a pod has the pod's id in the same field.
	var request runtimeapi.CheckpointContainerRequest
	if proto.Unmarshal(raw, &request) == nil && request.GetContainerId() != "" {
		waiting, cancel := context.WithTimeout(ctx, dismissTimeout)
		defer cancel()
		named := func(c *index.Container) bool {
			return strings.HasPrefix(c.ID, request.GetContainerId()) || strings.HasPrefix(c.PodID, request.GetContainerId())
		}
		s.leftovers.Unhold(waiting, named)
		s.runtime.resident.Dismiss(waiting, named)
	}
	return forward(ctx, raw)
}

// pastStuckShims puts inner between outer and the runtime, if that is containerd. CRI-O stops a container without conmon's help.
func (s *Shim) pastStuckShims(outer, inner proxy.Handler) proxy.Handler {
	if s.runtime.identity.Load().GetName() != containerd.RuntimeName {
		return outer
	}
	return func(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
		return outer(ctx, raw, func(ctx context.Context, raw []byte) proxy.Reply { return inner(ctx, raw, forward) })
	}
}

// mode returns a container's, or off while calls are only forwarded.
func (s *Shim) mode(c *index.Container) config.Mode {
	if s.control.State() != criguardv1.State_STATE_ACTIVE {
		return config.Off
	}
	return s.control.nodeSettings(c).Mode
}

// blamedForShim needs the pod watch, as a deletion or an eviction sends the same calls.
func (s *Shim) blamedForShim(c *index.Container) bool {
	pod := s.control.pods.Pod(c.Pod)
	return s.control.pods.Status().Watching && pod.HasExecLiveness(c.Name) && !pod.Deleted() && s.probes.Stalled(c.ID) &&
		!slices.ContainsFunc(s.signals.Read(), func(r evictionsignal.Reading) bool { return r.Soft.Crossed() || r.Hard.Crossed() })
}

// ping takes the locks that every probe needs, so that a deadlock shows.
func (s *Shim) ping(context.Context, []byte, proxy.Forward) proxy.Reply {
	s.index.Cached("")
	s.probes.Totals()
	s.leftovers.Orphans()
	s.circuit.Status()
	return proxy.Reply{Messages: []proxy.Message{nil}}
}

// lasting returns the loops that calls need until the last has drained.
func (h *handlers) lasting() []func(context.Context) {
	return []func(context.Context){h.stats.Run, h.relist.Run, h.shims.Run}
}

// watchers returns the loops that end when criguard stops taking calls.
func (h *handlers) watchers() []func(context.Context) {
	return []func(context.Context){h.signals.Run, h.stops.Run, h.health.Run, h.health.FindSilentPods, h.leftovers.WatchSurvivors}
}

// shutdown waits for the work that has outlived its call, until ctx ends.
func (h *handlers) shutdown(ctx context.Context) {
	h.execs.Shutdown(ctx)
	h.resumer.Shutdown(ctx)
	h.residents.shutdown(ctx)
}
