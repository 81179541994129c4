package preempt

import "testing"

func TestPassesAreToldFromScrapes(t *testing.T) {
	var p Passes
	calls := func(from, to float64) {
		p.CallBegins(at(from))
		p.CallEnds(at(from + 0.001))
		p.CallBegins(at(from + 0.002))
		p.CallEnds(at(to))
	}
	pass := func(from float64) {
		p.TopRead(at(from))
		calls(from+0.01, from+0.2)
		p.PodsRead(at(from + 0.25))
	}
	want := func(now, last, sign float64) {
		t.Helper()
		if gotLast, gotSign := p.Last(at(now)); gotLast.Sub(at(last)).Abs() > skew || gotSign.Sub(at(sign)).Abs() > skew {
			t.Errorf("at %v: want a pass at %v and a sign at %v, got %v and %v", now, last, sign, gotLast.Sub(at(0)), gotSign.Sub(at(0)))
		}
	}
	pass(0)
	want(1, 0, 0)

	// cAdvisor's own rounds fall near scrapes, one at a time, or both with no call.
	p.TopRead(at(4.9))
	calls(5, 5.1)
	calls(7, 7.1)
	p.PodsRead(at(7.2))
	p.TopRead(at(9))
	p.PodsRead(at(9.01))
	want(10, 0, 0)

	// A pass is so slow that its second half does not count.
	p.TopRead(at(10.3))
	calls(10.31, 10.5)
	p.PodsRead(at(12))
	want(20, 0, 12)

	// The next removes an image for a long while.
	pass(22)
	p.RemovalBegins(at(22.5))
	want(60, 22, 60)
	p.RemovalEnds(at(61))
	pass(61.1)
	want(62, 61.1, 61.1)

	// kubelet is blocked. Its routine collection and one false pass do not hide since when.
	p.StopBegins(at(61.5))
	p.RemovalBegins(at(100))
	want(101, 61.1, 61.1)
	p.RemovalEnds(at(102))
	pass(200)
	want(201, 61.1, 200)
	// It goes on by itself, or after a stop.
	pass(210.3)
	want(211, 210.3, 210.3)
	p.StopBegins(at(211))
	p.StopEnds(at(300))
	pass(301)
	want(302, 301, 301)

	// A pass that waits for the runtime is not a pass that is missing.
	p.TopRead(at(311.3))
	p.CallBegins(at(311.31))
	want(340, 301, 340)
}
