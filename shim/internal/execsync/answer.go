package execsync

import (
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

const (
	// timeoutStatus is the exit status that timeout(1) uses.
	timeoutStatus   = 124
	maxRuntimeError = 512
)

// finding is what was seen of an exec that criguard fails, or would.
type finding struct {
	reason    criguardv1.Reason
	started   time.Time // zero if not seen
	processes []*criguardv1.Process
	count     int
	kill      criguardv1.Kill
	// runtimeError goes with REASON_CANNOT_RUN.
	runtimeError string
}

// killedByRuntime is the finding when the runtime's timer has ended the command.
func killedByRuntime() finding {
	return finding{reason: criguardv1.Reason_REASON_RAN_TOO_LONG, kill: criguardv1.Kill_KILL_LEFT_TO_RUNTIME}
}

// Each request ends in one call of fail, pass or unwatched, or in the auditor's conclude.

// fail records a timeout, and returns it in the form that the settings ask for.
func (r *request) fail(f finding) proxy.Reply {
	run := probestats.Run{Result: probestats.TimedOut, Enforced: probestats.TimedOut}
	if f.reason == criguardv1.Reason_REASON_RAN_TOO_LONG {
		run.Ran = &probestats.Span{Length: r.limit, AtLeast: true}
	}
	err := r.report(f)
	if err.Held() {
		run.Result = probestats.Abandoned
		r.circuit.expectRetries(r, err.GRPCStatus().Err())
	}
	r.record(time.Now(), run)
	if r.settings.Report == config.AsExitCode && !err.Held() {
		// A message without strings always encodes.
		body, _ := proto.Marshal(&runtimeapi.ExecSyncResponse{ExitCode: timeoutStatus, Stderr: []byte("criguard: " + err.Error() + "\n")})
		return proxy.Reply{Messages: [][]byte{body}}
	}
	return proxy.Reply{Err: err.GRPCStatus().Err()}
}

// pass records the runtime's reply and returns it, unless it is one error too many.
func (r *request) pass(now time.Time, reply proxy.Reply, times execwatch.Times) proxy.Reply {
	run := r.runOf(now, reply, times)
	if run.Result == probestats.Errored {
		periods, retry := r.tally.cannotRun(r, now)
		switch limit := r.settings.FailAfterErrors; {
		case limit == 0 || periods < limit:
		case r.settings.Mode == config.Enforce:
			return r.fail(r.cannotRun(reply))
		case !retry: // there would have been none
			_ = r.report(r.cannotRun(reply))
			run.Enforced = probestats.TimedOut
		}
	}
	r.record(now, run)
	return reply
}

// unwatched concludes a call that only the runtime's timer held.
func (r *request) unwatched(reply proxy.Reply, enforced bool) proxy.Reply {
	if r.limit == 0 || r.resultOf(reply) != probestats.TimedOut || time.Since(r.arrived) < r.limit-time.Second/4 {
		return r.pass(time.Now(), reply, execwatch.Times{Started: r.arrived})
	}
	if enforced {
		return r.fail(killedByRuntime())
	}
	(&auditor{request: r}).conclude(time.Now(), reply, execwatch.Times{Started: r.arrived, Seen: true})
	return reply
}

// runOf takes a reply at its word.
func (r *request) runOf(answered time.Time, reply proxy.Reply, times execwatch.Times) probestats.Run {
	result := r.resultOf(reply)
	switch {
	case reply.Err != nil && r.callerGaveUp(answered):
		result = probestats.TimedOut
	case result == probestats.Errored && times.Seen:
		result = probestats.Abandoned
	}
	run := probestats.Run{Result: result, Enforced: result}
	if result == probestats.Passed || result == probestats.Failed {
		if times.Exited.IsZero() {
			times.Exited = answered
		}
		run.Ran = &probestats.Span{Length: max(times.Exited.Sub(times.Started), 0)}
	}
	return run
}

func (r *request) resultOf(reply proxy.Reply) probestats.Result {
	switch status.Code(reply.Err) {
	case codes.OK:
	case codes.DeadlineExceeded:
		return probestats.TimedOut
	case codes.Canceled, codes.Unavailable, codes.NotFound, codes.ResourceExhausted:
		return probestats.Abandoned
	default:
		return probestats.Errored
	}
	var result runtimeapi.ExecSyncResponse
	switch {
	case proto.Unmarshal(reply.Body(), &result) != nil:
		return probestats.Abandoned
	case result.GetExitCode() == 0:
		return probestats.Passed
	case result.GetExitCode() == -1 && string(result.GetStderr()) == "command timed out":
		// CRI-O's answer when its own timer fires. No command can exit with -1.
		return probestats.TimedOut
	default:
		return probestats.Failed
	}
}

func (r *request) cannotRun(reply proxy.Reply) finding {
	cause := status.Convert(reply.Err).Message()
	if command := r.message.GetCmd(); len(command) > 0 && !r.opts.ShowArgs && strings.ContainsAny(command[0], " \t\n=") {
		// The runtime quotes it, in ways that differ, and it is more than a program's name.
		cause = "its first element is a whole command line, not a program"
	}
	// The cause comes last, after the layers that passed it on.
	cause = strings.TrimSpace(cause)
	cause = truncate(cause[max(0, len(cause)-maxRuntimeError):], maxRuntimeError)
	return finding{reason: criguardv1.Reason_REASON_CANNOT_RUN, runtimeError: cause}
}

// report logs a timeout and adds it to the history.
func (r *request) report(f finding) *timeouts.Error {
	detail := &criguardv1.ExecTimeout{
		Reason:       f.reason,
		Container:    DescribeContainer(r.container),
		Pod:          DescribePod(r.container),
		Program:      program(r.message.GetCmd()),
		Command:      r.command(),
		Timeout:      durationpb.New(r.limit),
		Elapsed:      durationpb.New(time.Since(r.arrived)),
		Processes:    f.processes,
		ProcessCount: uint32(f.count),
		Kill:         f.kill,
		RuntimeError: f.runtimeError,
		Hold:         r.circuit.timeOut(r, f.reason),
	}
	if f.reason == criguardv1.Reason_REASON_NEVER_STARTED {
		r.tally.noteStart(r, false)
	}
	if !f.started.IsZero() {
		detail.Ran = durationpb.New(time.Since(f.started))
	}
	if before, now := r.throttledBefore, r.throttledSoFar(); before != nil && now != nil && *now >= *before {
		detail.Throttled = durationpb.New(*now - *before)
	}
	err := &timeouts.Error{Detail: detail}
	message := "exec timed out"
	if r.settings.Mode == config.Audit {
		message = "exec would have timed out"
	}
	r.logger().Warn(message, zap.String("reason", string(err.Reason())), zap.String("diagnosis", err.Error()))
	r.tally.timeout(r, err.Reason())
	r.history.add(r, err)
	return err
}
