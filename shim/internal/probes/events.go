package probes

import (
	"fmt"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/timeouts"
)

// This file has the events of probes. Their reasons are documented, and their
// messages stay the same from one run to the next, so that repeats merge.

const notDelayed = criguardv1.DelayCause_DELAY_CAUSE_UNSPECIFIED

var delayReasons = map[criguardv1.DelayCause]string{
	criguardv1.DelayCause_DELAY_CAUSE_UNKILLABLE:       "its last runs left processes that cannot be killed",
	criguardv1.DelayCause_DELAY_CAUSE_STUCK_RUNTIME:    "the runtime is stuck on its last runs",
	criguardv1.DelayCause_DELAY_CAUSE_LEAKED_PROCESSES: "its last runs left processes running",
	criguardv1.DelayCause_DELAY_CAUSE_ZOMBIES:          "its container has too many zombies",
}

func (r *Recorder) event(e *Exec, reason, message string) {
	// A command that someone runs by hand is not the pod's business.
	if len(e.Kinds) > 0 {
		r.opts.Events.Event(e.Container.Pod, e.Container.Name, reason, message)
	}
}

func (r *Recorder) timeoutEvent(e *Exec, err *timeouts.Error) {
	switch summary := err.Summary(); {
	case err.Reason() == timeouts.CannotRun:
		r.event(e, "ExecProbeCannotRun", summary)
	case e.Mode == config.Audit:
		r.event(e, "ExecProbeWouldTimeOut", "criguard is in audit mode, and did nothing. Under enforcement: "+summary)
	case err.Held():
		r.event(e, "ExecProbeTimeoutHeld", "criguard's short circuit keeps this from counting as a failure: "+summary)
	default:
		r.event(e, "ExecProbeTimedOut", summary)
	}
}

// Delay notes that a call is under back-pressure, until resume is called.
func (r *Recorder) Delay(e *Exec, cause criguardv1.DelayCause) (resume func()) {
	r.mu.Lock()
	r.inFlight[e] = cause
	r.delays[cause]++
	r.mu.Unlock()
	r.logger(e).Warn("delaying a probe, as " + delayReasons[cause])
	r.event(e, "ExecProbeDelayed", fmt.Sprintf("criguard delays the probe %q, as %s", e.Command.Name, delayReasons[cause]))
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.inFlight[e] = notDelayed
	}
}
