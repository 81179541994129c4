package execsync

import (
	"time"

	"go.uber.org/zap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts/verdict"
)

// request is one ExecSync call to a container that is known.
type request struct {
	*Handler
	arrived time.Time
	// callerDeadline is zero if the caller has none.
	callerDeadline time.Time

	message   runtimeapi.ExecSyncRequest
	container *index.Container
	settings  config.Settings

	kind config.Kind
	// asked is the request's own timeout, and limit the one that it is held to,
	// or would be. Either is zero if there is none that can be guarded.
	asked, limit time.Duration
	// hash stands for the command and asked.
	hash uint64
	// entry is nil unless the call is in the journal.
	entry *journal.Entry
	// throttledBefore is nil if it cannot be read.
	throttledBefore *time.Duration

	// probe is nil unless asked is set. It is under the tally's lock.
	probe *probe
	// sequence is that of its timeout, if it had one. It is under the history's lock.
	sequence uint64
}

// record notes how the call has ended.
func (r *request) record(answered time.Time, run probestats.Run) {
	r.tally.end(r, answered, run)
	r.circuit.finish(r, run)
}

func (r *request) classify() {
	switch seconds := r.message.GetTimeout(); {
	case seconds < 0 || seconds > execwatch.MaxTimeout:
		return
	case seconds > 0:
		r.asked = time.Duration(seconds) * time.Second
	case r.container.IsPreStop(r.message.GetCmd()):
		r.kind = config.PreStop
	default:
		r.kind = config.Hook
	}
	r.limit = r.settings.Limit(r.kind, r.asked)
}

// command returns nil unless arguments may be shown.
func (r *request) command() []string {
	if !r.opts.ShowArgs {
		return nil
	}
	return truncateAll(r.message.GetCmd(), maxCommandBytes)
}

func (r *request) limits() verdict.Limits {
	return verdict.Limits{Arrived: r.arrived, Timeout: r.limit, Allowance: r.settings.StartAllowance, CallerDeadline: r.callerDeadline}
}

// callerGaveUp reports whether a call that ended at the given time did so at
// the caller's own deadline, which may reach us as a cancellation.
func (r *request) callerGaveUp(ended time.Time) bool {
	return !r.callerDeadline.IsZero() && ended.After(r.callerDeadline.Add(-verdict.Grace))
}

func (r *request) throttledSoFar() *time.Duration {
	if r.container.Host == nil {
		return nil
	}
	return r.container.Host.Quotas.Throttled()
}

func (r *request) logger() *zap.Logger {
	c := r.container
	log := r.opts.Log.With(
		zap.String("namespace", c.Pod.Namespace),
		zap.String("pod", c.Pod.Name),
		zap.String("container", c.Name),
		zap.String("containerID", c.ID),
	)
	if name := program(r.message.GetCmd()); name != "" {
		return log.With(zap.String("program", name))
	}
	return log
}

func (r *request) warn(message string, err error) {
	if err != nil {
		r.logger().Warn(message, zap.Error(err))
	}
}
