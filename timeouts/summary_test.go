package timeouts

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

func TestSummary(t *testing.T) {
	both := []criguardv1.ProbeKind{criguardv1.ProbeKind_PROBE_KIND_LIVENESS, criguardv1.ProbeKind_PROBE_KIND_READINESS}
	for want, detail := range map[string]*criguardv1.ExecTimeout{
		`liveness probe "ping.sh" timed out: "redis-cli" was waiting on a socket; the container was CPU-throttled`: {
			Reason: criguardv1.Reason_REASON_RAN_TOO_LONG, ProbeKinds: both[:1], Program: "sh", Name: "ping.sh", Command: []string{"sh", "secret"},
			Timeout: durationpb.New(time.Second), Throttled: durationpb.New(time.Second),
			Processes: []*criguardv1.Process{
				{Pid: 10, Program: "sh", WaitingOn: "a child process"},
				{Pid: 11, ParentPid: 10, Program: "grep", WaitingOn: "a pipe"},
				{Pid: 12, ParentPid: 10, Program: "redis-cli", WaitingOn: "a socket", Args: []string{"secret"}},
			},
		},
		`liveness or readiness probe "check" timed out: the runtime did not start it`: {Reason: criguardv1.Reason_REASON_NEVER_STARTED, ProbeKinds: both, Program: "check"},
		`exec of "a\x1b" timed out: "b\n\u202e" was waiting on a timer`: {
			Name: "a\x1b", Processes: []*criguardv1.Process{{Pid: 1, Program: "b\n\u202e", WaitingOn: "a timer"}},
		},
		`exec of "check" cannot run: the program "bash" is not in the container`: {
			Reason: criguardv1.Reason_REASON_CANNOT_RUN, Program: "bash", Name: "check", ProgramMissing: true,
		},
		`exec of "check" cannot run: exec ... of ...: denied`: {
			Reason: criguardv1.Reason_REASON_CANNOT_RUN, Program: "check", RuntimeError: "exec 0123456789abcdef0123456789abcdef0123 of 2026-01-02T03:04:05Z: denied",
		},
	} {
		if got := (&Error{Detail: detail}).Summary(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
