package main

import (
	"context"
	"time"
)

// minRounds is the fewest that give a median, however short the run.
const minRounds = 3

// series is the timings of one call on one route.
type series struct {
	call  call
	route *route
	took  samples
	// cpuPerCall and resident are the proxy's, once measure has run.
	cpuPerCall time.Duration
	resident   float64
}

func seriesOf(c call, routes ...*route) []*series {
	all := make([]*series, len(routes))
	for i, r := range routes {
		all[i] = &series{call: c, route: r}
	}
	return all
}

// round adds a sample to each series. A new order each time spreads the
// machine's drift, and what one call leaves to the next, over all alike.
func (b *bench) round(ctx context.Context, all []*series) error {
	for _, i := range b.order.Perm(len(all)) {
		took, err := all[i].call.time(ctx, all[i].route)
		if err != nil {
			return err
		}
		all[i].took = append(all[i].took, took)
	}
	return nil
}

func (b *bench) rounds(ctx context.Context, all []*series, length time.Duration) error {
	for n, began := 0, time.Now(); n < minRounds || time.Since(began) < length; n++ {
		if err := b.round(ctx, all); err != nil {
			return err
		}
	}
	return nil
}

// measure warms up, and then samples for length. A proxy's CPU time is taken
// over all of that, so that what it does after a reply counts too.
func (b *bench) measure(ctx context.Context, all []*series, length time.Duration) error {
	if err := b.rounds(ctx, all, b.stretch(length/10)); err != nil {
		return err
	}
	before := make([]usage, len(all))
	for i, s := range all {
		var err error
		if before[i], err = s.route.usage(); err != nil {
			return err
		}
		s.took = nil
	}
	if err := b.rounds(ctx, all, b.stretch(length)); err != nil {
		return err
	}
	for i, s := range all {
		after, err := s.route.usage()
		if err != nil {
			return err
		}
		s.cpuPerCall, s.resident = (after.cpu-before[i].cpu)/time.Duration(len(s.took)), after.resident
	}
	return nil
}
