package render

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

// discarded explains why a probe that hangs never fails.
const discarded = "kubelet's gate ExecProbeTimeout is off, so a timeout fails no probe; turn it on, or enforce with 'report: exit-code'"

type probeColumn struct {
	head string
	// ofSpec is true if only the pod's spec can fill it.
	ofSpec bool
	cell   func(*criguardv1.Probe) string
}

var probeColumns = []probeColumn{
	{"CONTAINER", false, func(p *criguardv1.Probe) string { return place(p.GetPod(), p.GetContainer()) }},
	{"ID", false, func(p *criguardv1.Probe) string { return shortID(p.GetContainer()) }},
	{"WORKLOAD", true, func(p *criguardv1.Probe) string { return p.GetPod().GetWorkload() }},
	{"KIND", true, func(p *criguardv1.Probe) string { return ifInSpec(p, word(p.GetKind(), "PROBE_KIND")) }},
	{"VERDICT", true, func(p *criguardv1.Probe) string {
		return ifInSpec(p, strings.ReplaceAll(word(p.GetVerdict(), "VERDICT"), "-", " "))
	}},
	{"MODE", false, func(p *criguardv1.Probe) string { return word(p.GetMode(), "MODE") }},
	{"TIMEOUT", false, func(p *criguardv1.Probe) string { return duration(p.GetTimeout()) }},
	{"PERIOD", false, func(p *criguardv1.Probe) string { return duration(p.GetPeriod()) }},
	{"THRESHOLD", true, func(p *criguardv1.Probe) string { return ifInSpec(p, fmt.Sprint(p.GetFailureThreshold())) }},
	{"RUNS", false, func(p *criguardv1.Probe) string { return fmt.Sprint(p.GetRuns()) }},
	{"P50", false, func(p *criguardv1.Probe) string { return span(p.GetP50()) }},
	{"P99", false, func(p *criguardv1.Probe) string { return span(p.GetP99()) }},
	{"LONGEST", false, func(p *criguardv1.Probe) string { return span(p.GetLongest()) }},
	{"NON-ZERO", false, func(p *criguardv1.Probe) string { return fmt.Sprint(p.GetFailures()) }},
	{"TIMEOUTS", false, func(p *criguardv1.Probe) string { return fmt.Sprint(p.GetTimeouts()) }},
	{"FAILED IN A ROW", false, func(p *criguardv1.Probe) string { return inARow(p, p.GetFailuresInARow()) }},
	{"IF ENFORCED", false, func(p *criguardv1.Probe) string {
		if p.GetMode() != criguardv1.Mode_MODE_AUDIT {
			return absent
		}
		return inARow(p, p.GetEnforcedFailuresInARow())
	}},
	{"SUGGESTED", false, func(p *criguardv1.Probe) string {
		if p.GetSuggestedTimeout() == nil {
			return absent
		}
		return fmt.Sprint(p.GetSuggestedTimeout().GetLength().GetSeconds())
	}},
	{"RUNNER", false, (*criguardv1.Probe).GetRunner},
	{"START CPU", false, func(p *criguardv1.Probe) string {
		if p.GetStartCores() == 0 {
			return absent
		}
		return fmt.Sprintf("~%.2gm", 1000*p.GetStartCores())
	}},
	{"COMMAND", false, func(p *criguardv1.Probe) string { return commandLine(p.GetName(), p.GetCommand()) }},
	{"NOTE", false, note},
}

// Probes writes the reply of ListProbes.
func Probes(w io.Writer, reply *criguardv1.ListProbesResponse) error {
	probes := reply.GetProbes()
	specs := slices.ContainsFunc(probes, func(p *criguardv1.Probe) bool { return p.GetPod().GetWorkload() != "" })
	t := newTable(w)
	row := func(cell func(probeColumn) string) {
		var cells []string
		for _, column := range probeColumns {
			if specs || !column.ofSpec {
				cells = append(cells, cmp.Or(cell(column), absent))
			}
		}
		t.row(cells...)
	}
	row(func(c probeColumn) string { return c.head })
	for _, p := range probes {
		row(func(c probeColumn) string { return c.cell(p) })
	}
	if slices.ContainsFunc(probes, (*criguardv1.Probe).GetKubeletDiscardsTimeouts) {
		t.row("* " + discarded)
	}
	return t.Flush()
}

func ifInSpec(p *criguardv1.Probe, text string) string {
	if p.GetKind() == criguardv1.ProbeKind_PROBE_KIND_UNSPECIFIED {
		return absent
	}
	return text
}

func inARow(p *criguardv1.Probe, n uint32) string {
	if p.GetKubeletDiscardsTimeouts() {
		return fmt.Sprint(n, "*")
	}
	return fmt.Sprint(n)
}

func note(p *criguardv1.Probe) string {
	var notes []string
	switch {
	case p.GetProgramMissing():
		notes = append(notes, "program not found: "+p.GetProgram())
	case p.GetHungIn() != "":
		notes = append(notes, "hung in "+p.GetHungIn())
	case p.GetTimeouts() > 0 && p.GetLongest().GetAtLeast():
		notes = append(notes, "hung")
	}
	if why := p.GetRunnerRefusalText(); why != "" {
		notes = append(notes, "no resident runner: "+why)
	}
	if p.GetThresholdReached() {
		notes = append(notes, "has reached its threshold")
	}
	return strings.Join(notes, "; ")
}

func span(s *criguardv1.Span) string {
	if s.GetAtLeast() {
		return ">" + duration(s.GetLength())
	}
	return duration(s.GetLength())
}
