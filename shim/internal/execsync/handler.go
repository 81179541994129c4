// Package execsync holds ExecSync calls to their deadlines, or notes what that
// would do, and keeps the record of both. exec.go has the life of one exec.
package execsync

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/proxy"
)

const (
	// lookupTimeout is how long a call waits for the index before it goes unguarded.
	lookupTimeout = 10 * time.Second
	// crowd is more execs in flight than healthy probes come to.
	crowd = 8
)

// Containers is an [index.Index].
type Containers interface {
	Lookup(ctx context.Context, id string) (*index.Container, error)
	Remember(id string)
	Has(id string) bool
	Runs(id string) bool
	Dead(ctx context.Context, id string) bool
}

// Pods is a [pods.View].
type Pods interface {
	Pod(index.Pod) *pods.Pod
	Event(pod index.Pod, container, reason, message string)
	NodeEvent(reason, message string)
}

// Runtime runs commands, and has those that an earlier criguard started.
type Runtime interface {
	process.Runner
	Orphans() []process.OrphanedExec
}

// Control is what the operator has set, and what the node allows.
type Control interface {
	// Settings returns those in force for a container. An exec keeps the ones that it arrived under.
	Settings(*index.Container) config.Settings
	Circuit() config.Circuit
	Bypassed() bool
	// CanTrace reports whether a clean kill is possible.
	CanTrace() bool
	// ForkTags returns the tags that prove the daemons of a container's later
	// execs, or nil if there are none.
	ForkTags(*index.Host) proctree.ForkTags
}

// Options configure a Handler.
type Options struct {
	Containers Containers
	Pods       Pods
	Runtime    Runtime
	Control    Control
	// Journal gets the probes in flight that the runtime runs.
	Journal *journal.Journal
	// Busy is called while execs crowd, or one is past its deadline.
	Busy func()
	// ShowArgs puts command arguments, which may hold secrets, in errors and logs.
	ShowArgs bool
	Log      *zap.Logger
}

// Handler answers ExecSync calls.
type Handler struct {
	opts     Options
	registry *registry
	history  *History
	kills    *killMetrics
	circuit  *circuit
	reclaim  reclaimer

	// background has the life of each exec, which can outlast its call.
	background *proxy.Background
	// stopping ends when Shutdown begins.
	stopping   context.Context
	stop       context.CancelFunc
	handedOver atomic.Bool
}

// New returns a handler. Shutdown frees it.
func New(opts Options) *Handler {
	h := &Handler{
		opts: opts, registry: newRegistry(), history: newHistory(), kills: newKillMetrics(),
		circuit: newCircuit(opts.Control.Circuit, opts.Pods, opts.Log), background: proxy.NewBackground(),
	}
	h.stopping, h.stop = context.WithCancel(context.Background())
	return h
}

// HandOver says that from now on a successor sends execs too.
func (h *Handler) HandOver() {
	h.handedOver.Store(true)
}

// Shutdown waits for the execs that have yet to reach their deadlines. When ctx
// ends it leaves them to the next criguard. No call may be in Handle, or enter it later.
func (h *Handler) Shutdown(ctx context.Context) {
	h.stop()
	h.background.Shutdown(ctx)
	h.reclaim.stop()
}

// Handle is a [proxy.Handler].
func (h *Handler) Handle(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	c := h.newCall(ctx, raw, forward)
	if c == nil {
		return forward(ctx, raw)
	}
	if c.kind != config.Hook || c.settings.Mode != config.Enforce {
		return h.serve(ctx, c)
	}
	ctx, cancel := c.untilGraceEnds(ctx)
	defer cancel()
	reply := h.serve(ctx, c)
	if reply.Err != nil && errors.Is(context.Cause(ctx), errGraceOver) {
		reply.Err = errGraceOver
	}
	return reply
}

func (h *Handler) serve(ctx context.Context, c *call) proxy.Reply {
	if err := h.circuit.arrive(c); err != nil {
		return proxy.Reply{Err: err}
	}
	if h.registry.begin(c) >= crowd {
		h.opts.Busy()
	}
	if c.timeout == 0 {
		return c.passThrough(ctx)
	}

	e := newExec(c)
	if c.settings.Mode == config.Audit {
		// The reply never waits for the auditor.
		e.auditor = &auditor{call: c}
		p := e.observe(ctx)
		h.background.Go(ctx, func(background context.Context) { e.run(background, ctx, p) })
		<-p.Done()
		return *c.forwarded
	}

	if err := c.awaitBackPressure(ctx); err != nil {
		c.abandon()
		return proxy.Reply{Err: status.FromContextError(err).Err()}
	}
	if h.opts.Control.Bypassed() {
		return c.passThrough(ctx)
	}
	// The caller's leaving ends nothing: the command runs to its deadline.
	h.background.Go(ctx, func(background context.Context) {
		if err := rescue.Run(func() { e.run(background, ctx, e.start(background, ctx)) }); err != nil {
			e.answer(func() proxy.Reply { c.abandon(); return proxy.Reply{Err: err} })
		}
	})
	select {
	case reply := <-e.replies:
		return reply
	case <-ctx.Done():
		return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
	}
}

// newCall returns nil for a call that is only to be forwarded. What is wrong with
// a request is for the runtime to say.
func (h *Handler) newCall(ctx context.Context, raw []byte, forward proxy.Forward) *call {
	c := &call{Handler: h, arrived: time.Now(), raw: raw, forward: forward}
	c.callerDeadline, _ = ctx.Deadline()
	if proto.Unmarshal(raw, &c.request) != nil {
		return nil
	}
	wait := lookupTimeout
	if !c.callerDeadline.IsZero() {
		wait = min(wait, time.Until(c.callerDeadline)/3)
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	var err error
	if c.container, err = h.opts.Containers.Lookup(ctx, c.request.GetContainerId()); err != nil {
		if c.request.GetTimeout() > 0 && !failsAnyway(err) {
			h.opts.Log.Warn("exec forwarded unguarded", zap.String("container", truncate(c.request.GetContainerId(), maxIDLength)), zap.Error(err))
		}
		return nil
	}
	if c.settings = h.opts.Control.Settings(c.container); c.settings.Mode == config.Off {
		return nil
	}
	if c.pod = h.opts.Pods.Pod(c.container.Pod); c.pod != nil {
		c.workload = c.pod.Workload
	}
	c.classify()
	if c.timeout > 0 {
		c.throttledBefore = c.throttledSoFar()
		c.findForkTags()
	}
	return c
}

// failsAnyway reports whether the cause of an error will fail the forwarded call too.
func failsAnyway(err error) bool {
	code := status.Code(err)
	return code == codes.NotFound || code == codes.Unavailable || errors.Is(err, index.ErrNotRunning) || errors.Is(err, context.Canceled)
}
