package probestats

import (
	"testing"
	"time"
)

func TestCannotRunCountsPeriodsNotTries(t *testing.T) {
	for name, test := range map[string]struct {
		period, try time.Duration
		probes      int
	}{
		"quick tries":                {10 * time.Second, 50 * time.Millisecond, 1},
		"tries that fill the period": {time.Second, 900 * time.Millisecond, 1},
		"two probes":                 {10 * time.Second, 50 * time.Millisecond, 2},
	} {
		r, now := New(time.Second), time.Duration(0)
		for period := 1; period <= 5; period++ {
			got := 0
			for range tries {
				for range test.probes {
					r.Arrive(at(now))
					got, _ = r.CannotRun(at(now), at(now+test.try), at(now))
				}
				now += test.try + time.Millisecond
			}
			if got != period {
				t.Errorf("%s: period %d counted as %d", name, period, got)
			}
			now = max(now, time.Duration(period)*test.period)
		}
	}
}

func TestCannotRunNeedsEvidence(t *testing.T) {
	r := New(time.Second)
	for i, step := range []struct {
		now, otherRan time.Duration
		want          int
	}{
		{0, -time.Second, 0},
		// All that the runtime ran came before the first error.
		{10 * time.Second, -time.Second, 0},
		{20 * time.Second, 15 * time.Second, 3},
		// It has run nothing for too long.
		{80 * time.Second, 15 * time.Second, 0},
	} {
		if got, _ := r.CannotRun(at(step.now), at(step.now), at(step.otherRan)); got != step.want {
			t.Errorf("step %d: got %d, want %d", i, got, step.want)
		}
	}
	r.Add(Run{Ran: &Span{}})
	r.CannotRun(at(90*time.Second), at(90*time.Second), time.Time{})
	if got, _ := r.CannotRun(at(100*time.Second), at(100*time.Second), at(95*time.Second)); got != 2 {
		t.Errorf("a run should begin the count anew, got %d", got)
	}
}
