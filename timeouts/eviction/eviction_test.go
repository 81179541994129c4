package eviction

import (
	"fmt"
	"testing"
	"time"
)

func at(seconds float64) time.Time {
	return time.Unix(1e9, 0).Add(time.Duration(seconds * float64(time.Second)))
}

func TestJudge(t *testing.T) {
	// kubelet's last pass was at 100 s.
	var (
		evicted  = Stop{Pod: "evicted", Began: at(100.1), UnderSoft: true}
		draining = Stop{Pod: "draining", Began: at(80), UnderSoft: true}
		later    = Stop{Pod: "later", Began: at(106), UnderSoft: true}
	)
	with := func(s Stop, change func(*Stop)) Stop {
		change(&s)
		return s
	}
	for name, test := range map[string]struct {
		now, hardSince float64
		stops          []Stop
		want           Verdict
		pods           string
	}{
		"blocked":                      {120, 105, []Stop{draining, evicted, later}, BlockedByStop, "[evicted]"},
		"the threshold is too young":   {119, 105, []Stop{evicted}, NotBlocked, "[]"},
		"the next pass is not overdue": {112, 50, []Stop{evicted}, NotBlocked, "[]"},
		"it began with no soft threshold crossed": {
			200, 50, []Stop{with(evicted, func(s *Stop) { s.UnderSoft = false })}, Held, "[]",
		},
		"exempt": {200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Exempt = true })}, BlockedByExempt, "[evicted]"},
		"kubelet cleans up after a hard eviction": {
			130, 50, []Stop{with(draining, func(s *Stop) { s.Began = at(101) }), with(evicted, func(s *Stop) { s.Ended = at(103) })}, NotBlocked, "[]",
		},
		"one pod at a time": {200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Cut = true })}, NotBlocked, "[]"},
		"a cut did not free kubelet": {
			200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Cut, s.Ended = true, at(125) })}, Held, "[]",
		},
		"kubelet is only slow":         {140, 50, []Stop{draining}, NotBlocked, "[]"},
		"the pod was stopping already": {146, 50, []Stop{draining, later}, BlockedOrHeld, "[draining later]"},
		"nothing is in flight":         {146, 50, nil, Held, "[]"},
	} {
		s := Situation{Now: at(test.now), LastPass: at(100), HardSince: at(test.hardSince), Patience: 15 * time.Second, Stops: test.stops}
		if got, pods := s.Judge(); got != test.want || fmt.Sprint(pods) != test.pods {
			t.Errorf("%s: got %d %v", name, got, pods)
		}
		for _, lacking := range []func(*Situation){func(s *Situation) { s.HardSince = time.Time{} }, func(s *Situation) { s.LastPass = time.Time{} }} {
			s := s
			lacking(&s)
			if got, _ := s.Judge(); got != NotBlocked {
				t.Errorf("%s, with no hard threshold or no pass ever: got %d", name, got)
			}
		}
	}
}
