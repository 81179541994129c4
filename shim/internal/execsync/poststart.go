package execsync

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/rescue"
)

// kubelet does not act on a pod's deletion while it waits for the pod's postStart
// hook. Once that call has failed, it stops the container.

const deletionInterval = time.Second

var errGraceOver = status.Error(codes.Aborted, "criguard: the pod was deleted, and its grace period has ended before its postStart hook")

// untilGraceEnds returns a context that ends with errGraceOver if the call is the
// postStart hook of a deleted pod, when that pod's grace period does.
func (c *call) untilGraceEnds(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	rescue.Go(func() {
		for pause(ctx, deletionInterval) {
			pod := c.opts.Pods.Pod(c.container.Pod)
			if pod.IsPostStart(c.container.Name, c.key) && reached(time.Now(), pod.GraceEnds) && !c.opts.Control.Bypassed() {
				c.logger().Warn("failing the postStart hook of a deleted pod, as its grace period is over")
				cancel(errGraceOver)
			}
		}
	})
	return ctx, func() { cancel(nil) }
}
