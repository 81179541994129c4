package execsync

import (
	"context"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts/verdict"
)

const (
	// surveyLead is how long before the deadline an audited exec's processes
	// are read. The runtime kills the first of them, CRI-O up to 0.25 s early.
	surveyLead = verdict.Grace + 300*time.Millisecond
	// cutOffLag is how soon containerd replies after its timer has fired, unless
	// the command's children run on.
	cutOffLag = 500 * time.Millisecond
)

// auditor follows an exec as a supervisor would, and only takes notes.
type auditor struct {
	*request
	// found is the exec as it was just before its deadline.
	found finding
	// overdue is set once a timeout has been reported, and exited once the
	// first process has been seen to end in time.
	overdue, exited bool
	// neverStarted is when the wait for the start would have ended, if it did.
	neverStarted time.Time
}

// audit forwards the call as it came. The reply never waits for the auditor.
func (h *Handler) audit(ctx context.Context, r *request, call execwatch.Call, raw []byte, forward proxy.Forward) proxy.Reply {
	up := startUpstream(ctx, raw, forward)
	h.background.Go(ctx, func(ctx context.Context) {
		a := &auditor{request: r}
		_ = rescue.Run(func() { a.follow(ctx, call, up) })
		<-up.done
		defer call.Done(up.reply.Err != nil)
		a.conclude(up.answered, up.reply, call.Times())
	})
	<-up.done
	up.close()
	return up.reply
}

// follow returns once it is plain what enforcement would do, or the runtime has replied.
func (a *auditor) follow(ctx context.Context, call execwatch.Call, up *upstream) {
	limits := a.limits()
	for next := limits.FirstLook(); !up.await(time.Until(next)); {
		seen := a.look(ctx, call)
		if up.replied() {
			return
		}
		step := limits.Next(time.Now(), phaseOf(seen), seen.Started)
		switch step.Action {
		case verdict.Wait:
			if next = step.Again; seen.Phase != execwatch.Running {
				continue
			}
			if early := next.Add(-surveyLead); time.Now().Before(early) {
				next = early
			} else {
				a.note(seen)
			}
		case verdict.Kill:
			if a.found.count == 0 || leaderRuns(seen) {
				a.note(seen)
			}
			a.wouldFail(criguardv1.Reason_REASON_RAN_TOO_LONG)
			return
		case verdict.NeverStarted:
			a.neverStarted = time.Now()
			a.wouldFail(criguardv1.Reason_REASON_NEVER_STARTED)
			return
		case verdict.Release, verdict.NoReply:
			a.exited = true
			return
		}
	}
}

func leaderRuns(seen execwatch.Sighting) bool {
	if seen.Exec == nil {
		return false
	}
	runs, _ := seen.Exec.LeaderRuns()
	return runs
}

func (a *auditor) note(seen execwatch.Sighting) {
	a.found.started = seen.Started
	if seen.Exec != nil {
		a.family(*seen.Exec, a.survey(), &a.found)
	}
}

func (a *auditor) wouldFail(reason criguardv1.Reason) {
	a.found.reason, a.overdue = reason, true
	_ = a.report(a.found)
}

func (a *auditor) conclude(answered time.Time, reply proxy.Reply, times execwatch.Times) {
	run := a.runOf(answered, reply, times)
	if run.Result != probestats.TimedOut && !a.overdue {
		a.pass(answered, reply, times)
		return
	}
	switch ran := answered.Sub(times.Started); {
	case !times.Seen || run.Ran != nil:
	case a.exited && times.Exited.Sub(times.Started).Abs() < a.asked-verdict.Grace:
		// A child held the reply, and enforcement would have freed it.
		run.Ran, run.Enforced = &probestats.Span{Length: times.Exited.Sub(times.Started)}, probestats.Passed
		if times.Failed {
			run.Enforced = probestats.Failed
		}
	case run.Result == probestats.TimedOut && !a.callerGaveUp(answered) && (reply.Err == nil || ran < a.asked+cutOffLag):
		run.Ran = &probestats.Span{Length: a.asked, AtLeast: true}
	default:
		// containerd kills the first process only, and waits for the rest to finish.
		run.Ran = &probestats.Span{Length: ran, AtLeast: true}
	}
	if run.Due = a.neverStarted; run.Due.IsZero() && times.Seen {
		run.Due = times.Started.Add(a.limit)
	}

	switch {
	case a.overdue:
		run.Enforced = probestats.TimedOut
	case run.Enforced != probestats.TimedOut:
	case times.Seen:
		a.found.started = times.Started
		a.wouldFail(criguardv1.Reason_REASON_RAN_TOO_LONG)
	default:
		a.wouldFail(criguardv1.Reason_REASON_NEVER_STARTED)
	}
	a.record(answered, run)
}
