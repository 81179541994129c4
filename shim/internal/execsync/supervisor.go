package execsync

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts/verdict"
)

// absentCallerPatience stands in for the deadline of a caller that had none
// and has left. It is what kubelet allows.
const absentCallerPatience = 2 * time.Minute

// supervisor sees one guarded exec through, from forwarding to its end.
type supervisor struct {
	*request
	call   execwatch.Call
	limits verdict.Limits
	// gone is closed when the caller has left or has been answered.
	gone <-chan struct{}
	// bypassed is set once the exec has been left to the runtime.
	bypassed bool

	answers  chan proxy.Reply
	answered sync.Once

	upstream *upstream
	// holders is set at the first release. releasing is closed when the latest is over.
	holders   kill.Find
	releasing chan struct{}
}

// guard forwards the call under a supervisor, which the caller's leaving does
// not stop: containerd would kill the first process only, and CRI-O none.
func (h *Handler) guard(ctx context.Context, r *request, call execwatch.Call, raw []byte, forward proxy.Forward) proxy.Reply {
	s := &supervisor{request: r, call: call, limits: r.limits(), gone: ctx.Done(), answers: make(chan proxy.Reply, 1)}
	h.background.Go(ctx, func(ctx context.Context) {
		if err := rescue.Run(func() { s.run(ctx, raw, forward) }); err != nil {
			s.answer(func() proxy.Reply { s.abandon(); return proxy.Reply{Err: err} })
		}
	})
	select {
	case reply := <-s.answers:
		return reply
	case <-ctx.Done():
		return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
	}
}

func (s *supervisor) run(ctx context.Context, raw []byte, forward proxy.Forward) {
	if s.entry != nil {
		defer s.entry.Remove()
	}
	s.upstream = startUpstream(ctx, raw, forward)
	// After a panic the runtime's own timer still holds the exec to its backstop.
	if err := rescue.Run(func() { s.supervise(ctx) }); err != nil || s.bypassed {
		select {
		case <-s.upstream.done:
		case <-s.gone:
		}
	}
	s.upstream.close()

	reply := s.upstream.reply
	code := status.Code(reply.Err)
	var (
		last  execwatch.Sighting
		trail execwatch.Trail
	)
	if code == codes.Unavailable || code == codes.DeadlineExceeded {
		last, trail = s.call.Look(ctx), s.call.Trail()
	}
	times := s.call.Times()
	s.call.Done(reply.Err != nil)

	// Where the runtime's own timers fire first, the error still has our form.
	beforeBackstop := time.Since(s.arrived).Seconds() < float64(s.call.Timeout())
	switch {
	case s.opts.Bypassed():
		s.answer(func() proxy.Reply {
			s.abandon()
			return reply
		})
	case code == codes.DeadlineExceeded && (last.Phase == execwatch.Unseen || beforeBackstop):
		// containerd gives up on a stuck shim after 2 s.
		s.timeOut(finding{reason: criguardv1.Reason_REASON_NEVER_STARTED})
	case s.resultOf(reply) == probestats.TimedOut:
		s.timeOut(killedByRuntime())
	default:
		s.answer(func() proxy.Reply { return s.pass(s.upstream.answered, reply, times) })
	}
	switch {
	case code != codes.Unavailable:
	case last.Exec != nil:
		s.endStranded(ctx, last)
	case last.Phase == execwatch.Starting && trail.Key != "":
		s.recover(ctx, s.content(trail))
	}
}

// answer sends the caller its reply, unless it has one.
func (s *supervisor) answer(reply func() proxy.Reply) {
	s.answered.Do(func() {
		if err := rescue.Run(func() { s.answers <- reply() }); err != nil {
			s.abandon()
			s.answers <- proxy.Reply{Err: err}
		}
	})
}

func (s *supervisor) abandon() {
	s.record(time.Now(), probestats.Run{Result: probestats.Abandoned, Enforced: probestats.Abandoned})
}

// supervise returns when the runtime has replied, or its reply is of no more use.
func (s *supervisor) supervise(ctx context.Context) {
	for next := s.limits.FirstLook(); s.sleep(next); {
		seen := s.look(ctx, s.call)
		if s.upstream.replied() {
			return
		}
		step := s.limits.Next(time.Now(), phaseOf(seen), seen.Started)
		switch step.Action {
		case verdict.Wait:
		case verdict.Release:
			s.release(ctx, seen)
		case verdict.Kill:
			s.kill(ctx, seen)
			return
		case verdict.NeverStarted:
			s.timeOut(finding{reason: criguardv1.Reason_REASON_NEVER_STARTED})
			if seen.Phase == execwatch.Starting {
				s.endLateStart(ctx)
			}
			return
		case verdict.NoReply:
			s.timeOut(finding{reason: criguardv1.Reason_REASON_NO_REPLY, started: seen.Started})
			s.endWithheld(ctx, seen)
			return
		}
		next = step.Again
	}
}

// sleep reports false if the runtime replies before until, or the bypass is on by then.
func (s *supervisor) sleep(until time.Time) bool {
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	for gone := s.gone; ; gone = nil {
		select {
		case <-s.upstream.done:
			return false
		case <-timer.C:
			s.bypassed = s.opts.Bypassed()
			return !s.bypassed
		case <-gone:
			if s.limits.CallerDeadline.IsZero() {
				s.limits.CallerDeadline = time.Now().Add(s.limit + absentCallerPatience)
			}
		}
	}
}

func (s *supervisor) timeOut(f finding) {
	s.answer(func() proxy.Reply { return s.fail(f) })
}

func phaseOf(seen execwatch.Sighting) verdict.Phase {
	switch seen.Phase {
	case execwatch.Running:
		return verdict.Running
	case execwatch.Exited:
		return verdict.Exited
	default:
		return verdict.NotStarted
	}
}
