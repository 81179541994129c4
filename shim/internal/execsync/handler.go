// Package execsync holds ExecSync calls to their deadlines, or notes what that
// would do, and keeps the record of both.
package execsync

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// lookupPatience is how long a call waits for the index before it goes unguarded.
const lookupPatience = time.Second

// crowd is more execs in flight than healthy probes come to.
const crowd = 8

// Options configure a Handler.
type Options struct {
	Index   *index.Index
	Watcher execwatch.Watcher
	// Settings returns those in force for a container. An exec keeps the ones
	// that it arrived under.
	Settings func(*index.Container) config.Settings
	// Circuit returns the settings of the short circuit.
	Circuit func() config.Circuit
	// Journal gets the probes in flight.
	Journal *journal.Journal
	// Busy is called while execs crowd, or one nears its deadline.
	Busy func()
	// Bypassed reports whether the execs in flight are to be left to the runtime.
	Bypassed func() bool
	// CanTrace reports whether a clean kill is possible.
	CanTrace func() bool
	// Tagger proves daemons, while it is loaded.
	Tagger *forktag.Tagger
	// ShowArgs puts command arguments, which may hold secrets, in errors and logs.
	ShowArgs bool
	Log      *zap.Logger
}

// Handler answers ExecSync calls.
type Handler struct {
	opts    Options
	tally   *tally
	history *History
	remains *remains
	circuit *circuit

	// background has the supervisors and auditors.
	background *proxy.Background
	handedOver atomic.Bool
}

// New returns a handler. Shutdown frees it.
func New(opts Options) *Handler {
	return &Handler{
		opts: opts, tally: newTally(), history: newHistory(), remains: newRemains(),
		circuit: newCircuit(opts.Circuit, opts.Log), background: proxy.NewBackground(),
	}
}

// HandOver says that from now on a successor sends execs too.
func (h *Handler) HandOver() {
	h.handedOver.Store(true)
}

// Shutdown waits for the execs that are still supervised, and abandons them to
// the runtime when ctx ends. No call may be in Handle, or enter it later.
func (h *Handler) Shutdown(ctx context.Context) {
	h.background.Shutdown(ctx)
}

// Handle is a [proxy.Handler].
func (h *Handler) Handle(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	r := h.begin(ctx, raw)
	if r == nil {
		return forward(ctx, raw)
	}
	if err := h.circuit.arrive(r); err != nil {
		return proxy.Reply{Err: err}
	}
	if h.tally.begin(r) >= crowd {
		h.opts.Busy()
	}
	enforced := r.limit > 0 && r.settings.Mode == config.Enforce
	seconds := r.message.GetTimeout()
	if enforced {
		seconds = int64((r.limit + time.Second - 1) / time.Second)
	}

	call, err := h.opts.Watcher.Admit(ctx, execwatch.Request{Container: r.container, Timeout: seconds, Guarded: enforced, Note: r.note()})
	switch {
	case err != nil && ctx.Err() != nil:
		return r.pass(time.Now(), proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}, execwatch.Times{})
	case err != nil:
		h.warnUnguarded(&r.message, err)
		// The runtime's own timer can still hold it to the settings.
		if seconds != r.message.GetTimeout() {
			raw = withTimeout(raw, seconds)
		}
		return r.unwatched(forward(ctx, raw), enforced)
	case enforced:
		return h.guard(ctx, r, call, withTimeout(raw, call.Timeout()), forward)
	case r.limit > 0:
		return h.audit(ctx, r, call, raw, forward)
	default:
		reply := forward(ctx, raw)
		defer call.Done(reply.Err != nil)
		return r.pass(time.Now(), reply, call.Times())
	}
}

// begin returns nil for a call that is only to be forwarded. What is wrong with
// a request is for the runtime to say.
func (h *Handler) begin(ctx context.Context, raw []byte) *request {
	r := &request{Handler: h, arrived: time.Now()}
	r.callerDeadline, _ = ctx.Deadline()
	if proto.Unmarshal(raw, &r.message) != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	var err error
	if r.container, err = h.opts.Index.Lookup(ctx, r.message.GetContainerId()); err != nil {
		h.warnUnguarded(&r.message, err)
		return nil
	}
	if r.settings = h.opts.Settings(r.container); r.settings.Mode == config.Off {
		return nil
	}
	r.classify()
	r.hash = h.tally.hash(r)
	if r.limit > 0 {
		r.throttledBefore = r.throttledSoFar()
		if host := r.container.Host; host != nil && r.settings.Daemons == config.KillDaemons {
			// It fails if the container has stopped, and then so does the exec.
			_ = h.opts.Tagger.AddRuntime(host.Monitor)
		}
	}
	return r
}

// warnUnguarded is silent about what will fail the exec too.
func (h *Handler) warnUnguarded(message *runtimeapi.ExecSyncRequest, err error) {
	code := status.Code(err)
	if message.GetTimeout() <= 0 || code == codes.NotFound || code == codes.Unavailable ||
		errors.Is(err, index.ErrNotRunning) || errors.Is(err, context.Canceled) {
		return
	}
	h.opts.Log.Warn("exec forwarded unguarded", zap.String("container", truncate(message.GetContainerId(), maxIDLength)), zap.Error(err))
}

// withTimeout overrides a request's timeout and leaves every other byte as it
// is: of two values for one field, protobuf takes the last.
func withTimeout(raw []byte, seconds int64) []byte {
	// A message with one number in it always encodes.
	override, _ := proto.Marshal(&runtimeapi.ExecSyncRequest{Timeout: seconds})
	return slices.Concat(raw, override)
}
