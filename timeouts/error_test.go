package timeouts_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/timeouts"
)

func sample(reason criguardv1.Reason) *timeouts.Error {
	return &timeouts.Error{Detail: &criguardv1.ExecTimeout{
		Reason:       reason,
		Container:    &criguardv1.Container{Id: "0123456789abcdef", Name: "app"},
		Pod:          &criguardv1.Pod{Namespace: "shop", Name: "web"},
		Program:      "sh",
		Timeout:      durationpb.New(time.Second),
		Elapsed:      durationpb.New(3004 * time.Millisecond),
		Processes:    []*criguardv1.Process{{Pid: 7, Program: "a\nb", WaitingOn: "a pipe"}},
		ProcessCount: 3,
		Kill:         criguardv1.Kill_KILL_COMPLETE,
	}}
}

func TestReasonsAndDiagnoses(t *testing.T) {
	const subject = `exec of "sh" in container 0123456789ab (app) of pod shop/web `
	for reason, want := range map[criguardv1.Reason]struct {
		reason    timeouts.Reason
		diagnosis string
	}{
		criguardv1.Reason_REASON_RAN_TOO_LONG:  {timeouts.RanTooLong, `timed out after 1s: a\nb[7] waiting on a pipe, 2 more; killed`},
		criguardv1.Reason_REASON_NEVER_STARTED: {timeouts.NeverStarted, "never started: waited 3s for the runtime (timeout 1s)"},
		criguardv1.Reason_REASON_NO_REPLY:      {timeouts.NoReply, "exited, but the runtime gave no result in 3s (timeout 1s)"},
	} {
		if e := sample(reason); e.Reason() != want.reason || e.Error() != subject+want.diagnosis {
			t.Errorf("%s: got %s, %s", reason, e.Reason(), e)
		}
	}
}

func TestFromError(t *testing.T) {
	sent := sample(criguardv1.Reason_REASON_RAN_TOO_LONG)
	received := status.ErrorProto(sent.GRPCStatus().Proto())
	for _, err := range []error{sent, received, fmt.Errorf("probe: %w", received), fmt.Errorf("probe: %w", sent)} {
		got, ok := timeouts.FromError(err)
		if !ok || !proto.Equal(got.Detail, sent.Detail) || !errors.Is(got, context.DeadlineExceeded) {
			t.Errorf("%T: got %v, %t", err, got, ok)
		}
	}
	for _, err := range []error{nil, context.DeadlineExceeded, status.Error(codes.DeadlineExceeded, "not ours")} {
		if got, ok := timeouts.FromError(err); ok {
			t.Errorf("%v: got %v", err, got)
		}
	}
}

func TestHeld(t *testing.T) {
	hold := &criguardv1.Hold{Cause: criguardv1.HoldCause_HOLD_CAUSE_SHORT_CIRCUIT, TimingOut: 8, Probed: 10}
	sent := (&timeouts.Error{Detail: &criguardv1.ExecTimeout{Reason: criguardv1.Reason_REASON_RAN_TOO_LONG, Hold: hold}}).GRPCStatus()
	e, ok := timeouts.FromError(sent.Err())
	if sent.Code() != codes.Aborted || !ok || !e.Held() || e.Reason() != timeouts.RanTooLong || !strings.Contains(sent.Message(), "8 of the 10") {
		t.Errorf("got %v", sent)
	}
}

func TestCodeSurvivesADetailThatCannotBeSent(t *testing.T) {
	broken := sample(criguardv1.Reason_REASON_RAN_TOO_LONG)
	broken.Detail.Program = "\xff"
	for _, e := range []*timeouts.Error{broken, {}} {
		if code := status.Code(e); code != codes.DeadlineExceeded {
			t.Errorf("got %s", code)
		}
	}
}
