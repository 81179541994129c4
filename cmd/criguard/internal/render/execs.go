package render

import (
	"fmt"
	"io"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

// discarded explains why a probe that hangs never fails.
const discarded = "kubelet's gate ExecProbeTimeout is off, so a timeout fails no probe; turn it on, or enforce with 'report: exit-code'"

// Execs writes the reply of ListExecs.
func Execs(w io.Writer, reply *criguardv1.ListExecsResponse) error {
	t := newTable(w)
	t.row("CONTAINER", "ID", "KIND", "MODE", "TIMEOUT", "ELAPSED", "COMMAND")
	for _, e := range reply.GetExecs() {
		t.row(place(e.GetPod(), e.GetContainer()), shortID(e.GetContainer()), word(e.GetKind(), "EXEC_KIND"), word(e.GetMode(), "MODE"),
			duration(e.GetTimeout()), duration(e.GetElapsed()), commandLine(e.GetProgram(), e.GetCommand()))
	}
	return t.Flush()
}

// Probes writes the reply of ListProbes.
func Probes(w io.Writer, reply *criguardv1.ListProbesResponse) error {
	t := newTable(w)
	t.row("CONTAINER", "ID", "MODE", "TIMEOUT", "PERIOD", "RUNS", "P50", "P99", "LONGEST", "TIMEOUTS", "FAILED IN A ROW", "IF ENFORCED", "SUGGESTED", "COMMAND")
	footnote := false
	for _, p := range reply.GetProbes() {
		failed, enforced := fmt.Sprint(p.GetFailuresInARow()), absent
		if p.GetMode() == criguardv1.Mode_MODE_AUDIT {
			enforced = fmt.Sprint(p.GetEnforcedFailuresInARow())
		}
		if p.GetKubeletDiscardsTimeouts() {
			if failed, footnote = failed+"*", true; enforced != absent {
				enforced += "*"
			}
		}
		t.row(place(p.GetPod(), p.GetContainer()), shortID(p.GetContainer()), word(p.GetMode(), "MODE"),
			duration(p.GetTimeout()), duration(p.GetPeriod()), fmt.Sprint(p.GetRuns()),
			span(p.GetP50()), span(p.GetP99()), span(p.GetLongest()), fmt.Sprint(p.GetTimeouts()),
			failed, enforced, timeoutSeconds(p.GetSuggestedTimeout()), commandLine(p.GetProgram(), p.GetCommand()))
	}
	if footnote {
		t.row("* " + discarded)
	}
	return t.Flush()
}

func span(s *criguardv1.Span) string {
	if s.GetAtLeast() {
		return ">" + duration(s.GetLength())
	}
	return duration(s.GetLength())
}

func timeoutSeconds(s *criguardv1.Span) string {
	switch seconds := s.GetLength().GetSeconds(); {
	case s == nil:
		return absent
	case s.GetAtLeast():
		return fmt.Sprintf("%d or more", seconds)
	default:
		return fmt.Sprint(seconds)
	}
}
