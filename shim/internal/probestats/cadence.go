package probestats

import (
	"slices"
	"time"
)

const (
	// remembered covers two periods of two probes with one command, with
	// kubelet's three tries each.
	remembered = 16
	// jitter is how far from kubelet's tick a call may arrive.
	jitter = 150 * time.Millisecond
)

// cadence finds a probe's period, which CRI does not tell, from when its calls
// arrive. A liveness and a readiness probe often share a command, so the gaps
// between calls will not do.
type cadence struct {
	arrivals []time.Time
	// period is zero until known.
	period   time.Duration
	inFlight int
	// late is when the latest call ended that took longer than the period.
	late time.Time
}

// add looks for the fewest whole seconds at which the last three calls are spaced.
func (c *cadence) add(at time.Time) {
	for _, earlier := range slices.Backward(c.arrivals) {
		period := at.Sub(earlier).Round(time.Second)
		if period == 0 || !c.has(at.Add(-period)) || !c.has(at.Add(-2*period)) {
			continue
		}
		// The period grows when a start-up probe gives way to the others, but
		// calls that hang are further apart too.
		if c.period == 0 || period < c.period || c.inFlight == 0 && c.late.Before(at.Add(-2*period)) {
			c.period = period
		}
		break
	}
	if len(c.arrivals) == remembered {
		c.arrivals = slices.Delete(c.arrivals, 0, 1)
	}
	c.arrivals = append(c.arrivals, at)
	c.inFlight++
}

func (c *cadence) end(run Run) {
	c.inFlight--
	if c.period > 0 && run.Answered.Sub(run.Arrived) > c.period-jitter {
		c.late = run.Answered
	}
}

func (c *cadence) has(at time.Time) bool {
	return slices.ContainsFunc(c.arrivals, func(t time.Time) bool { return t.Sub(at).Abs() <= jitter })
}
