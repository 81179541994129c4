package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/criguard/criguard/runtime/kubelet"
)

// renewalsPerLease is fixed in kubelet.
const renewalsPerLease = 4

func (e *exam) checkHeartbeat(_ context.Context, k *kubelet.Settings) []Finding {
	grace, interval := e.NodeMonitorGrace, k.LeaseDuration/renewalsPerLease
	if grace == 0 {
		return skipped("pass kube-controller-manager's --node-monitor-grace-period, which a node cannot see")
	}
	// The silence when one renewal is missed, and when two are.
	one, two := 2*interval, 3*interval
	described := fmt.Sprintf("kubelet renews its lease every %s, and the grace period is %s", interval, grace)
	fix := fmt.Sprintf("Raise --node-monitor-grace-period to %s or more", two)
	if lease := grace * renewalsPerLease / 3 / time.Second; lease > 0 {
		fix += fmt.Sprintf(", or lower nodeLeaseDurationSeconds to %d or less", lease)
	}
	switch {
	case one > grace:
		return failure(described+": one missed renewal makes the node NotReady", fix+".")
	case two > grace:
		return warning(described+": two missed renewals make the node NotReady", fix+".")
	default:
		return ok(described)
	}
}
