package execsync

import (
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

// request is one ExecSync call, and words the answers to it.
type request struct {
	opts    *Options
	arrived time.Time
	message runtimeapi.ExecSyncRequest
	// timeout is zero if the request has none that can be guarded.
	timeout time.Duration
	// container is nil if the index could not tell.
	container *index.Container
}

// finding is what was seen of an exec that timed out.
type finding struct {
	reason    criguardv1.Reason
	started   time.Time // zero if not seen
	processes []*criguardv1.Process
	count     int
	kill      criguardv1.Kill
}

// timeoutReply logs the timeout and returns it as the typed error.
func (r *request) timeoutReply(f finding) proxy.Reply {
	c := r.container
	detail := &criguardv1.ExecTimeout{
		Reason:       f.reason,
		Container:    &criguardv1.Container{Id: c.ID, Name: c.Name},
		Pod:          &criguardv1.Pod{Namespace: c.Pod.Namespace, Name: c.Pod.Name, Uid: c.Pod.UID},
		Program:      program(r.message.GetCmd()),
		Timeout:      durationpb.New(r.timeout),
		Elapsed:      durationpb.New(time.Since(r.arrived)),
		Processes:    f.processes,
		ProcessCount: uint32(f.count),
		Kill:         f.kill,
	}
	if !f.started.IsZero() {
		detail.Ran = durationpb.New(time.Since(f.started))
	}
	if r.opts.ShowArgs {
		detail.Command = truncateAll(r.message.GetCmd(), maxCommandBytes)
	}
	err := &timeouts.Error{Detail: detail}
	r.logger().Warn("exec timed out", zap.String("reason", string(err.Reason())), zap.String("diagnosis", err.Error()))
	return proxy.Reply{Err: err.GRPCStatus().Err()}
}

// conmonTimedOut reports whether reply is CRI-O's answer when its own timer fires.
func (r *request) conmonTimedOut(reply proxy.Reply) bool {
	// The timer counts whole seconds, and fires up to a quarter early.
	if r.timeout == 0 || reply.Err != nil || time.Since(r.arrived) < r.timeout-time.Second/4 {
		return false
	}
	var result runtimeapi.ExecSyncResponse
	return proto.Unmarshal(reply.Body, &result) == nil &&
		result.GetExitCode() == -1 && string(result.GetStderr()) == "command timed out"
}

// killedByRuntime is the finding when the runtime's timer has ended the command.
func killedByRuntime() finding {
	return finding{reason: criguardv1.Reason_REASON_RAN_TOO_LONG, kill: criguardv1.Kill_KILL_LEFT_TO_RUNTIME}
}

func (r *request) logger() *zap.Logger {
	c := r.container
	return r.opts.Log.With(
		zap.String("namespace", c.Pod.Namespace),
		zap.String("pod", c.Pod.Name),
		zap.String("container", c.Name),
		zap.String("containerID", c.ID),
		zap.String("program", program(r.message.GetCmd())),
	)
}
