package execsync

import (
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/durationpb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts"
)

// This file makes the typed error, whose detail is a protobuf message.

// A status travels in a header, and many gRPC clients take no more than 8 KiB.
const (
	maxProcesses    = 16
	maxArgsBytes    = 128
	maxCommandBytes = 256
)

// finding is what was seen of an exec that criguard fails, or would.
type finding struct {
	reason  timeouts.Reason
	started time.Time // zero if not seen
	processSnapshot
	kill killState
	// These go with CannotRun.
	runtimeError   string
	programMissing bool
}

// killState is what has become of an exec's processes.
type killState int

const (
	nothingToKill killState = iota
	killComplete
	killPending
	killLeftToRuntime
)

// report logs a timeout and adds it to the history.
func (c *call) report(f finding) *timeouts.Error {
	detail := &criguardv1.ExecTimeout{
		Reason:         criguardv1.Reason(criguardv1.Reason_value["REASON_"+string(f.reason)]),
		Container:      DescribeContainer(c.container),
		Pod:            DescribePod(c.container.Pod),
		Name:           c.name,
		ProgramMissing: f.programMissing,
		Program:        program(c.request.GetCmd()),
		Command:        c.command(),
		Timeout:        durationpb.New(c.timeout),
		Elapsed:        durationpb.New(time.Since(c.arrived)),
		RuntimeError:   f.runtimeError,
		Hold:           describeHold(c.circuit.timeOut(c, f.reason)),
	}
	detail.Pod.Workload = c.workload
	for _, kind := range c.kinds {
		detail.ProbeKinds = append(detail.ProbeKinds, DescribeProbeKind(kind))
	}
	f.describeKill(detail)
	if f.reason == timeouts.NeverStarted {
		c.registry.noteStart(c, process.Starting)
	}
	if !f.started.IsZero() {
		detail.Ran = durationpb.New(time.Since(f.started))
	}
	if before, now := c.throttledBefore, c.throttledSoFar(); before != nil && now != nil && *now >= *before {
		detail.Throttled = durationpb.New(*now - *before)
	}
	if c.delay.length > 0 {
		detail.Delay = &criguardv1.Delay{Cause: DescribeDelayCause(c.delay.cause), Length: durationpb.New(c.delay.length)}
	}
	err := &timeouts.Error{Detail: detail}
	message := "exec timed out"
	if c.settings.Mode == config.Audit {
		message = "exec would have timed out"
	}
	c.logger().Warn(message, zap.String("reason", string(f.reason)), zap.String("diagnosis", err.Error()))
	c.timeoutEvent(err)
	c.registry.timeout(c, err)
	c.history.add(c, err)
	return err
}

func (f finding) describeKill(detail *criguardv1.ExecTimeout) {
	detail.Kill = map[killState]criguardv1.Kill{
		killComplete:      criguardv1.Kill_KILL_COMPLETE,
		killPending:       criguardv1.Kill_KILL_PENDING,
		killLeftToRuntime: criguardv1.Kill_KILL_LEFT_TO_RUNTIME,
	}[f.kill]
	detail.ProcessCount, detail.Processes = uint32(len(f.all)), nil
	for _, p := range f.processes {
		detail.Processes = append(detail.Processes, DescribeProcess(p))
	}
}

func describeHold(hold breaker.Hold, state breaker.State) *criguardv1.Hold {
	cause := criguardv1.HoldCause_HOLD_CAUSE_SHORT_CIRCUIT
	switch hold {
	case breaker.NotHeld:
		return nil
	case breaker.FailedStartup:
		cause = criguardv1.HoldCause_HOLD_CAUSE_FAILED_STARTUP
	case breaker.ShortCircuit:
	}
	return &criguardv1.Hold{Cause: cause, TimingOut: uint32(state.TimingOut), Probed: uint32(state.Probed)}
}

// DescribeContainer names c as the typed error does.
func DescribeContainer(c *index.Container) *criguardv1.Container {
	return &criguardv1.Container{Id: c.ID, Name: c.Name}
}

// DescribePod names p as the typed error does.
func DescribePod(p index.Pod) *criguardv1.Pod {
	return &criguardv1.Pod{Namespace: p.Namespace, Name: p.Name, Uid: p.UID}
}

// DescribeProbeKind names k as the typed error does.
func DescribeProbeKind(k probestats.Kind) criguardv1.ProbeKind {
	return criguardv1.ProbeKind(criguardv1.ProbeKind_value["PROBE_KIND_"+strings.ToUpper(string(k))])
}

// DescribeDelayCause names c as the typed error does.
func DescribeDelayCause(c DelayCause) criguardv1.DelayCause {
	return criguardv1.DelayCause(criguardv1.DelayCause_value["DELAY_CAUSE_"+strings.ToUpper(string(c))])
}

// DescribeProcess describes p as the typed error does.
func DescribeProcess(p WaitingProcess) *criguardv1.Process {
	return &criguardv1.Process{
		Pid:         int32(p.PID),
		ParentPid:   int32(p.Parent),
		Program:     truncate(p.Name, maxNameBytes),
		Args:        p.Args,
		State:       p.State,
		WaitingOn:   p.On,
		WaitChannel: p.Channel,
	}
}
