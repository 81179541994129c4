package doctor

import (
	"context"

	"github.com/criguard/criguard/runtime/kubelet"
)

// probeGate is on by default, and cannot be turned off from probeGateLocked.
const (
	probeGate       = "ExecProbeTimeout"
	probeGateLocked = 35
)

func (e *exam) checkProbeGate(_ context.Context, k *kubelet.Settings) []Finding {
	// The check of the configuration reports the error.
	switch s, _ := e.settings(); {
	case k.Minor >= probeGateLocked || k.Enabled(probeGate, 0):
		return ok("kubelet counts a timeout as a failed probe")
	case s.exitCodes:
		return ok(probeGate + " is off, but criguard reports timeouts as exit codes")
	default:
		return failure(probeGate+" is off, so kubelet discards timeouts, and a probe that hangs never fails",
			"Turn that feature gate on, or have criguard enforce with 'report: exit-code' for every container.")
	}
}
