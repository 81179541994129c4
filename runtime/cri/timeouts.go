package cri

import (
	"math"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// RequestTimeout is kubelet's default runtimeRequestTimeout: how long it waits
// for a call, on top of any timeout in the request.
const RequestTimeout = 2 * time.Minute

// Grace returns a stop's timeout, capped so that it cannot overflow.
func Grace(r *runtimeapi.StopContainerRequest) time.Duration {
	return time.Duration(min(r.GetTimeout(), math.MaxInt32)) * time.Second
}
