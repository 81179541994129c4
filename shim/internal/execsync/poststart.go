package execsync

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/rescue"
)

// kubelet does not act on a pod's deletion while it waits for the pod's postStart
// hook. Once that call has failed, it stops the container.

const deletionInterval = time.Second

var errGraceOver = status.Error(codes.Aborted, "criguard: the pod was deleted, and its grace period has ended before its postStart hook")

// untilGraceEnds returns a context that ends with errGraceOver if the call is the
// postStart hook of a deleted pod, when that pod's grace period does.
func (h *Handler) untilGraceEnds(ctx context.Context, c *call) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	rescue.Go(func() {
		for clock.Sleep(ctx, deletionInterval) {
			pod := h.opts.Pods.Pod(c.Container.Pod)
			if pod.IsPostStart(c.Container.Name, c.Key) && reached(time.Now(), pod.GraceEnds) && !h.opts.Control.Bypassed() {
				h.logger(c).Warn("failing the postStart hook of a deleted pod, as its grace period is over")
				cancel(errGraceOver)
			}
		}
	})
	return ctx, func() { cancel(nil) }
}
