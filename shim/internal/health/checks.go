package health

import (
	"fmt"
	"strings"
	"time"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/proc"
)

// connectTimeout is how long a kubelet may take to connect, after its start or ours.
const connectTimeout = 30 * time.Second

// minUnprobed is how many pods must be without a probe that starts, for the node to be blamed.
const minUnprobed = 3

// maxLine is how much of a message node-problem-detector keeps, in bytes.
const maxLine = 79

// Result is what a check finds.
type Result int

// Unknown means that the check could not tell.
const (
	Unknown Result = iota
	OK
	Problem
)

// Check is the answer to `criguard health NAME`.
type Check struct {
	Name    string
	Result  Result
	Message string
}

// Checks returns the outcome of each. None calls the runtime.
func (h *Handler) Checks() []Check {
	lease := h.Lease()
	var checks []Check
	for _, c := range []struct {
		name string
		run  func() (Result, string)
	}{
		{"runtime", func() (Result, string) { return responsive(lease) }},
		{"stuck", func() (Result, string) { return h.stuck(lease) }},
		{"unkillable", h.unkillable},
		{"short-circuit", h.circuit},
		{"proxy", h.proxy},
	} {
		result, message := c.run()
		checks = append(checks, Check{Name: c.name, Result: result, Message: message})
	}
	return checks
}

func responsive(lease LeaseStatus) (Result, string) {
	switch {
	case lease.Lapsed:
		return Problem, "the runtime is unresponsive: " + lease.Failure.Error()
	case lease.Renewed.IsZero():
		return Unknown, "the runtime has yet to pass a check"
	default:
		return OK, "the runtime answers"
	}
}

// stuck waits as long as the lease lasts.
func (h *Handler) stuck(lease LeaseStatus) (Result, string) {
	timeout := lease.Terms.LeaseDuration
	spared, stalled := h.opts.Stops.Spared(), h.opts.Stops.Stalled()
	containers, unprobed := h.opts.Probes.Unstarted(timeout), h.opts.Probes.Unprobed(timeout)
	switch {
	case lease.Lapsed:
		return Unknown, "the whole runtime is unresponsive"
	case len(spared) > 0:
		return Problem, naming("a stuck shim keeps ", spared, " from stopping")
	case len(stalled) > 0:
		return Problem, naming("nothing can stop ", stalled, "")
	case len(unprobed) >= minUnprobed:
		return Problem, naming("every probe errors in ", unprobed, "")
	case len(containers) > 0:
		return Problem, naming("no exec starts in ", containers, "")
	case h.opts.StatsStalled() >= timeout:
		if silent := h.silent.list(silentAfter(timeout)); len(silent) > 0 && len(silent) < maxSilent {
			return Problem, naming("no stats come from ", silent, "")
		}
		return Problem, "the runtime gives no stats, as when a shim is stuck; see criguard doctor"
	default:
		return OK, "no shim or exec start is known to be stuck"
	}
}

// naming puts the first of names in a sentence. `criguard health` cuts a line at
// maxLine, so a name that would not fit loses its middle: its end tells replicas apart.
func naming(before string, names []string, after string) string {
	const gap = "..."
	name := names[0]
	if room := maxLine - len(before); len(name) > room {
		head := (room - len(gap)) / 2
		name = strings.ToValidUTF8(name[:head]+gap+name[len(name)-(room-len(gap)-head):], "")
	}
	return fmt.Sprintf("%s%s%s (1 of %d)", before, name, after, len(names))
}

func (h *Handler) unkillable() (Result, string) {
	if n, oldest := h.opts.Unkillable(); n > 0 {
		return Problem, fmt.Sprintf("%d process(es) outlived SIGKILL, such as %s", n, oldest)
	}
	return OK, "no process has outlived its kill"
}

func (h *Handler) circuit() (Result, string) {
	c := h.opts.Circuit()
	switch {
	case !c.Opened.IsZero():
		return Problem, fmt.Sprintf("the short circuit is open: %d of %d probed containers are timing out", c.TimingOut, c.Probed)
	case c.MaxUnhealthy == nil:
		return OK, "no short circuit is in force"
	default:
		return OK, "the short circuit is closed"
	}
}

func (h *Handler) proxy() (Result, string) {
	settings := h.opts.Kubelet()
	kubelet, err := proc.Read(settings.PID)
	runs := err == nil && !kubelet.Exited && kubelet.Name == "kubelet"
	if path, _ := cri.SocketPath(settings.RuntimeEndpoint); runs && !cri.SameSocket(path, h.opts.Socket) {
		return Problem, "kubelet bypasses criguard: it uses " + settings.RuntimeEndpoint
	}
	for _, caller := range h.opts.Callers() {
		// k3s has its kubelet built in.
		if caller.Name == "kubelet" || strings.HasPrefix(caller.Name, "k3s") {
			return OK, "kubelet's calls pass through criguard"
		}
	}
	switch {
	case !runs:
		return Unknown, "no kubelet is known to run"
	case time.Since(h.started) > connectTimeout && kubelet.Start.Until() < -connectTimeout:
		return Problem, "kubelet bypasses criguard: it has not connected, and may need a restart"
	default:
		return Unknown, "kubelet has yet to connect"
	}
}
