// Package fleet is the command that sums up a cluster's probes, and what the chart's
// agents report of their nodes. Read gather.go first. It builds for any operating system.
package fleet

import "time"

// Each agent keeps its report in a Lease. Helm does not own those, so they
// outlast the chart, as criguard does on the nodes.
const (
	// ReportLabel is on such a Lease, whose holder is the node.
	ReportLabel = "criguard.io/report"
	// ReportAnnotation has the Report, as JSON.
	ReportAnnotation = "criguard.io/report.v1"
	// Heartbeat is how often a report is renewed if it has not changed.
	Heartbeat = 5 * time.Minute

	agentSelector = "app.kubernetes.io/name=criguard,app.kubernetes.io/component=agent"
)

// These stand in for criguard's mode where none runs.
const (
	// ModeObserve means that only the agent looks at the node.
	ModeObserve = "observe"
	// ModeNone means that criguard has yet to be installed, cannot be, or has been removed.
	ModeNone = "none"
	// ModeDown means that it is installed, and does not answer.
	ModeDown = "down"
	// ModeUnknown means that no agent has reported.
	ModeUnknown = "unknown"
)

// Report is one node's. Its text may come from a pod, and is not escaped.
type Report struct {
	Mode     string `json:"mode"`
	Bypassed bool   `json:"bypassed"`
	// Version is criguard's, or the agent's where none runs.
	Version  string   `json:"version"`
	Problems []string `json:"problems,omitempty"`
	Leaks    []Leak   `json:"leaks,omitempty"`
	// Forecasts are of the probes in mode audit.
	Forecasts []Forecast `json:"forecasts,omitempty"`
}

// Leak is a pod in which execs have left processes.
type Leak struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	Message   string `json:"message"`
}

// Forecast is what enforcement would change for one probe of a workload.
type Forecast struct {
	Namespace string `json:"namespace,omitempty"`
	Workload  string `json:"workload,omitempty"`
	Container string `json:"container"`
	// Kind is liveness, readiness or startup.
	Kind string `json:"kind"`
	// Verdict is would_restart, would_go_unready or no_change.
	Verdict string `json:"verdict"`
	// Containers is how many have that verdict.
	Containers int `json:"containers"`
}

// AddForecast counts f in with those that differ from it only in their count.
func AddForecast(all []Forecast, f Forecast) []Forecast {
	for i, other := range all {
		if other.Containers = f.Containers; other == f {
			all[i].Containers += f.Containers
			return all
		}
	}
	return append(all, f)
}
