// Package health holds the lease on the runtime's health, and sums up the
// node's for `criguard health`.
package health

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
)

// maxSleep is how soon new terms are taken up, and a lapse is logged.
const maxSleep = time.Second

// Probes is a [probes.Recorder].
type Probes interface {
	Unstarted(time.Duration) (containers []string)
	Unprobed(time.Duration) (pods []string)
}

// Stops names the pods that cannot finish a stop.
type Stops interface {
	// Spared returns those whose shim is unresponsive, and Stalled the others.
	Spared() []string
	Stalled() []string
}

// Options configure a Handler.
type Options struct {
	Runtime runtimeapi.RuntimeServiceClient
	// Settings returns those in force.
	Settings func() config.Health
	// Kubelet returns its settings, which are zero where they are unknown.
	Kubelet func() *kubelet.Settings
	// Socket is the proxy's, and Callers returns who has connected to it.
	Socket  string
	Callers func() []proc.Process
	// StatsStalled returns for how long a stats call has been overdue, or zero.
	StatsStalled func() time.Duration
	Probes       Probes
	Stops        Stops
	// Unkillable returns how many processes have outlived SIGKILL, and names the oldest.
	Unkillable func() (n int, oldest string)
	Circuit    func() breaker.Status
	// Problem is told why the settings are refused, or nil.
	Problem func(error)
	Log     *zap.Logger
}

// Handler is safe for concurrent use.
type Handler struct {
	opts    Options
	started time.Time
	silent  *silentPods

	mu    sync.Mutex
	lease *lease
	// lapsed is what was last logged.
	lapsed bool
}

// New returns a handler. Run and FindSilentPods must follow.
func New(opts Options) *Handler {
	return &Handler{opts: opts, started: time.Now(), silent: &silentPods{runtime: opts.Runtime, open: map[string]statsCall{}}, lease: newLease(time.Now())}
}

func (h *Handler) terms() config.Health {
	k := h.opts.Kubelet()
	terms, err := h.opts.Settings().Terms(k.LeaseDuration, k.StatusFrequency)
	h.opts.Problem(err)
	return terms
}

// Run sends the checks until ctx ends.
func (h *Handler) Run(ctx context.Context) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for {
		terms, now := h.terms(), time.Now()
		send, next := h.step(now, terms)
		if send {
			checks.Go(rescue.Func(func() {
				if err := h.check(ctx, checkTimeout(terms)); ctx.Err() == nil {
					h.finish(now, err)
				}
			}))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(time.Until(next), maxSleep)):
		}
	}
}

// step reports whether to send a check now, and when the next may be due.
func (h *Handler) step(now time.Time, terms config.Health) (send bool, next time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if lapsed := h.lease.Lapsed(now, terms); lapsed != h.lapsed {
		if h.lapsed = lapsed; lapsed {
			h.opts.Log.Error("the runtime's health lease has lapsed", zap.Duration("duration", terms.LeaseDuration), zap.Error(h.lease.Failure()))
		} else {
			h.opts.Log.Info("the runtime's health lease is renewed")
		}
	}
	if send = !now.Before(h.lease.Due(terms)); send {
		h.lease.Send(now)
	}
	return send, h.lease.Due(terms)
}

func (h *Handler) finish(sent time.Time, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lease.Finish(sent, time.Now(), err)
}

// check makes the two calls that kubelet needs to stay Ready. Neither reaches a shim.
func (h *Handler) check(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	failed := func(call string, err error) error {
		if deadline, _ := ctx.Deadline(); !time.Now().Before(deadline) {
			return fmt.Errorf("no answer to %s in %s", call, timeout)
		}
		return fmt.Errorf("%s: %s: %s", call, status.Code(err), status.Convert(err).Message())
	}
	reply, err := h.opts.Runtime.Status(ctx, &runtimeapi.StatusRequest{})
	if err != nil {
		return failed("Status", err)
	}
	for _, c := range reply.GetStatus().GetConditions() {
		if c.GetType() == runtimeapi.RuntimeReady && !c.GetStatus() {
			return fmt.Errorf("it is not ready: %s: %s", c.GetReason(), c.GetMessage())
		}
	}
	// The runtime goes through all that it has, and we decode next to nothing.
	if _, err := h.opts.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_CREATED},
	}}); err != nil {
		return failed("ListContainers", err)
	}
	return nil
}

// LeaseStatus is the lease at one moment.
type LeaseStatus struct {
	Terms config.Health
	// Renewed is zero if no check has passed.
	Renewed time.Time
	Lapsed  bool
	// Failure is why a check has failed since the renewal, or nil.
	Failure error
}

// Lease describes the lease now.
func (h *Handler) Lease() LeaseStatus {
	terms := h.terms()
	h.mu.Lock()
	defer h.mu.Unlock()
	return LeaseStatus{Terms: terms, Renewed: h.lease.Renewed(), Lapsed: h.lease.Lapsed(time.Now(), terms), Failure: h.lease.Failure()}
}
