package health

import (
	"fmt"
	"strings"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/proc"
)

// connectTimeout is how long a kubelet may take to connect, after its start or ours.
const connectTimeout = 30 * time.Second

const (
	fine    = criguardv1.CheckResult_CHECK_RESULT_OK
	problem = criguardv1.CheckResult_CHECK_RESULT_PROBLEM
	unknown = criguardv1.CheckResult_CHECK_RESULT_UNKNOWN
)

// Checks returns the outcome of each. None calls the runtime.
func (h *Handler) Checks() []*criguardv1.Check {
	lease := h.Lease()
	var checks []*criguardv1.Check
	for _, c := range []struct {
		name string
		run  func() (criguardv1.CheckResult, string)
	}{
		{"runtime", func() (criguardv1.CheckResult, string) { return responsive(lease) }},
		{"stuck", func() (criguardv1.CheckResult, string) { return h.stuck(lease) }},
		{"unkillable", h.unkillable},
		{"short-circuit", h.circuit},
		{"proxy", h.proxy},
	} {
		result, message := c.run()
		checks = append(checks, &criguardv1.Check{Name: c.name, Result: result, Message: strings.ToValidUTF8(message, "?")})
	}
	return checks
}

func responsive(lease *criguardv1.Lease) (criguardv1.CheckResult, string) {
	switch {
	case lease.GetLapsed():
		return problem, "the runtime is unresponsive: " + lease.GetFailure()
	case lease.GetRenewed() == nil:
		return unknown, "the runtime has yet to pass a check"
	default:
		return fine, "the runtime answers"
	}
}

// stuck is as patient as the lease.
func (h *Handler) stuck(lease *criguardv1.Lease) (criguardv1.CheckResult, string) {
	patience := lease.GetDuration().AsDuration()
	switch containers := h.opts.Unstarted(patience); {
	case lease.GetLapsed():
		return unknown, "the whole runtime is unresponsive"
	case len(containers) > 0:
		return problem, fmt.Sprintf("no exec starts in %s (1 of %d)", containers[0], len(containers))
	case h.opts.StatsStalled() >= patience:
		return problem, "the runtime gives no stats, as when a shim is stuck; see criguard doctor"
	default:
		return fine, "no shim or exec start is known to be stuck"
	}
}

func (h *Handler) unkillable() (criguardv1.CheckResult, string) {
	if n, oldest := h.opts.Unkillable(); n > 0 {
		return problem, fmt.Sprintf("%d process(es) outlived SIGKILL, such as %s", n, oldest)
	}
	return fine, "no process has outlived its kill"
}

func (h *Handler) circuit() (criguardv1.CheckResult, string) {
	c := h.opts.Circuit()
	switch {
	case !c.Opened.IsZero():
		return problem, fmt.Sprintf("the short circuit is open: %d of %d probed containers are timing out", c.TimingOut, c.Probed)
	case c.MaxUnhealthy == nil:
		return fine, "no short circuit is in force"
	default:
		return fine, "the short circuit is closed"
	}
}

func (h *Handler) proxy() (criguardv1.CheckResult, string) {
	settings := h.opts.Kubelet()
	kubelet, err := proc.Read(settings.PID)
	runs := err == nil && !kubelet.Exited && kubelet.Name == "kubelet"
	if path, _ := cri.SocketPath(settings.RuntimeEndpoint); runs && !cri.SameSocket(path, h.opts.Socket) {
		return problem, "kubelet bypasses criguard: it uses " + settings.RuntimeEndpoint
	}
	for _, caller := range h.opts.Callers() {
		// k3s has its kubelet built in.
		if caller.Name == "kubelet" || strings.HasPrefix(caller.Name, "k3s") {
			return fine, "kubelet's calls pass through criguard"
		}
	}
	switch {
	case !runs:
		return unknown, "no kubelet is known to run"
	case time.Since(h.started) > connectTimeout && kubelet.Start.Until() < -connectTimeout:
		return problem, "kubelet bypasses criguard: it has not connected, and may need a restart"
	default:
		return unknown, "kubelet has yet to connect"
	}
}
