// Package execsync holds ExecSync calls to their deadlines.
package execsync

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts/verdict"
)

// lookupPatience is how long a call waits for the index before it goes unguarded.
const lookupPatience = time.Second

// Options configure a Handler.
type Options struct {
	Index   *index.Index
	Watcher execwatch.Watcher
	// StartAllowance is how long past its timeout a command may take to start.
	// Nil waits for as long as the caller does.
	StartAllowance *time.Duration
	// ShowArgs puts command arguments, which may hold secrets, in errors and logs.
	ShowArgs bool
	Log      *zap.Logger
}

// Handler answers ExecSync calls.
type Handler struct {
	opts Options
	// abort ends the supervisors, which outlive their calls.
	aborted     context.Context
	abort       context.CancelFunc
	supervisors sync.WaitGroup
}

// New returns a handler. Shutdown frees it.
func New(opts Options) *Handler {
	h := &Handler{opts: opts}
	h.aborted, h.abort = context.WithCancel(context.Background())
	return h
}

// Shutdown waits for the execs that are still supervised, and abandons them to
// the runtime when ctx ends. No call may be in Handle, or enter it later.
func (h *Handler) Shutdown(ctx context.Context) {
	defer h.abort()
	defer context.AfterFunc(ctx, h.abort)()
	h.supervisors.Wait()
}

// Handle is a [proxy.Handler].
func (h *Handler) Handle(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	r := &request{arrived: time.Now(), opts: &h.opts}
	// What is wrong with a request is for the runtime to say.
	if proto.Unmarshal(raw, &r.message) != nil {
		return forward(ctx, raw)
	}
	seconds := r.message.GetTimeout()
	guarded := seconds > 0 && seconds <= execwatch.MaxTimeout
	if guarded {
		r.timeout = time.Duration(seconds) * time.Second
	}

	call, err := h.admit(ctx, r, guarded)
	switch {
	case ctx.Err() != nil && err != nil:
		return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
	case err != nil:
		if guarded && !runtimeRefuses(err) {
			h.opts.Log.Warn("exec forwarded unguarded", zap.String("container", truncate(r.message.GetContainerId(), maxIDLength)), zap.Error(err))
		}
		reply := forward(ctx, raw)
		if r.container != nil && r.conmonTimedOut(reply) {
			return r.timeoutReply(killedByRuntime())
		}
		return reply
	case !guarded:
		reply := forward(ctx, raw)
		call.Done(reply.Err != nil)
		return reply
	default:
		return h.guard(ctx, r, call, withTimeout(raw, call.Timeout()), forward)
	}
}

func (h *Handler) admit(ctx context.Context, r *request, guarded bool) (execwatch.Call, error) {
	lookup, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	var err error
	if r.container, err = h.opts.Index.Lookup(lookup, r.message.GetContainerId()); err != nil {
		return nil, err
	}
	return h.opts.Watcher.Admit(ctx, execwatch.Request{Container: r.container, Timeout: r.message.GetTimeout(), Guarded: guarded})
}

// runtimeRefuses reports whether a lookup failed for a reason that will fail
// the exec too.
func runtimeRefuses(err error) bool {
	code := status.Code(err)
	return errors.Is(err, index.ErrNotRunning) || code == codes.NotFound || code == codes.Unavailable
}

// guard forwards the call under a supervisor, which the caller's leaving does
// not stop: containerd would kill the first process only, and CRI-O none.
func (h *Handler) guard(ctx context.Context, r *request, call execwatch.Call, raw []byte, forward proxy.Forward) proxy.Reply {
	s := &supervisor{
		request: r,
		call:    call,
		limits:  verdict.Limits{Arrived: r.arrived, Timeout: r.timeout, Allowance: h.opts.StartAllowance},
		gone:    ctx.Done(),
		answers: make(chan proxy.Reply, 1),
	}
	s.limits.CallerDeadline, _ = ctx.Deadline()
	h.supervisors.Go(func() {
		ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(h.aborted, cancel)()
		s.run(ctx, raw, forward)
	})
	select {
	case reply := <-s.answers:
		return reply
	case <-ctx.Done():
		return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
	}
}

// withTimeout overrides a request's timeout and leaves every other byte as it
// is: of two values for one field, protobuf takes the last.
func withTimeout(raw []byte, seconds int64) []byte {
	// A message with one number in it always encodes.
	override, _ := proto.Marshal(&runtimeapi.ExecSyncRequest{Timeout: seconds})
	return slices.Concat(raw, override)
}
