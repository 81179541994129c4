package admin

import (
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/internal/describe"
	"github.com/criguard/criguard/shim/internal/stops/finish"
)

var stopActions = map[finish.Action]criguardv1.ShimAction{
	finish.Signal:        criguardv1.ShimAction_SHIM_ACTION_SIGNAL,
	finish.KillContainer: criguardv1.ShimAction_SHIM_ACTION_KILL_CONTAINER,
	finish.KillShim:      criguardv1.ShimAction_SHIM_ACTION_KILL_SHIM,
	finish.Thaw:          criguardv1.ShimAction_SHIM_ACTION_THAW,
}

var stopCauses = map[finish.Cause]criguardv1.StopCause{
	finish.SilentShim:  criguardv1.StopCause_STOP_CAUSE_SILENT_SHIM,
	finish.Unreachable: criguardv1.StopCause_STOP_CAUSE_UNREACHABLE,
	finish.Overdue:     criguardv1.StopCause_STOP_CAUSE_OVERDUE,
	finish.FrozenPod:   criguardv1.StopCause_STOP_CAUSE_FROZEN,
	finish.Unlisted:    criguardv1.StopCause_STOP_CAUSE_UNLISTED,
}

// possibleActions are those that each cause can lead to.
var possibleActions = map[finish.Cause][]finish.Action{
	finish.SilentShim:  {finish.Signal, finish.KillContainer, finish.KillShim},
	finish.Unreachable: {finish.Signal, finish.KillContainer},
	finish.Overdue:     {finish.KillContainer},
	finish.FrozenPod:   {finish.Thaw},
	finish.Unlisted:    {finish.Signal, finish.KillContainer},
}

func describeStuckShims(s finish.Status) *criguardv1.StuckShims {
	described := &criguardv1.StuckShims{}
	for _, u := range s.Unresponsive {
		described.Unresponsive = append(described.Unresponsive, &criguardv1.UnresponsiveShim{
			Pod: describe.Pod(u.Pod), Pid: int32(u.PID), Since: timestamppb.New(u.Since), Spared: strings.ToValidUTF8(u.Spared, "?"),
		})
	}
	for _, a := range s.Latest {
		if a.Cause == finish.SilentShim {
			described.Acts = append(described.Acts, describeAct(a))
		}
	}
	return described
}

func describeStops(s finish.Status) *criguardv1.Stops {
	described := &criguardv1.Stops{}
	for _, stall := range s.Stalls {
		described.Stalled = append(described.Stalled, &criguardv1.StalledStop{
			Pod: describe.Pod(stall.Container.Pod), Container: describe.Container(stall.Container),
			Since: timestamppb.New(stall.Since), Cause: stall.Cause, NextStep: stall.NextStep,
		})
	}
	for _, a := range s.Latest {
		if a.Cause != finish.SilentShim {
			described.Acts = append(described.Acts, describeAct(a))
		}
	}
	return described
}

func describeAct(a finish.Act) *criguardv1.ShimAct {
	described := &criguardv1.ShimAct{
		Time: timestamppb.New(a.Time), Mode: describe.Mode(a.Mode), Action: stopActions[a.Action], Cause: stopCauses[a.Cause],
		Pod: describe.Pod(a.Pod), ShimPid: int32(a.ShimPID),
	}
	if a.Container != nil {
		described.Container = describe.Container(a.Container)
	}
	return described
}
