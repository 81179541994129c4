package execsync

import (
	"bytes"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

const (
	// These are the exit statuses of timeout(1), and of a shell that cannot run or find a program.
	timeoutStatus, cannotRunStatus, notFoundStatus = 124, 126, 127

	maxRuntimeError = 512
	// maxReply is the largest message that containerd sends, and that kubelet takes.
	maxReply = 16 << 20
	// earlyTimer is how much before its time CRI-O's timer can fire.
	earlyTimer = 250 * time.Millisecond

	// These are the fields of an ExecSyncResponse.
	stdoutField, stderrField, exitCodeField protowire.Number = 1, 2, 3
)

// outcome is a reply, and what it says about the command.
type outcome struct {
	process.Times
	reply    proxy.Reply
	answered time.Time
	result   probestats.Result
}

func (o outcome) timedOut() bool {
	return o.result == probestats.TimedOut
}

// outcome takes the runtime's own reply if there is one, and else makes the same of r.
func (c *call) outcome(r process.Result) outcome {
	o := outcome{Times: r.Times, answered: time.Now(), reply: proxy.Reply{Err: r.Err}}
	exitCode, size := r.ExitCode, r.Stdout.Len()+r.Stderr.Len()
	switch {
	case c.forwarded != nil:
		o.reply, o.answered = *c.forwarded, c.replied
		exitCode, size = exitCodeOf(o.reply.Body()), len(o.reply.Body())
	case r.Err == nil:
		o.reply = encode(r)
	}
	c.reclaim.after(size)

	switch code := status.Code(o.reply.Err); {
	case code == codes.DeadlineExceeded || code == codes.OK && exitCode == -1 && bytes.Contains(o.reply.Body(), []byte("command timed out")):
		// The second is CRI-O's answer when its own timer fires. No command can exit with -1.
		o.result = probestats.TimedOut
	case code == codes.OK && exitCode == 0:
		o.result = probestats.Passed
	case code == codes.OK:
		o.result = probestats.Failed
	case o.Seen || code == codes.Canceled || code == codes.Unavailable || code == codes.NotFound || code == codes.ResourceExhausted:
		o.result = probestats.Abandoned
	default:
		o.result = probestats.Errored
	}
	return o
}

// encode writes an ExecSyncResponse around the output, which it does not copy.
func encode(r process.Result) proxy.Reply {
	var message proxy.Message
	for _, stream := range []struct {
		field  protowire.Number
		output process.Output
	}{{stdoutField, r.Stdout}, {stderrField, r.Stderr}} {
		if size := stream.output.Len(); size > 0 {
			header := protowire.AppendVarint(protowire.AppendTag(nil, stream.field, protowire.BytesType), uint64(size))
			message = append(append(message, header), stream.output...)
		}
	}
	// A message with one number in it always encodes.
	exitCode, _ := proto.Marshal(&runtimeapi.ExecSyncResponse{ExitCode: r.ExitCode})
	message = append(message, exitCode)
	if size := process.Output(message).Len(); size > maxReply {
		return proxy.Reply{Err: status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", size, maxReply)}
	}
	return proxy.Reply{Messages: []proxy.Message{message}}
}

// exitCodeOf reads an ExecSyncResponse without copying its output. The caller
// will refuse one that is malformed, so any code does for that.
func exitCodeOf(body []byte) (code int32) {
	for len(body) > 0 {
		field, kind, size := protowire.ConsumeField(body)
		if size < 0 {
			return 1
		}
		if field == exitCodeField && kind == protowire.VarintType {
			_, _, tagSize := protowire.ConsumeTag(body)
			value, _ := protowire.ConsumeVarint(body[tagSize:])
			code = int32(value)
		}
		body = body[size:]
	}
	return code
}

// runOf takes an outcome at its word.
func (c *call) runOf(o outcome) probestats.Run {
	if o.reply.Err != nil && c.callerGaveUp(o.answered) {
		o.result = probestats.TimedOut
	}
	run := probestats.Run{Result: o.result, Enforced: o.result}
	if o.result == probestats.Passed || o.result == probestats.Failed {
		exited := o.ExitedAt
		if exited.IsZero() {
			exited = o.answered
		}
		run.Ran = &probestats.Span{Length: max(exited.Sub(o.Started), 0)}
	}
	return run
}

// pass records an outcome and returns its reply, unless that is an error which is to count as a failure.
func (c *call) pass(o outcome) proxy.Reply {
	run, f := c.runOf(o), deadContainer
	fails, retry := c.provesDead(o.reply.Err)
	if run.Result == probestats.Errored {
		var periods int
		f = c.cannotRun(o.reply.Err)
		periods, retry = c.registry.cannotRun(c, o.answered, f.programMissing)
		fails = c.settings.FailAfterErrors > 0 && periods >= c.settings.FailAfterErrors
	}
	switch {
	case !fails:
	case c.settings.Mode == config.Enforce:
		return c.fail(f)
	case !retry: // there would have been none
		_ = c.report(f)
		run.Enforced = probestats.TimedOut
	}
	c.record(o.answered, run)
	return o.reply
}

// fail records a timeout, and returns it in the form that the settings ask for.
func (c *call) fail(f finding) proxy.Reply {
	run := probestats.Run{Result: probestats.TimedOut, Enforced: probestats.TimedOut}
	if f.reason == timeouts.RanTooLong {
		run.Ran = &probestats.Span{Length: c.timeout, AtLeast: true}
	}
	err := c.report(f)
	if err.Held() {
		run.Result = probestats.Abandoned
		c.circuit.expectRetries(c, err.GRPCStatus().Err())
	}
	c.record(time.Now(), run)
	exitCode := int32(timeoutStatus)
	switch cannotRun := f.reason == timeouts.CannotRun; {
	// kubelet would say of any DeadlineExceeded that the probe timed out.
	case err.Held() || c.settings.Report != config.AsExitCode && (!cannotRun || !c.container.OfKubelet):
		return proxy.Reply{Err: err.GRPCStatus().Err()}
	case f.programMissing:
		exitCode = notFoundStatus
	case cannotRun:
		exitCode = cannotRunStatus
	}
	return encode(process.Result{Times: process.Times{ExitCode: exitCode}, Stderr: process.Output{[]byte("criguard: " + err.Summary() + "\n")}})
}

// notFound matches how runc and crun tell of a missing program.
var notFound = regexp.MustCompile(`executable file .*not found|exec: .*: stat .*: no such file`)

func (c *call) cannotRun(err error) finding {
	cause := status.Convert(err).Message()
	missing := notFound.MatchString(cause)
	if command := c.request.GetCmd(); len(command) > 0 && strings.ContainsAny(command[0], " \t\n=") {
		// The runtime quotes it, in ways that differ, and it is more than a program's name.
		cause = "its first element is a whole command line, not a program"
	}
	// The cause comes last, after the layers that passed it on.
	cause = strings.TrimSpace(cause)
	return finding{reason: timeouts.CannotRun, programMissing: missing, runtimeError: truncate(cause[max(0, len(cause)-maxRuntimeError):], maxRuntimeError)}
}
