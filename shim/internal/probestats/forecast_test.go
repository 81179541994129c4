package probestats

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
)

// tell feeds runs that follow each other to a record that knows the spec.
func tell(spec Spec, runs []Run) *Record {
	r := New(time.Second)
	r.Expect([]Spec{spec})
	for _, run := range runs {
		r.Arrive(run.Arrived)
		run.Kinds, run.Ready = r.KindsOf(run.Arrived, false), true
		r.Add(run)
	}
	return r
}

func verdict(r *Record) Verdict {
	return r.Summary(time.Time{}).Forecasts[0].Verdict
}

func TestVerdictIsWhatEnforcementChanges(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 3000 {
		p := prober{period: time.Duration(1+random.IntN(15)) * time.Second, timeout: time.Duration(1+random.IntN(5)) * time.Second}
		p.stallFrom = p.period + time.Duration(random.Int64N(int64(p.period)))
		p.stallTo = p.stallFrom + time.Duration(random.Int64N(int64(time.Minute)))
		spec := Spec{[]Kind{Liveness, Readiness, Startup}[random.IntN(3)], p.period, 1 + random.IntN(6)}
		reaches := func(runs []Run) bool {
			return len(slices.DeleteFunc(runs, func(r Run) bool { return r.Result != TimedOut })) >= spec.Threshold
		}
		want := NoChange
		if reaches(p.runs(true)) && !reaches(p.runs(false)) {
			want = map[Kind]Verdict{Liveness: WouldRestart, Startup: WouldRestart, Readiness: WouldGoUnready}[spec.Kind]
		}
		if got := verdict(tell(spec, p.runs(false))); got != want {
			t.Fatalf("%+v, %+v: got %s, want %s", p, spec, got, want)
		}
	}
}

// quick returns a run that exits at once, at that second.
func quick(second int, result Result) Run {
	when := at(time.Duration(second) * time.Second)
	return Run{Arrived: when, Answered: when, Ran: &Span{}, Result: result, Enforced: result}
}

// hung returns a run with a timeout of one second that the runtime answers late.
func hung(from, to int) Run {
	run := quick(from, TimedOut)
	run.Due, run.Answered = run.Arrived.Add(time.Second), at(time.Duration(to)*time.Second)
	run.Ran = &Span{run.Answered.Sub(run.Arrived), true}
	return run
}

func TestExitsOtherThanZeroCount(t *testing.T) {
	spec := Spec{Liveness, 10 * time.Second, 3}
	for name, test := range map[string]struct {
		runs    []Run
		want    Verdict
		reached bool
	}{
		"a short stall":             {[]Run{quick(0, Passed), hung(10, 25), quick(25, Passed)}, NoChange, false},
		"the same after a failure":  {[]Run{quick(0, Failed), hung(10, 25), quick(25, Passed)}, WouldRestart, false},
		"kubelet restarts it as is": {[]Run{quick(0, Failed), quick(10, Failed), quick(20, Failed)}, NoChange, true},
	} {
		if got := tell(spec, test.runs).Summary(time.Time{}).Forecasts[0]; got.Verdict != test.want || got.Reached != test.reached {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestRunsThatAreStillHanging(t *testing.T) {
	r, run := tell(Spec{Liveness, 10 * time.Second, 3}, []Run{quick(0, Passed)}), hung(10, 200)
	run.Kinds = []Kind{Liveness}
	r.Overdue(run)
	for now, want := range map[time.Duration]Verdict{30: NoChange, 31: WouldRestart} {
		if s := r.Summary(at(now * time.Second)); s.Forecasts[0].Verdict != want || s.Suggested != nil {
			t.Errorf("after %d s: got %+v", now, s)
		}
	}
	// Another prober's pass shows that only this run is stuck.
	r.Add(quick(15, Passed))
	if r.Add(run); verdict(r) != NoChange || len(r.overdue) > 0 {
		t.Errorf("got %+v", r)
	}
}

func TestStallThatEndsForAnotherProberFirst(t *testing.T) {
	r, run := tell(Spec{Liveness, 10 * time.Second, 3}, []Run{quick(0, Passed)}), hung(10, 71)
	run.Kinds = []Kind{Liveness}
	r.Overdue(run)
	r.Add(quick(70, Passed))
	if r.Add(run); verdict(r) != WouldRestart {
		t.Error(verdict(r))
	}
}

func TestLastFailureInFlightIsNoChange(t *testing.T) {
	r, run := tell(Spec{Liveness, 10 * time.Second, 3}, []Run{hung(0, 2), hung(10, 12)}), hung(20, 22)
	run.Kinds = []Kind{Liveness}
	if r.Overdue(run); r.Summary(run.Answered).Forecasts[0].Verdict != NoChange {
		t.Error("kubelet restarts it as things are")
	}
}

func TestStallAcrossAnUpgrade(t *testing.T) {
	r, run := tell(Spec{Liveness, 10 * time.Second, 3}, []Run{quick(0, Passed)}), hung(10, 100)
	run.Kinds = []Kind{Liveness}
	r.Overdue(run)
	for callsGoOn, want := range map[bool]Verdict{true: WouldRestart, false: NoChange} {
		next := r.Store(at(15 * time.Second)).Load(callsGoOn)
		if next.Arrive(run.Answered); verdict(next) != want || next.timeouts != 1 {
			t.Errorf("with calls that go on (%t): got %+v", callsGoOn, next)
		}
	}
}

func TestOnlyAReadyContainerCanGoUnready(t *testing.T) {
	r, run := tell(Spec{Readiness, time.Second, 3}, nil), hung(0, 60)
	run.Kinds = []Kind{Readiness}
	if r.Add(run); verdict(r) != NoChange {
		t.Error(verdict(r))
	}
}

func TestSpecThatComesLate(t *testing.T) {
	r := New(time.Second)
	r.Add(hung(0, 60))
	if r.Expect([]Spec{{Liveness, 10 * time.Second, 3}}); verdict(r) != WouldRestart {
		t.Error(verdict(r))
	}
}

func TestLateSpecWithASharedStartUpCommand(t *testing.T) {
	r := New(time.Second)
	r.Add(hung(0, 60))
	if r.Expect([]Spec{{Liveness, 10 * time.Second, 3}, {Startup, 10 * time.Second, 30}}); verdict(r) != NoChange {
		t.Error(verdict(r))
	}
}

func TestStartUpProbeGivesWay(t *testing.T) {
	r := New(time.Second)
	r.Expect([]Spec{{Startup, time.Second, 30}, {Readiness, time.Second, 3}})
	before, started := r.KindsOf(at(0), false), r.KindsOf(at(0), true)
	r.Add(quick(0, Passed))
	if got := slices.Concat(before, started, r.KindsOf(at(1), false)); !slices.Equal(got, []Kind{Startup, Readiness, Readiness}) {
		t.Error(got)
	}
}

func TestOneCommandOfTwoKinds(t *testing.T) {
	type call struct {
		at   time.Duration
		kind Kind
	}
	random := rand.New(rand.NewPCG(7, 8))
	// told returns the share of the later readiness calls that are told apart.
	told := func(liveness, readiness, offset time.Duration) float64 {
		var calls []call
		for _, p := range []struct {
			kind          Kind
			period, first time.Duration
		}{{Liveness, liveness, 0}, {Readiness, readiness, offset}} {
			for tick := p.first; tick < 8*max(liveness, readiness); tick += p.period {
				calls = append(calls, call{tick + time.Duration(random.Int64N(int64(50*time.Millisecond))), p.kind})
			}
		}
		slices.SortFunc(calls, func(a, b call) int { return int(a.at - b.at) })
		r, n, of := New(time.Second), 0.0, 0.0
		r.Expect([]Spec{{Liveness, liveness, 3}, {Readiness, readiness, 3}})
		for _, c := range calls {
			r.Arrive(at(c.at))
			kinds := r.KindsOf(at(c.at), true)
			if !slices.Contains(kinds, c.kind) {
				t.Fatalf("periods %s and %s, offset %s: the %s call at %s was taken for %s", liveness, readiness, offset, c.kind, c.at, kinds)
			}
			if c.kind == Readiness && c.at > 4*max(liveness, readiness) {
				if of++; len(kinds) == 1 {
					n++
				}
			}
		}
		return n / of
	}
	for range 500 {
		period := func() time.Duration { return time.Duration(1+random.IntN(20)) * time.Second }
		told(period(), period(), time.Duration(random.IntN(2)*random.IntN(5000))*time.Millisecond)
	}
	const s = time.Second
	if got := []float64{told(10*s, 5*s, 0), told(10*s, 3*s, 500*time.Millisecond), told(10*s, 10*s, 3*s)}; got[0] < 0.5 || got[1] < 1 || got[2] > 0 {
		t.Errorf("told apart: %v", got)
	}
}

func TestStoredRecordIsTheSame(t *testing.T) {
	r := tell(Spec{Liveness, 10 * time.Second, 3}, []Run{quick(0, Passed), quick(10, Errored), quick(20, Failed), hung(30, 55)})
	data, err := json.Marshal(r.Store(time.Time{}))
	var stored Stored
	if err != nil || json.Unmarshal(data, &stored) != nil {
		t.Fatal(err)
	}
	loaded := stored.Load(true)
	for _, r := range []*Record{r, loaded} {
		r.Add(hung(55, 90))
	}
	if got, want := loaded.Summary(time.Time{}), r.Summary(time.Time{}); !reflect.DeepEqual(got, want) || want.EnforcedInARow < 4 {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
