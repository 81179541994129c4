package eviction

import "testing"

func TestPassesAreToldFromScrapes(t *testing.T) {
	var p Passes
	calls := func(from, to float64) {
		p.CallBegins(at(from))
		p.CallEnds(at(from + 0.001))
		p.CallBegins(at(from + 0.002))
		p.CallEnds(at(to))
	}
	want := func(now, last float64) {
		t.Helper()
		if got := p.Last(at(now)); !got.Equal(at(last)) {
			t.Errorf("at %v: want the pass of %v, got %v", now, last, got.Sub(at(0)))
		}
	}
	p.TopRead(at(0))
	calls(0.01, 0.7)
	p.PodsRead(at(0.75))
	want(1, 0.75)

	// cAdvisor's own rounds fall near scrapes, one at a time.
	p.TopRead(at(4.9))
	calls(5, 5.1)
	calls(7, 7.1)
	p.PodsRead(at(7.2))
	// Or both at once, with no call.
	p.TopRead(at(9))
	p.PodsRead(at(9.01))
	want(10, 0.75)

	// A pass that waits for the runtime is not a pass that is missing.
	p.TopRead(at(20))
	p.CallBegins(at(20.01))
	want(40, 40)
	p.CallEnds(at(41))
	p.PodsRead(at(41.1))
	want(50, 41.1)
}
