package render

import (
	"cmp"
	"fmt"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

var stopCauses = map[criguardv1.StopCause]string{
	criguardv1.StopCause_STOP_CAUSE_UNREACHABLE: "the OCI runtime could not signal it",
	criguardv1.StopCause_STOP_CAUSE_OVERDUE:     "the runtime had not ended it",
	criguardv1.StopCause_STOP_CAUSE_FROZEN:      "it was frozen",
	criguardv1.StopCause_STOP_CAUSE_UNLISTED:    "it ran, though the runtime listed it as exited",
}

func stuckShims(t table, s *criguardv1.StuckShims) {
	for _, u := range s.GetUnresponsive() {
		t.row("UNRESPONSIVE SHIM:", fmt.Sprintf("pid %d of %s/%s, silent since %s; %s", u.GetPid(), u.GetPod().GetNamespace(), u.GetPod().GetName(),
			timestamp(u.GetSince()), cmp.Or(u.GetSpared(), "a stop is under way")))
	}
	for _, a := range s.GetActs() {
		t.row("Stop past a stuck shim:", stopAct(a))
	}
}

func stops(t table, s *criguardv1.Stops) {
	for _, stall := range s.GetStalled() {
		t.row("STOP CANNOT FINISH:", fmt.Sprintf("%s, since %s: %s. %s", stopped(stall.GetPod(), stall.GetContainer()),
			timestamp(stall.GetSince()), stall.GetCause(), stall.GetNextStep()))
	}
	for _, a := range s.GetActs() {
		t.row("Stop seen through:", stopAct(a)+", as "+stopCauses[a.GetCause()])
	}
}

func stopAct(a *criguardv1.ShimAct) string {
	pod := a.GetPod().GetNamespace() + "/" + a.GetPod().GetName()
	var what string
	switch a.GetAction() {
	case criguardv1.ShimAction_SHIM_ACTION_SIGNAL:
		what = "sent the stop signal to " + stopped(a.GetPod(), a.GetContainer())
	case criguardv1.ShimAction_SHIM_ACTION_KILL_CONTAINER:
		what = "killed " + stopped(a.GetPod(), a.GetContainer())
	case criguardv1.ShimAction_SHIM_ACTION_THAW:
		what = "thawed " + pod
	default:
		what = fmt.Sprintf("killed the shim (pid %d) of %s", a.GetShimPid(), pod)
	}
	if a.GetMode() == criguardv1.Mode_MODE_AUDIT {
		what = "would have " + what
	}
	return what + " at " + timestamp(a.GetTime())
}

func stopped(pod *criguardv1.Pod, c *criguardv1.Container) string {
	if c.GetName() == "" {
		return "the pause container of " + pod.GetNamespace() + "/" + pod.GetName()
	}
	return place(pod, c)
}
