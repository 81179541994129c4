package shim

import (
	"context"
	"strings"
	"time"

	"github.com/criguard/criguard/shim/internal/runner"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/containerd"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/health"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/relist"
	"github.com/criguard/criguard/shim/internal/stats"
	"github.com/criguard/criguard/shim/internal/stops"
	"github.com/criguard/criguard/shim/internal/stops/finish"
	"github.com/criguard/criguard/shim/internal/stops/preempt"
	"github.com/criguard/criguard/shim/internal/stops/resume"
)

// checkpointDelay is how long a checkpoint waits for criguard to get out of its way.
const checkpointDelay = 2 * time.Second

// handlers are the parts that do more than forward calls.
type handlers struct {
	index     *index.Index
	execs     *execsync.Handler
	leftovers *leftovers.Keeper
	probes    *probes.Recorder
	circuit   *breaker.Circuit
	stats     *stats.Handler
	signals   *stats.Signals
	stops     *stops.Table
	resumer   *resume.Resumer
	finisher  *finish.Finisher
	preemptor *preempt.Preemptor
	health    *health.Handler
	relist    *relist.Guard
	residents *runner.Residents
}

func (s *Shim) makeHandlers(opts Options, own string) {
	client, mounts := runtimeapi.NewRuntimeServiceClient(s.runtime.Conn()), s.prepare(opts, own)
	s.journal = journal.New(journal.Options{
		Dir:     opts.StateDir.Journal(),
		Problem: func(err error) { s.problems.Set("cannot record what is in flight, so a crash would cost more", err) },
		Log:     opts.Log,
	})
	inspector := containerd.NewInspector(s.runtime.Conn())
	s.index = index.New(client, mounts)
	s.stats = stats.New(stats.Options{
		Runtime:     client,
		RuntimeName: s.runtime.Name,
		Index:       s.index,
		Layers:      inspector,
		Settings:    s.control.Stats,
		Log:         opts.Log,
	})
	s.signals = &stats.Signals{
		Kubelet: &kubelet.Finder{File: opts.KubeletConfig},
		Mounts:  mounts,
		Images:  runtimeapi.NewImageServiceClient(s.runtime.Conn()),
		Paused:  s.control.Bypassed,
		Problem: func(err error) { s.problems.Set("kubelet's eviction thresholds are unknown", err) },
		Log:     opts.Log,
	}
	s.circuit = breaker.NewCircuit(s.control, s.control.Pods, opts.Log)
	s.leftovers = leftovers.New(s.control, s.journal)
	s.probes = probes.New(probes.Options{Containers: s.index, Events: s.control.Pods, Circuit: s.circuit, ShowArgs: opts.ShowArgs, Log: opts.Log})
	s.execs = execsync.New(execsync.Options{
		Containers:  s.index,
		Pods:        s.control.Pods,
		Runtime:     s.runtime,
		Control:     s.control,
		Leftovers:   s.leftovers,
		Probes:      s.probes,
		Circuit:     s.circuit,
		Load:        s.procs,
		OwnsProcess: opts.Daemon,
		Journal:     s.journal,
		ShowArgs:    opts.ShowArgs,
		Log:         opts.Log,
	})
	s.makeStops(client, inspector, own)
	s.relist = relist.New(client, opts.Log)
	s.residents = runner.NewResidents(s.runtime, s.index, s.problems)
	s.health = health.New(health.Options{
		Runtime:      client,
		Settings:     s.control.Health,
		Kubelet:      func() *kubelet.Settings { return s.signals.Node().Kubelet },
		Socket:       own,
		Callers:      s.listener.List,
		StatsStalled: s.stats.Stalled,
		Probes:       s.probes,
		Stops:        s.finisher,
		Unkillable:   s.leftovers.Unkillable,
		Circuit:      s.circuit.Status,
		Problem:      func(err error) { s.problems.Set("health.renewInterval is refused, and its default is in force", err) },
		Log:          opts.Log,
	})
}

// makeStops makes the table of stops, and its readers.
func (s *Shim) makeStops(client runtimeapi.RuntimeServiceClient, inspector *containerd.Inspector, own string) {
	s.stops = stops.NewTable(s.index)
	s.resumer = resume.New(resume.Options{Runtime: client, Journal: s.journal, Seamless: s.sockets.Succeeds(), Log: s.log})
	s.finisher = finish.New(finish.Options{
		Table:   s.stops,
		Runtime: client,
		Node:    finish.Host{Runtime: s.runtime, CRI: client, Inspector: inspector, Index: s.index},
		Control: s.control,
		Pods:    s.control.Pods,
		Log:     s.log,
	})
	s.preemptor = preempt.New(preempt.Options{
		Table:       s.stops,
		Journal:     s.journal,
		Probes:      s.probes,
		Runtime:     client,
		RuntimeName: s.runtime.Name,
		Socket:      own,
		Pods:        s.control.Pods,
		Settings:    s.control.Eviction,
		Node:        s.signals.Node,
		Signals:     s.signals.Read,
		UsedByPod:   s.stats.UsedByPod,
		Problem: func(err error) {
			s.problems.Set("kubelet's eviction passes cannot be seen, so no pod is preempted", err)
		},
		Log: s.log,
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
		Runtime:        s.runtime.Status,
		Residents:      s.residents,
		Index:          s.index,
		Pods:           s.control.Pods,
		Probes:         s.probes,
		Leftovers:      s.leftovers,
		Circuit:        s.circuit,
		Stats:          s.stats,
		Signals:        s.signals,
		Preemptor:      s.preemptor,
		Finisher:       s.finisher,
		Relist:         s.relist,
		Problems:       s.problems,

		DroppedLogLines: s.logs.Dropped,
	})
}

// handler is the table of intercepted methods.
func (s *Shim) handler(method string) proxy.Handler {
	switch {
	case method == proxy.PingMethod:
		return s.ping
	case s.control.State() != criguardv1.State_STATE_ACTIVE:
		return nil
	case method == runtimeapi.RuntimeService_ExecSync_FullMethodName:
		return s.preemptor.Around(method, s.execs.Handle)
	case method == runtimeapi.RuntimeService_StopContainer_FullMethodName:
		return s.stops.Handler(stops.OfContainer, s.residents.Leave, s.preemptor.Read, s.resumer.StopContainer, s.finisher.StopContainer)
	case method == runtimeapi.RuntimeService_StopPodSandbox_FullMethodName:
		return s.stops.Handler(stops.OfSandbox, s.resumer.StopPodSandbox, s.finisher.StopPodSandbox)
	case method == runtimeapi.RuntimeService_CreateContainer_FullMethodName:
		return s.finisher.CreateContainer
	case method == runtimeapi.RuntimeService_ContainerStatus_FullMethodName:
		return s.relist.ContainerStatus
	case method == runtimeapi.RuntimeService_PodSandboxStatus_FullMethodName:
		return s.relist.PodSandboxStatus
	case method == runtimeapi.RuntimeService_CheckpointContainer_FullMethodName || method == runtimeapi.RuntimeService_CheckpointPod_FullMethodName:
		return s.checkpoint
	}
	return s.preemptor.Around(method, s.stats.For(method))
}

// checkpoint takes criguard out of the way first. A resident runner descends from no
// process of the container's, and a held process cannot be traced by another.
func (s *Shim) checkpoint(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	end := s.control.BeginCheckpoint()
	defer end()
	// The request for a pod has the pod's id in the same field.
	var request runtimeapi.CheckpointContainerRequest
	if proto.Unmarshal(raw, &request) == nil && request.GetContainerId() != "" {
		waiting, cancel := context.WithTimeout(ctx, checkpointDelay)
		defer cancel()
		named := func(c *index.Container) bool {
			return strings.HasPrefix(c.ID, request.GetContainerId()) || strings.HasPrefix(c.PodID, request.GetContainerId())
		}
		s.leftovers.Unhold(waiting, named)
		s.residents.Dismiss(waiting, named)
	}
	return forward(ctx, raw)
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
	return []func(context.Context){h.stats.Run, h.relist.Run, h.finisher.Run}
}

// watchers returns the loops that end when criguard stops taking calls.
func (h *handlers) watchers() []func(context.Context) {
	return []func(context.Context){h.signals.Run, h.preemptor.Run, h.health.Run, h.health.FindSilentPods, h.leftovers.WatchSurvivors}
}

// shutdown waits for the work that has outlived its call, until ctx ends.
func (h *handlers) shutdown(ctx context.Context) {
	h.execs.Shutdown(ctx)
	h.resumer.Shutdown(ctx)
	h.residents.Shutdown(ctx)
}
