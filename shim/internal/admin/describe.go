package admin

import (
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// This file turns what the handlers report about execs into the API's messages.

func describeAll[T, M any](values []T, describe func(T) M) []M {
	messages := make([]M, len(values))
	for i, v := range values {
		messages[i] = describe(v)
	}
	return messages
}

func describeExec(e execsync.Exec) *criguardv1.Exec {
	return &criguardv1.Exec{
		Container: execsync.DescribeContainer(e.Container),
		Pod:       execsync.DescribePod(e.Container.Pod),
		Program:   e.Program,
		Name:      e.Name,
		Command:   e.Args,
		Kind:      describeKind(e.Kind),
		Mode:      DescribeMode(e.Mode),
		Timeout:   durationUnlessZero(e.Timeout),
		Elapsed:   durationpb.New(time.Since(e.Arrived)),
		DelayedBy: execsync.DescribeDelayCause(e.DelayedBy),
	}
}

func describeProbe(p execsync.Probe) *criguardv1.Probe {
	pod := execsync.DescribePod(p.Container.Pod)
	pod.Workload = p.Workload
	return &criguardv1.Probe{
		Container:              execsync.DescribeContainer(p.Container),
		Pod:                    pod,
		Program:                p.Program,
		Name:                   p.Name,
		Command:                p.Args,
		Mode:                   DescribeMode(p.Mode),
		Timeout:                durationpb.New(p.Timeout),
		Period:                 durationUnlessZero(p.Period),
		Runs:                   p.Runs,
		Timeouts:               p.Timeouts,
		Failures:               p.Failures,
		Errors:                 p.Errors,
		HungIn:                 p.HungIn,
		ProgramMissing:         p.Missing,
		P50:                    describeSpan(p.P50),
		P99:                    describeSpan(p.P99),
		Longest:                describeSpan(p.Longest),
		SuggestedTimeout:       describeSpan(p.Suggested),
		FailuresInARow:         uint32(p.InARow),
		EnforcedFailuresInARow: uint32(p.EnforcedInARow),
	}
}

// withForecast returns a copy of p.
func withForecast(p *criguardv1.Probe, f probestats.Forecast) *criguardv1.Probe {
	p = proto.CloneOf(p)
	p.Kind, p.Period, p.FailureThreshold = execsync.DescribeProbeKind(f.Kind), durationpb.New(f.Period), uint32(f.Threshold)
	p.Verdict, p.ThresholdReached = criguardv1.Verdict(criguardv1.Verdict_value["VERDICT_"+strings.ToUpper(string(f.Verdict))]), f.Reached
	return p
}

func describeTimeout(t execsync.Timeout) *criguardv1.Timeout {
	return &criguardv1.Timeout{
		Sequence: t.Sequence, Time: timestamppb.New(t.Time), Mode: DescribeMode(t.Mode), Kind: describeKind(t.Kind),
		Detail: t.Err.Detail, Diagnosis: t.Err.Error(),
	}
}

func describeSurvivor(s execsync.Survivor) *criguardv1.Survivor {
	return &criguardv1.Survivor{
		Container: execsync.DescribeContainer(s.Container), Pod: execsync.DescribePod(s.Container.Pod),
		Process: execsync.DescribeProcess(s.WaitingProcess), Since: timestamppb.New(s.Since),
	}
}

func describeCircuit(s breaker.Status) *criguardv1.ShortCircuit {
	described := &criguardv1.ShortCircuit{
		Probed: uint32(s.Probed), TimingOut: uint32(s.TimingOut), Pods: uint32(s.Pods), Released: uint32(s.Released),
		Held: s.Held, OpenSince: timeUnlessZero(s.Opened),
	}
	if s.MaxUnhealthy != nil {
		described.MaxUnhealthy = s.MaxUnhealthy.String()
	}
	return described
}

// DescribeMode names m as the API does.
func DescribeMode(m config.Mode) criguardv1.Mode {
	switch m {
	case config.Enforce:
		return criguardv1.Mode_MODE_ENFORCE
	case config.Audit:
		return criguardv1.Mode_MODE_AUDIT
	default:
		return criguardv1.Mode_MODE_OFF
	}
}

func describeKind(k config.Kind) criguardv1.ExecKind {
	switch k {
	case config.Hook:
		return criguardv1.ExecKind_EXEC_KIND_HOOK
	case config.PreStop:
		return criguardv1.ExecKind_EXEC_KIND_PRE_STOP
	default:
		return criguardv1.ExecKind_EXEC_KIND_PROBE
	}
}

func describeSpan(s *probestats.Span) *criguardv1.Span {
	if s == nil {
		return nil
	}
	return &criguardv1.Span{Length: durationpb.New(s.Length), AtLeast: s.AtLeast}
}

func durationUnlessZero(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}

func timeUnlessZero(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}
