package admin

import (
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/resident"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/describe"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// This file turns what the handlers report about execs into the API's messages.

func describeAll[T, M any](values []T, convert func(T) M) []M {
	messages := make([]M, len(values))
	for i, v := range values {
		messages[i] = convert(v)
	}
	return messages
}

func describeCommand(c probes.Command) *criguardv1.Exec {
	return &criguardv1.Exec{
		Container: describe.Container(c.Container), Pod: describe.Pod(c.Container.Pod),
		Program: c.Program, Name: c.Name, Command: c.Args, Mode: describe.Mode(c.Mode),
	}
}

func describeExec(e probes.InFlight) *criguardv1.Exec {
	described := describeCommand(e.Command)
	described.Kind = describeKind(e.Kind)
	described.Timeout = durationUnlessZero(e.Timeout)
	described.Elapsed = durationpb.New(time.Since(e.Arrived))
	described.DelayedBy = e.DelayedBy
	return described
}

func describeFinishing(run leftovers.Finishing, command probes.Command) *criguardv1.Exec {
	described := describeCommand(command)
	described.Mode = criguardv1.Mode_MODE_ENFORCE
	described.Kind = criguardv1.ExecKind_EXEC_KIND_PROBE
	if run.Key == 0 {
		described.Kind = criguardv1.ExecKind_EXEC_KIND_HOOK
	}
	described.Elapsed = durationpb.New(time.Since(run.Started))
	described.FinishingFor = durationpb.New(max(time.Until(run.Until), 0))
	return described
}

func describeProbe(p probes.Probe) *criguardv1.Probe {
	pod := describe.Pod(p.Container.Pod)
	pod.Workload = p.Workload
	return &criguardv1.Probe{
		Container:              describe.Container(p.Container),
		Pod:                    pod,
		Program:                p.Program,
		Name:                   p.Name,
		Command:                p.Args,
		Mode:                   describe.Mode(p.Mode),
		Timeout:                durationpb.New(p.Timeout),
		Period:                 durationUnlessZero(p.Period),
		Runs:                   p.Runs,
		Timeouts:               p.Timeouts,
		Failures:               p.Failures,
		Errors:                 p.Errors,
		HungIn:                 p.HungIn,
		ProgramMissing:         p.Missing,
		ErroringFor:            durationUnlessZero(p.Erroring.Until.Sub(p.Erroring.Since)),
		RuntimeError:           p.Erroring.Message,
		P50:                    describeSpan(p.P50),
		P99:                    describeSpan(p.P99),
		Longest:                describeSpan(p.Longest),
		SuggestedTimeout:       describeSpan(p.Suggested),
		FailuresInARow:         uint32(p.InARow),
		EnforcedFailuresInARow: uint32(p.EnforcedInARow),
	}
}

// describeRunner adds what starts a probe, and what that costs.
func describeRunner(described *criguardv1.Probe, p probes.Probe, refusal resident.Refusal) {
	described.Runner = string(config.Runtime)
	if p.Quickest.Resident {
		described.Runner = string(config.Resident)
	} else {
		described.RunnerRefusal = string(refusal)
		described.RunnerRefusalText = refusal.Error()
	}
	if p.Period > 0 {
		described.StartCores = p.Quickest.Took.Seconds() / p.Period.Seconds()
	}
}

// withForecast returns a copy of p.
func withForecast(p *criguardv1.Probe, f probestats.Forecast) *criguardv1.Probe {
	p = proto.CloneOf(p)
	// Probes that share a command have their own periods.
	shared := p.GetPeriod().AsDuration()
	p.Kind, p.Period, p.FailureThreshold = describe.ProbeKind(f.Kind), durationpb.New(f.Period), uint32(f.Threshold)
	p.StartCores *= shared.Seconds() / f.Period.Seconds()
	p.Verdict, p.ThresholdReached = criguardv1.Verdict(criguardv1.Verdict_value["VERDICT_"+strings.ToUpper(string(f.Verdict))]), f.Reached
	return p
}

func describeTimeout(t probes.Timeout) *criguardv1.Timeout {
	return &criguardv1.Timeout{
		Sequence: t.Sequence, Time: timestamppb.New(t.Time), Mode: describe.Mode(t.Mode), Kind: describeKind(t.Kind),
		Detail: t.Err.Detail, Diagnosis: t.Err.Error(),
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
