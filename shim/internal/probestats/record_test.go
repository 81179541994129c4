package probestats

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const start = 40 * time.Millisecond

func at(d time.Duration) time.Time {
	return time.Unix(1e9, 0).Add(d)
}

// prober is kubelet's, against an app that stalls once.
type prober struct {
	period, timeout, offset time.Duration
	stallFrom, stallTo      time.Duration
}

// runs plays the probe. Without enforcement a run lasts for the whole stall.
func (p prober) runs(enforce bool) []Run {
	var runs []Run
	for now := p.offset; now < p.stallTo+3*p.period; {
		ran, result := time.Millisecond, Passed
		if now+start >= p.stallFrom && now+start < p.stallTo {
			ran = p.stallTo - now - start
		}
		if ran > p.timeout {
			if result = TimedOut; enforce {
				ran = p.timeout
			}
		}
		end := now + start + ran
		run := Run{Arrived: at(now), Answered: at(end), Ran: &Span{Length: ran}, Result: result, Enforced: result}
		if result == TimedOut {
			run.Due = at(now + start + p.timeout)
		}
		runs = append(runs, run)
		// A ticker keeps one tick that is missed.
		now = max(end, now+p.period-(now-p.offset)%p.period)
	}
	return runs
}

func summarize(timeout time.Duration, runs []Run) Summary {
	type event struct {
		at time.Time
		do func()
	}
	var (
		r      = New(timeout)
		events []event
	)
	for _, run := range runs {
		events = append(events, event{run.Arrived, func() { r.Arrive(run.Arrived) }}, event{run.Answered, func() { r.Add(run) }})
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
	for _, e := range events {
		e.do()
	}
	return r.Summary(time.Time{})
}

func TestAuditForetellsWhatEnforcementDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		p := prober{period: time.Duration(1+random.IntN(15)) * time.Second, timeout: time.Duration(1+random.IntN(5)) * time.Second}
		p.stallFrom = 4*p.period + time.Duration(random.Int64N(int64(p.period)))
		p.stallTo = p.stallFrom + time.Duration(random.Int64N(int64(2*time.Minute)))
		want := 0
		for _, run := range p.runs(true) {
			if run.Result == TimedOut {
				want++
			}
		}
		if got := summarize(p.timeout, p.runs(true)); got.InARow != want || got.EnforcedInARow != want {
			t.Fatalf("%+v under enforcement: want %d, got %+v", p, want, got)
		}
		got := summarize(p.timeout, p.runs(false))
		if got.EnforcedInARow != want || got.InARow != min(want, 1) || got.Period != p.period {
			t.Fatalf("%+v: want %d, got %+v", p, want, got)
		}

		// A second probe with the same command must not double the count.
		twin := p
		twin.offset = []time.Duration{time.Millisecond, p.period / 3, p.period * 4 / 5}[random.IntN(3)]
		if got := summarize(p.timeout, append(p.runs(false), twin.runs(false)...)); got.EnforcedInARow < want || got.EnforcedInARow > want+1 {
			t.Fatalf("%+v beside %+v: want %d or one more, got %+v", p, twin, want, got)
		}
	}
}

func TestOnlyAPassEndsAStreak(t *testing.T) {
	var runs []Run
	for i, result := range []Result{Failed, Passed, TimedOut, Errored, Failed, Abandoned, TimedOut, Passed, Failed} {
		when := at(time.Duration(i*i) * time.Second)
		runs = append(runs, Run{Arrived: when, Answered: when, Result: result, Enforced: result})
	}
	if got := summarize(time.Second, runs); got.InARow != 3 || got.Timeouts != 2 || got.Runs != 9 || got.P50 != nil || got.Suggested != nil {
		t.Errorf("got %+v", got)
	}
}

func TestAStartUpDoesNotHideAStall(t *testing.T) {
	// The same command fails every second at first, as a start-up probe.
	var runs []Run
	for i := range 8 {
		when := at(time.Duration(i) * time.Second)
		runs = append(runs, Run{Arrived: when, Answered: when, Ran: &Span{}, Result: Failed, Enforced: Failed})
	}
	p := prober{period: 10 * time.Second, timeout: time.Second, offset: 10 * time.Second, stallFrom: 59 * time.Second, stallTo: 85 * time.Second}
	if got := summarize(p.timeout, append(runs, p.runs(false)...)); got.InARow != 1 || got.EnforcedInARow != 3 || got.Period != p.period {
		t.Errorf("got %+v", got)
	}
}

func TestPercentilesAndSuggestion(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	r := New(time.Second)
	var lengths []time.Duration
	for range 100_000 {
		length := time.Duration(random.ExpFloat64() * float64(400*time.Millisecond))
		lengths = append(lengths, length)
		r.Add(Run{Ran: &Span{Length: length}})
	}
	slices.Sort(lengths)
	s := r.Summary(time.Time{})
	for want, got := range map[time.Duration]*Span{lengths[49_999]: s.P50, lengths[98_999]: s.P99, lengths[99_999]: s.Longest} {
		if got.AtLeast || got.Length < want || got.Length > want*110/100 {
			t.Errorf("want %s, got %+v", want, got)
		}
	}
	if *s.Suggested != (Span{Length: 4 * time.Second}) || len(r.finished) > 120 {
		t.Errorf("suggested %+v, with %d buckets", s.Suggested, len(r.finished))
	}
}

func TestCutOffRunsMakeLowerBounds(t *testing.T) {
	r := New(5 * time.Second)
	for range 98 {
		r.Add(Run{Ran: &Span{Length: time.Millisecond}})
	}
	if got := r.Summary(time.Time{}).Suggested; *got != (Span{Length: 5 * time.Second}) {
		t.Errorf("a timeout is never lowered, got %+v", got)
	}
	cutOff := Span{Length: 5 * time.Second, AtLeast: true}
	r.Add(Run{Ran: &cutOff})
	r.Add(Run{Ran: &Span{Length: 9 * time.Second}})
	if s := r.Summary(time.Time{}); s.P50.AtLeast || *s.P99 != cutOff || *s.Longest != (Span{9 * time.Second, true}) || *s.Suggested != (Span{Length: 18 * time.Second}) {
		t.Errorf("got %+v %+v %+v %+v", s.P50, s.P99, s.Longest, s.Suggested)
	}
}
