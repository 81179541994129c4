package finish

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/stops"
)

// This file is about the stops of a pod whose shim answers.

const (
	// overtime is how long after a container's grace period the runtime has to end it.
	overtime = 10 * time.Second
	// noticeTime is how long the runtime then has to notice that criguard has.
	noticeTime = 5 * time.Second
)

// answered starts the silence anew.
func (w *watch) answered(ctx context.Context, prompt bool) {
	w.silence, w.spared = 0, ""
	for _, s := range w.stops {
		s.silence, s.heard = 0, true
		s.sawSilence = s.sawSilence || !prompt
		s.failureChecked = s.failed.Load()
		if prompt && s.cause == runtimes && (s.graceFrom.IsZero() || s.failureChecked) {
			w.checkSignal(ctx, s)
		}
	}
}

// checkSignal finds out whether the runtime has got its signal through to a container.
func (w *watch) checkSignal(ctx context.Context, s *stop) {
	if !w.opts.Node.IsContainerd() {
		// CRI-O tells nothing of its signal. It gives a sandbox's containers a grace period that is not in the call.
		if s.Kind == stops.OfContainer && !s.failureChecked && !w.opts.Control.Checkpointing() {
			s.graceFrom = time.Now()
		}
		return
	}
	if s.Kind == stops.OfContainer && !w.shim.AnswersFor(ctx, s.target) {
		return
	}
	refused := s.failureChecked && s.refused.Load() && !s.sawSilence
	code := status.Code(w.opts.Node.CheckSignal(ctx, s.target))
	// containerd takes NotFound to mean that the container is about to exit, and waits.
	unreachable := refused || code == codes.NotFound
	switch {
	case unreachable && len(s.running) == 0 && w.opts.Node.Alive(s.target):
		// containerd tries a container's stop signal only once, so even a stop that it has waited out may have had none.
		s.cause, s.waitedOut, s.graceFrom = Unreachable, !s.graceFrom.IsZero(), time.Time{}
	case !s.failureChecked && code != codes.DeadlineExceeded:
		s.graceFrom = time.Now()
	}
}

// advanceAnswering also goes on with a stop that was taken over while the shim was silent.
func (w *watch) advanceAnswering(ctx context.Context) {
	for _, s := range w.stops {
		if s.cause == runtimes && !s.graceFrom.IsZero() && s.PastGrace(s.graceFrom) >= overtime {
			s.cause = Overdue
		}
	}
	w.prune()
	w.step(ctx)
	w.release(func(s *stop) (outcome, bool) { return w.close(ctx, s) })
}

// close lets go of a stop that is done, once the runtime has noticed or has had the time to.
func (w *watch) close(ctx context.Context, s *stop) (outcome, bool) {
	if !s.done {
		return passOn, false
	}
	left := slices.DeleteFunc(s.all(), func(c *index.Container) bool { return w.hasEnded(ctx, c) })
	if len(left) > 0 && time.Since(s.doneAt) < noticeTime {
		return passOn, false
	}
	// The pause container is not to blame for one that the runtime has to stop before it.
	if len(left) > 1 && s.Kind == stops.OfSandbox {
		left = left[1:]
	}
	frozen := false
	for _, c := range left {
		obstacle := w.opts.Node.Obstacle(c)
		w.reportStall(c, obstacle)
		frozen = frozen || obstacle.Frozen
	}
	switch {
	case frozen:
		// If the whole pod is going, kubelet now says so with a StopPodSandbox.
		return fail, true
	case s.failed.Load():
		return conclude, true
	default:
		return passOn, true
	}
}

// thaw thaws the cgroup of a pod that is going. Any other may have been frozen on purpose.
func (w *watch) thaw(ctx context.Context) {
	var frozen *index.Container
	for _, s := range w.stops {
		if i := slices.IndexFunc(s.all(), w.opts.Node.PodFrozen); i >= 0 {
			frozen = s.all()[i]
		}
	}
	if frozen == nil || !w.isGoing() || w.opts.Control.Checkpointing() {
		return
	}
	pod, err := w.survey(ctx)
	kind := Kind{w.weakestMode(append(pod.running, w.stops[0].subjects...)), Thaw, FrozenPod}
	if err != nil || kind.Mode == config.Off || w.taken[kind] {
		return
	}
	w.taken[kind] = true
	if err := w.act(ctx, kind, frozen, w.shim.PID()); err != nil {
		w.logger().Error("cannot thaw a pod that is being stopped", zap.Error(err))
	}
}
