package render

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/timeouts"
)

// Timeouts writes the reply of ListTimeouts.
func Timeouts(w io.Writer, reply *criguardv1.ListTimeoutsResponse) error {
	if len(reply.GetTimeouts()) == 0 {
		_, err := fmt.Fprintln(w, "No exec has timed out.")
		return err
	}
	for _, timeout := range reply.GetTimeouts() {
		if err := Timeout(w, timeout); err != nil {
			return err
		}
	}
	return nil
}

// Timeout writes one timeout, with its processes as a tree.
func Timeout(w io.Writer, timeout *criguardv1.Timeout) error {
	d := timeout.GetDetail()
	t := newTable(w)
	t.row(fmt.Sprintf("%s  %s (%s)  %s %s", timestamp(timeout.GetTime()),
		place(d.GetPod(), d.GetContainer()), shortID(d.GetContainer()),
		purpose(timeout), commandLine(d.GetName(), d.GetCommand())))
	t.row(fmt.Sprintf("  %s (timeout %s); %s; %s", cause(d), duration(d.GetTimeout()), throttling(d), outcome(timeout)))
	if delay := d.GetDelay(); delay != nil {
		t.row(fmt.Sprintf("  back-pressure delayed it by %s: %s", duration(delay.GetLength()), delayCause(delay.GetCause())))
	}

	processes := d.GetProcesses()
	if len(processes) > 0 {
		t.row("  PID", "STATE", "WAITING ON", "PROCESS")
	}
	shown := map[int32]bool{}
	var show func(p *criguardv1.Process, depth int)
	show = func(p *criguardv1.Process, depth int) {
		if shown[p.GetPid()] {
			return
		}
		shown[p.GetPid()] = true
		t.row(fmt.Sprint("  ", p.GetPid()), p.GetState(), waitingOn(p), strings.Repeat("  ", depth)+commandLine(p.GetProgram(), p.GetArgs()))
		for _, child := range processes {
			if child.GetParentPid() == p.GetPid() {
				show(child, depth+1)
			}
		}
	}
	for _, p := range processes {
		if !slices.ContainsFunc(processes, func(parent *criguardv1.Process) bool { return parent.GetPid() == p.GetParentPid() }) {
			show(p, 0)
		}
	}
	if more := int(d.GetProcessCount()) - len(shown); more > 0 {
		t.row(fmt.Sprintf("  and %d more", more))
	}
	t.row()
	return t.Flush()
}

// purpose is as in "liveness probe of Deployment/web:", as far as that is known.
func purpose(t *criguardv1.Timeout) string {
	var kinds []string
	for _, kind := range t.GetDetail().GetProbeKinds() {
		kinds = append(kinds, word(kind, "PROBE_KIND"))
	}
	if len(kinds) == 0 {
		return word(t.GetKind(), "EXEC_KIND")
	}
	return fmt.Sprintf("%s probe of %s:", strings.Join(kinds, " or "), t.GetDetail().GetPod().GetWorkload())
}

func cause(d *criguardv1.ExecTimeout) string {
	switch d.GetReason() {
	case criguardv1.Reason_REASON_NEVER_STARTED:
		return "had not started after " + duration(d.GetElapsed())
	case criguardv1.Reason_REASON_NO_REPLY:
		return "exited, but the runtime had given no result after " + duration(d.GetElapsed())
	case criguardv1.Reason_REASON_CANNOT_RUN:
		if d.GetProgramMissing() {
			return "program not found: " + d.GetProgram()
		}
		return "keeps failing to start: " + d.GetRuntimeError()
	default:
		return "ran too long"
	}
}

func delayCause(c criguardv1.DelayCause) string {
	switch c {
	case criguardv1.DelayCause_DELAY_CAUSE_UNKILLABLE:
		return "its last runs left processes in state D"
	case criguardv1.DelayCause_DELAY_CAUSE_STUCK_RUNTIME:
		return "the runtime is stuck on its last runs"
	case criguardv1.DelayCause_DELAY_CAUSE_ZOMBIES:
		return "its container has too many zombies"
	default:
		return "its last runs left processes running"
	}
}

func throttling(d *criguardv1.ExecTimeout) string {
	switch {
	case d.GetThrottled() == nil:
		return "CPU throttling unknown"
	case d.GetThrottled().AsDuration() == 0:
		return "not CPU-throttled"
	default:
		return "CPU-throttled for " + duration(d.GetThrottled())
	}
}

func outcome(t *criguardv1.Timeout) string {
	if t.GetMode() == criguardv1.Mode_MODE_AUDIT {
		return "audit: nothing was done"
	}
	return cmp.Or((&timeouts.Error{Detail: t.GetDetail()}).Fate(), "reported as failed")
}

func waitingOn(p *criguardv1.Process) string {
	if p.GetWaitChannel() == "" {
		return p.GetWaitingOn()
	}
	return p.GetWaitingOn() + " (" + p.GetWaitChannel() + ")"
}
