package preempt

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
		deleted  = Stop{Pod: "deleted", Began: at(100.5), UnderSoft: true, NotEvicted: true}
		restart  = Stop{Pod: "restart", Began: at(100.5), UnderSoft: true, Restart: true}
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
		"one pod at a time":                  {200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Preempted = at(190) })}, NotBlocked, "[]"},
		"a preempted pod does not end":       {200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Preempted = at(120) })}, BlockedByPreempted, "[evicted]"},
		"a stop just before the pass":        {120, 50, []Stop{with(draining, func(s *Stop) { s.Began = at(99) })}, NotBlocked, "[]"},
		"an exempt pod was stopping already": {146, 50, []Stop{draining, {Pod: "exempt", Began: at(70), Exempt: true}}, BlockedByExempt, "[exempt]"},
		"a stop of who knows what":           {120, 50, []Stop{evicted, {Began: at(100.2)}}, BlockedByExempt, "[]"},
		"a preemption did not free kubelet": {
			200, 50, []Stop{draining, with(evicted, func(s *Stop) { s.Preempted, s.Ended = at(123), at(125) })}, Held, "[]",
		},
		"a deletion as the passes ceased":                   {120, 105, []Stop{deleted, evicted}, BlockedByStop, "[evicted]"},
		"only that deletion":                                {120, 105, []Stop{deleted}, NotBlocked, "[]"},
		"the deleted pod is all that is left":               {146, 50, []Stop{deleted}, BlockedByExempt, "[deleted]"},
		"kubelet has chosen a pod that was deleted earlier": {146, 50, []Stop{with(deleted, func(s *Stop) { s.Began = at(80) })}, BlockedOrHeld, "[deleted]"},
		"a restart as the passes ceased":                    {120, 105, []Stop{restart, evicted}, BlockedByStop, "[evicted]"},
		"the restart is all that is left":                   {146, 50, []Stop{restart}, BlockedByExempt, "[restart]"},
		"the restart began earlier":                         {146, 50, []Stop{with(restart, func(s *Stop) { s.Began = at(80) })}, BlockedByExempt, "[restart]"},
		"the deleted pod has just ended":                    {161, 50, []Stop{draining, with(deleted, func(s *Stop) { s.Ended = at(160) })}, NotBlocked, "[]"},
		"it may be another":                                 {146, 50, []Stop{deleted, draining}, BlockedByExempt, "[deleted]"},
		"kubelet is only slow":                              {140, 50, []Stop{draining}, NotBlocked, "[]"},
		"the pod was stopping already":                      {146, 50, []Stop{draining, later}, BlockedOrHeld, "[draining]"},
		"nothing is in flight":                              {146, 50, nil, Held, "[]"},
	} {
		s := Situation{Now: at(test.now), LastPass: at(100), HardSince: at(test.hardSince), HardTimeout: 15 * time.Second, SoftDue: true, Stops: test.stops}
		if got, pods := s.Judge(); got != test.want || fmt.Sprint(pods) != test.pods {
			t.Errorf("%s: got %d %v", name, got, pods)
		}
		for condition, lacking := range map[string]func(*Situation){
			"no hard threshold":        func(s *Situation) { s.HardSince = time.Time{} },
			"no pass ever":             func(s *Situation) { s.LastPass = time.Time{} },
			"a recent sign of life":    func(s *Situation) { s.LastSign = s.Now.Add(-12 * time.Second) },
			"no soft eviction was due": func(s *Situation) { s.SoftDue = false },
		} {
			s := s
			lacking(&s)
			if got, _ := s.Judge(); got == BlockedByStop || got == BlockedOrHeld {
				t.Errorf("%s, with %s: got %d", name, condition, got)
			}
		}
	}
}
