// Package eviction decides whether kubelet's eviction loop is blocked by a slow
// soft eviction, and whose grace period to cut. It does no I/O.
package eviction

import (
	"cmp"
	"slices"
	"time"
)

const (
	// silence is how long after a pass the next, due in 10 s, counts as missed.
	silence = 13 * time.Second
	// onset is how soon after a pass the eviction that it chose reaches the runtime.
	onset = 3 * time.Second
	// cleanup covers the 30 s for which kubelet waits after an eviction, and makes no pass.
	cleanup = 35 * time.Second
	// longSilence is more than kubelet is idle for any other reason. It is
	// asked for when no stop began as the passes ceased.
	longSilence = 45 * time.Second
)

// Stop is the stopping of one pod's containers.
type Stop struct {
	// Pod is its UID.
	Pod string
	// Ended is zero while a call is in flight.
	Began, Ended time.Time
	// UnderSoft is true if a soft threshold was crossed when it began.
	UnderSoft bool
	Exempt    bool
	// Cut is true once that has been done, or in audit mode would have been.
	Cut bool
}

// Situation is what is known at one moment.
type Situation struct {
	Now time.Time
	// LastPass is when kubelet last looked at its thresholds. Zero if that has never been seen.
	LastPass time.Time
	// HardSince is zero unless a hard threshold is crossed.
	HardSince time.Time
	Patience  time.Duration
	// Stops are those in flight, and those that have ended since LastPass.
	Stops []Stop
}

// Verdict is what keeps kubelet from acting on a hard threshold.
type Verdict int

const (
	// NotBlocked means that nothing does, or that it is too early to tell.
	NotBlocked Verdict = iota
	// BlockedByStop means that one of the suspects does.
	BlockedByStop
	// BlockedByExempt means that the stop of an exempt pod does.
	BlockedByExempt
	// BlockedOrHeld means that no stop began as the passes ceased. kubelet waits
	// for one of the suspects, which was stopping already, or for a sleep or HTTP hook.
	BlockedOrHeld
	// Held means that kubelet waits for something that makes no call, such as those hooks.
	Held
)

// Judge returns the verdict, and the pods that it is about.
func (s Situation) Judge() (Verdict, []string) {
	quiet := s.Now.Sub(s.LastPass)
	if s.HardSince.IsZero() || s.Now.Sub(s.HardSince) < s.Patience || s.LastPass.IsZero() || quiet < silence {
		return NotBlocked, nil
	}
	// The pass makes two readings if it frees disk space first, and the stop follows the second.
	atOnset := func(stop Stop) bool { return stop.Began.Sub(s.LastPass).Abs() < onset }
	if slices.ContainsFunc(s.Stops, func(stop Stop) bool {
		return (atOnset(stop) || stop.Cut) && s.Now.Sub(cmp.Or(stop.Ended, s.Now)) < cleanup && (stop.Cut || !stop.Ended.IsZero())
	}) {
		// The pod that kubelet waits for may be this one, and on its way out.
		return NotBlocked, nil
	}

	inFlight := func(keep func(Stop) bool) (pods []string) {
		for _, stop := range s.Stops {
			if stop.Ended.IsZero() && stop.UnderSoft && keep(stop) {
				pods = append(pods, stop.Pod)
			}
		}
		return pods
	}
	// If one of those is exempt, cutting another might not help.
	if exempt := inFlight(func(stop Stop) bool { return atOnset(stop) && stop.Exempt }); len(exempt) > 0 {
		return BlockedByExempt, exempt
	}
	if suspects := inFlight(atOnset); len(suspects) > 0 {
		return BlockedByStop, suspects
	}
	if quiet < longSilence {
		return NotBlocked, nil
	}
	if suspects := inFlight(func(stop Stop) bool { return !stop.Exempt }); len(suspects) > 0 && !slices.ContainsFunc(s.Stops, atOnset) {
		return BlockedOrHeld, suspects
	}
	return Held, nil
}
