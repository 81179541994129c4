// Package eviction follows the stops that kubelet has in flight, and preempts one
// when it keeps kubelet from a hard eviction.
package eviction

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/evictionsignal"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// postStartWindow is how soon after a container's start its postStart hook
// comes, which may have the command of its preStop hook.
const postStartWindow = 3 * time.Second

// Options configure a Handler.
type Options struct {
	Runtime runtimeapi.RuntimeServiceClient
	// RuntimeName returns the runtime's, or nothing while that is unknown.
	RuntimeName func() string
	// Socket is the proxy's.
	Socket string
	Index  *index.Index
	Pods   *pods.View
	// Settings returns those in force.
	Settings func() config.Eviction
	// Node returns where the signals are read, with kubelet's settings.
	Node func() evictionsignal.Node
	// Signals reads them now.
	Signals func() []evictionsignal.Reading
	// UsedByPod returns how much of a signal's resource each pod uses, by UID.
	UsedByPod func(ctx context.Context, signal string) map[string]uint64
	// Shorten lowers the grace period of a container's stop, where criguard sees that through itself.
	Shorten func(containerID string, grace time.Duration)
	// Problem is told why kubelet's passes cannot be seen, or nil.
	Problem func(error)
	Log     *zap.Logger
}

// Handler only looks at the calls that pass through it, and never holds one back.
type Handler struct {
	opts Options

	mu     sync.Mutex
	passes Passes
	// pods holds those with a stop in flight, or a recent one, by UID.
	pods map[string]*pod
	// unknown holds when each call arrived whose container is still being looked up.
	unknown map[*time.Time]struct{}
	// blocked says what kubelet waits for, while that cannot be preempted.
	blocked string
	latest  []Preemption
	counts  map[Kind]uint64
}

// New returns a handler. Run must follow.
func New(opts Options) *Handler {
	return &Handler{opts: opts, pods: map[string]*pod{}, unknown: map[*time.Time]struct{}{}, counts: map[Kind]uint64{}}
}

// Around returns next, which may be nil, with a look at the calls that tell of
// stops and of eviction passes. Without a soft threshold there is nothing to look for.
func (h *Handler) Around(method string, next proxy.Handler) proxy.Handler {
	var observe func(ctx context.Context, raw []byte) (done func())
	switch method {
	case runtimeapi.RuntimeService_StopContainer_FullMethodName:
		observe = h.observeStop
	case runtimeapi.RuntimeService_ExecSync_FullMethodName:
		observe = h.observeExec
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
	return func(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
		defer observe(ctx, raw)()
		if next == nil {
			return forward(ctx, raw)
		}
		return next(ctx, raw, forward)
	}
}

func (h *Handler) active() bool {
	return h.opts.Settings().Mode != config.Off && len(h.opts.Node().Kubelet.Soft) > 0
}

func (h *Handler) observeStats(context.Context, []byte) func() {
	h.note((*Passes).CallBegins)
	return func() { h.note((*Passes).CallEnds) }
}

func (h *Handler) observeRemoval(context.Context, []byte) func() {
	h.note((*Passes).RemovalBegins)
	return func() { h.note((*Passes).RemovalEnds) }
}

func (h *Handler) note(event func(*Passes, time.Time)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	event(&h.passes, time.Now())
}

func (h *Handler) observeStop(ctx context.Context, raw []byte) func() {
	var r runtimeapi.StopContainerRequest
	if proto.Unmarshal(raw, &r) != nil || r.GetTimeout() <= 0 {
		return func() {}
	}
	grace := cri.Grace(&r)
	return h.track(ctx, r.GetContainerId(), func(*index.Container) (time.Duration, bool) { return grace, true })
}

func (h *Handler) observeExec(ctx context.Context, raw []byte) func() {
	var r runtimeapi.ExecSyncRequest
	if proto.Unmarshal(raw, &r) != nil || r.GetTimeout() != 0 {
		return func() {}
	}
	return h.track(ctx, r.GetContainerId(), func(c *index.Container) (time.Duration, bool) {
		// The hook runs out of the grace period, which no call has told yet.
		grace := c.Pod.Grace
		if most := h.opts.Node().Kubelet.MaxPodGrace; most > 0 {
			grace = min(grace, most)
		}
		return grace, c.IsPreStop(r.GetCmd()) && time.Since(c.Started) > postStartWindow
	})
}
