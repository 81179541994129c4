// Package preempt ends the grace period of a stop that keeps kubelet from a hard
// eviction. Read verdict.go first, which has the decision, and then watch.go.
package preempt

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/evictionsignal"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/stops"
)

// Probes is a [probes.Recorder].
type Probes interface {
	Restarting(containerID string) bool
}

// Pods is a [pods.View].
type Pods interface {
	Pod(index.Pod) *pods.Pod
	Event(pod index.Pod, container, reason, message string)
}

// Options configure a Preemptor.
type Options struct {
	Table *stops.Table
	// Journal must follow the stops.
	Journal *journal.Journal
	Probes  Probes
	Runtime runtimeapi.RuntimeServiceClient
	// RuntimeName returns the runtime's, or nothing while that is unknown.
	RuntimeName func() string
	// Socket is the proxy's.
	Socket string
	Pods   Pods
	// Settings returns those in force.
	Settings func() config.Eviction
	// Node returns where the signals are read, with kubelet's settings.
	Node func() evictionsignal.Node
	// Signals reads them now.
	Signals func() []evictionsignal.Reading
	// UsedByPod returns how much of a signal's resource each pod uses, by UID.
	UsedByPod func(ctx context.Context, signal string) map[string]uint64
	// Problem is told why kubelet's passes cannot be seen, or nil.
	Problem func(error)
	Log     *zap.Logger
}

// Preemptor only looks at the calls that pass through it, and never holds one back.
type Preemptor struct {
	opts Options

	mu     sync.Mutex
	passes Passes
	// pods holds those with a stop in flight, or a recent one, by UID.
	pods map[string]*pod
	// blocked says what kubelet waits for, while that cannot be preempted.
	blocked string
	latest  []Preemption
	counts  map[Kind]uint64
}

// New returns a preemptor. Run must follow.
func New(opts Options) *Preemptor {
	return &Preemptor{opts: opts, pods: map[string]*pod{}, counts: map[Kind]uint64{}}
}

// Around returns next, which may be nil, with a look at the calls that tell of
// hooks and of eviction passes. Without a soft threshold there is nothing to look for.
func (h *Preemptor) Around(method string, next proxy.Handler) proxy.Handler {
	var observe func() (done func())
	switch method {
	case runtimeapi.RuntimeService_ExecSync_FullMethodName:
		if h.active() {
			return proxy.Chain(h.opts.Table.Handler(stops.OfHook, h.Read), next)
		}
	case runtimeapi.ImageService_ImageFsInfo_FullMethodName,
		runtimeapi.RuntimeService_ListContainerStats_FullMethodName, runtimeapi.RuntimeService_StreamContainerStats_FullMethodName,
		runtimeapi.RuntimeService_ListPodSandboxStats_FullMethodName, runtimeapi.RuntimeService_StreamPodSandboxStats_FullMethodName:
		observe = h.observeStats
	case runtimeapi.ImageService_ListImages_FullMethodName, runtimeapi.ImageService_StreamImages_FullMethodName:
		if passesListImages(h.opts.RuntimeName(), h.opts.Node().Kubelet) {
			observe = h.observeStats
		}
	case runtimeapi.ImageService_RemoveImage_FullMethodName,
		runtimeapi.RuntimeService_RemoveContainer_FullMethodName, runtimeapi.RuntimeService_RemovePodSandbox_FullMethodName:
		observe = h.observeRemoval
	}
	if observe == nil || !h.active() {
		return next
	}
	return proxy.Chain(func(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
		defer observe()()
		return forward(ctx, raw)
	}, next)
}

// Read is a [stops.Reader], of a StopContainer or a hook.
func (h *Preemptor) Read(ctx context.Context, stop *stops.Stop, forward proxy.Forward) proxy.Reply {
	if h.active() {
		rescue.Go(func() { h.track(ctx, stop) })
	}
	return forward(ctx, stop.Request)
}

func (h *Preemptor) active() bool {
	return h.opts.Settings().Mode != config.Off && len(h.opts.Node().Kubelet.Soft) > 0
}

func (h *Preemptor) observeStats() func() {
	h.note((*Passes).CallBegins)
	return func() { h.note((*Passes).CallEnds) }
}

func (h *Preemptor) observeRemoval() func() {
	h.note((*Passes).RemovalBegins)
	return func() { h.note((*Passes).RemovalEnds) }
}

func (h *Preemptor) note(event func(*Passes, time.Time)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	event(&h.passes, time.Now())
}
