package execsync

import (
	"fmt"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/timeouts"
)

// This file has the events of probes. Their reasons are documented, and their
// messages stay the same from one run to the next, so that repeats merge.

func (c *call) event(reason, message string) {
	// A command that someone runs by hand is not the pod's business.
	if len(c.kinds) > 0 {
		c.opts.Pods.Event(c.container.Pod, c.container.Name, reason, message)
	}
}

func (c *call) timeoutEvent(err *timeouts.Error) {
	switch summary := err.Summary(); {
	case err.Reason() == timeouts.CannotRun:
		c.event("ExecProbeCannotRun", summary)
	case c.settings.Mode == config.Audit:
		c.event("ExecProbeWouldTimeOut", "criguard is in audit mode, and did nothing. Under enforcement: "+summary)
	case err.Held():
		c.event("ExecProbeTimeoutHeld", "criguard's short circuit keeps this from counting as a failure: "+summary)
	default:
		c.event("ExecProbeTimedOut", summary)
	}
}

func (c *call) delayEvent(cause DelayCause) {
	c.event("ExecProbeDelayed", fmt.Sprintf("criguard delays the probe %q, as %s", c.name, map[DelayCause]string{
		Unkillable:      "its last runs left processes that cannot be killed",
		StuckRuntime:    "the runtime is stuck on its last runs",
		LeakedProcesses: "its last runs left processes running",
		Zombies:         "its container has too many zombies",
	}[cause]))
}

func (b *circuit) openEvent() {
	b.pods.NodeEvent("ProbeShortCircuitOpen", "So many containers are timing out that criguard holds back the timeouts of liveness and start-up probes")
}
