package execsync

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/timeouts"
)

func TestAudit(t *testing.T) {
	timedOut := status.Error(codes.DeadlineExceeded, "timeout 1s exceeded")
	for name, test := range map[string]struct {
		script script
		unseen bool
		// replies is when CRI does, with err.
		replies time.Duration
		err     error
		// reason is what enforcement would have answered, and ran the run's length on record.
		reason timeouts.Reason
		ran    string
	}{
		"passes":                     {script: passes, replies: 40 * ms, ran: "&{10ms false}"},
		"passes after a slow start":  {script: script{starts: 9 * time.Second, exits: 9500 * ms}, replies: 9500 * ms, ran: "&{500ms false}"},
		"the runtime kills it":       {script: script{starts: 500 * ms, exits: 1500 * ms}, replies: 1510 * ms, err: timedOut, reason: timeouts.RanTooLong, ran: "&{1s true}"},
		"its child runs on":          {script: script{starts: 500 * ms, exits: 1500 * ms}, replies: 8500 * ms, err: timedOut, reason: timeouts.RanTooLong, ran: "&{8s true}"},
		"the runtime cannot kill it": {script: hangs, replies: never, err: timedOut, reason: timeouts.RanTooLong, ran: "&{2m0.5s true}"},
		"a child holds the reply":    {script: script{starts: 500 * ms, exits: 700 * ms}, replies: never, err: timedOut, ran: "&{200ms false}"},
		"never starts":               {script: stuck, replies: never, err: timedOut, reason: timeouts.NeverStarted, ran: "<nil>"},
		"the runtime gives up":       {script: stuck, replies: 2 * time.Second, err: timedOut, reason: timeouts.NeverStarted, ran: "<nil>"},
		"unseen":                     {unseen: true, replies: 1100 * ms, err: timedOut, reason: timeouts.RanTooLong, ran: "&{1s true}"},
	} {
		inBubble(t, name, func(w *world) {
			t := w.t
			w.settings.Mode, w.script, w.cri = config.Audit, test.script, criAnswers(test.replies, &runtimeapi.ExecSyncResponse{}, test.err)
			if test.unseen {
				w.run = func(process.Request) (process.Process, error) { return nil, process.ErrUnseen }
			}
			w.probe().wantCode(status.Code(test.err)).after(min(test.replies, kubeletWaits))
			settle(time.Minute)
			want(t, "timeouts given to CRI", fmt.Sprint(w.forwarded), "[1]")

			var reason timeouts.Reason
			history, _ := w.probes.History().After(0)
			for _, timeout := range history {
				reason += timeout.Err.Reason()
			}
			want(t, "reason", reason, test.reason)
			p := w.probes.Probes()[0]
			want(t, "ran", fmt.Sprint(p.Longest), test.ran)
			want(t, "timeouts", int(p.Timeouts), len(history))
		})
	}
}
