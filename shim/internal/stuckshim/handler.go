// Package stuckshim sees a stop through when the pod's containerd shim does not
// answer: the container's stop signal, its grace period, the kill, and then the
// shim's own end, upon which containerd cleans up. Only the runtime reports a success.
package stuckshim

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// watchAfter is how long a stop is only forwarded. containerd fails one after 2 s if the shim is stuck.
const watchAfter = time.Second

// Shim is one pod's. [containerd.Shim] describes the methods.
type Shim interface {
	PID() int
	Ping(context.Context)
	CouldAnswer(context.Context) bool
	IgnoresState(context.Context) bool
	AnswersFor(context.Context, *index.Container) bool
	Exited(*index.Container) bool
	Signal(context.Context, *index.Container) error
	KillContainer(context.Context, *index.Container) error
	Kill(ctx context.Context, containerIDs []string) error
}

// Options configure a Handler.
type Options struct {
	Runtime runtimeapi.RuntimeServiceClient
	Index   *index.Index
	// FindShim returns a pod's. The container is nil if none of the pod's runs.
	FindShim func(podID string, c *index.Container) (Shim, error)
	// Mode returns the one in force for a container, which is off under the bypass.
	Mode func(*index.Container) config.Mode
	// BlamedForShim reports whether kubelet is known to be restarting a container
	// only because its probes do not start.
	BlamedForShim func(*index.Container) bool
	// Event writes one about a pod, or a container of it.
	Event func(pod index.Pod, container, reason, message string)
	Log   *zap.Logger
}

// Handler is safe for concurrent use.
type Handler struct {
	opts Options
	// background has the watches, which outlive their calls while a shim is silent.
	background *proxy.Background

	mu sync.Mutex
	// requests are those in flight, and watches are by the pod's id.
	requests map[*request]struct{}
	watches  map[string]*watch
	latest   []Act
	counts   map[Kind]uint64
}

// New returns a handler. Run must follow.
func New(opts Options) *Handler {
	return &Handler{opts: opts, background: proxy.NewBackground(), requests: map[*request]struct{}{}, watches: map[string]*watch{}, counts: map[Kind]uint64{}}
}

// Run ends the watches when ctx ends. No call may be in a handler by then.
func (h *Handler) Run(ctx context.Context) {
	<-ctx.Done()
	h.background.Shutdown(ctx)
}

// outcome is how a call is to get its reply.
type outcome int

const (
	// passOn leaves the call to the runtime, whose reply it gets.
	passOn outcome = iota
	// repeat sends the request again, as the shim is back. After a failed stop
	// kubelet sends StopPodSandbox, which would now kill without any grace period.
	repeat
	// conclude asks the runtime to stop what has been stopped, for its reply.
	conclude
	// fail does not wait for the runtime. containerd 1.6 would keep the call, and with it
	// kubelet's worker for the pod, for 2 minutes, in which the pod could not be deleted.
	fail
)

// request is a StopContainer or StopPodSandbox in flight.
type request struct {
	// id is the request's, of a container unless ofPod is set.
	id      string
	ofPod   bool
	arrived time.Time
	// grace is the request's timeout in nanoseconds, or less after Shorten.
	grace atomic.Int64
}

// call is one try at a request.
type call struct {
	*request
	// failed is set once the runtime has failed the call, and left is closed when the try is over or the caller has gone.
	failed atomic.Bool
	left   <-chan struct{}
	// watch is nil until one has taken the call up.
	watch   atomic.Pointer[watch]
	outcome chan outcome
}

// decide does nothing after the first time.
func (c *call) decide(o outcome) {
	select {
	case c.outcome <- o:
	default:
	}
}

func (c *call) over() bool {
	select {
	case <-c.left:
		return true
	default:
		return false
	}
}

// StopContainer is a [proxy.Handler].
func (h *Handler) StopContainer(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var r runtimeapi.StopContainerRequest
	if proto.Unmarshal(raw, &r) != nil {
		return forward(ctx, raw)
	}
	request := &request{id: r.GetContainerId()}
	request.grace.Store(int64(max(cri.Grace(&r), 0)))
	// With no timeout the runtime sends no second stop signal.
	r.Timeout = 0
	final, err := proto.Marshal(&r)
	if err != nil {
		return forward(ctx, raw)
	}
	return h.handle(ctx, request, raw, final, forward)
}

// StopPodSandbox is a [proxy.Handler]. It is all that kubelet sends for a pod in which no container runs.
func (h *Handler) StopPodSandbox(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var r runtimeapi.StopPodSandboxRequest
	if proto.Unmarshal(raw, &r) != nil || r.GetPodSandboxId() == "" {
		return forward(ctx, raw)
	}
	h.mu.Lock()
	if w := h.watches[r.GetPodSandboxId()]; w != nil {
		w.terminating.Store(true)
	}
	h.mu.Unlock()
	return h.handle(ctx, &request{id: r.GetPodSandboxId(), ofPod: true}, raw, raw, forward)
}

func (h *Handler) handle(ctx context.Context, r *request, raw, final []byte, forward proxy.Forward) proxy.Reply {
	r.arrived = time.Now()
	defer h.register(r)()
	for {
		switch reply, o := h.try(ctx, r, raw, forward); o {
		case passOn:
			return reply
		case conclude:
			return forward(ctx, final)
		case fail:
			return proxy.Reply{Err: status.Error(codes.DeadlineExceeded, "criguard: the pod's shim is unresponsive, and still runs; criguard status says why")}
		case repeat:
		}
	}
}

// try forwards a request, and withholds the runtime's error until the watch on the shim has decided. Only passOn comes with a reply.
func (h *Handler) try(ctx context.Context, r *request, raw []byte, forward proxy.Forward) (proxy.Reply, outcome) {
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	c := &call{request: r, left: ctx.Done(), outcome: make(chan outcome, 1)}
	replies := make(chan proxy.Reply, 1)
	go func() {
		var reply proxy.Reply
		if err := rescue.Run(func() { reply = forward(ctx, raw) }); err != nil {
			reply.Err = err
		}
		replies <- reply
	}()
	select {
	case reply := <-replies:
		return reply, passOn
	case <-time.After(watchAfter):
		h.background.Go(ctx, func(ctx context.Context) { h.enlist(ctx, c) })
	}

	select {
	case o := <-c.outcome:
		if o == passOn {
			return <-replies, o
		}
		return proxy.Reply{}, o
	case reply := <-replies:
		if reply.Err == nil {
			return reply, passOn
		}
		c.failed.Store(true)
		c.watch.Load().wake()
		select {
		case o := <-c.outcome:
			return reply, o
		case <-ctx.Done():
			return reply, passOn
		}
	}
}

func (h *Handler) register(r *request) (done func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.requests[r] = struct{}{}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.requests, r)
	}
}

// Shorten lowers the grace period of a container's stops in flight, as a second StopContainer would if the shim answered.
func (h *Handler) Shorten(containerID string, grace time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for r := range h.requests {
		if r.id == containerID {
			r.grace.Store(min(r.grace.Load(), int64(grace)))
		}
	}
}
