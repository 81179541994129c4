package health

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/criguard/criguard/shim/config"
)

const step = 50 * time.Millisecond

var (
	epoch   = time.Unix(1e9, 0)
	errSick = errors.New("sick")
)

// outcome gives the latency and the result of the nth check, sent at the given time.
type outcome func(n int, at time.Duration) (time.Duration, error)

// simulate returns the times at which the lease lapsed and came back, in turn.
func simulate(terms config.Health, length time.Duration, outcome outcome) (changes []time.Duration) {
	type check struct {
		sent, ends time.Time
		err        error
	}
	var (
		l    = newLease(epoch)
		open []check
		n    int
	)
	for at := time.Duration(0); at < length; at += step {
		now := epoch.Add(at)
		if !now.Before(l.Due(terms)) {
			latency, err := outcome(n, at)
			if latency >= checkTimeout(terms) {
				latency, err = checkTimeout(terms), errSick
			}
			l.Send(now)
			open, n = append(open, check{now, now.Add(latency), err}), n+1
		}
		open = slices.DeleteFunc(open, func(c check) bool {
			if !now.Before(c.ends) {
				l.Finish(c.sent, now, c.err)
			}
			return !now.Before(c.ends)
		})
		// Running out counts too, although it takes a failure to call that a lapse.
		if (l.Lapsed(now, terms) || now.After(l.Expires(terms))) != (len(changes)%2 == 1) {
			changes = append(changes, at)
		}
	}
	return changes
}

func randomTerms(random *rand.Rand) config.Health {
	seconds := 2 + random.IntN(60)
	return config.Health{LeaseDuration: time.Duration(seconds) * time.Second, RenewInterval: time.Duration(1+random.IntN(seconds-1)) * time.Second}
}

func TestNoFlappingWithinTheMargin(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		terms := randomTerms(random)
		longest := checkTimeout(terms) - step
		if changes := simulate(terms, 10*terms.LeaseDuration, func(int, time.Duration) (time.Duration, error) {
			return []time.Duration{0, longest, time.Duration(random.Int64N(int64(longest)))}[random.IntN(3)], nil
		}); len(changes) > 0 {
			t.Errorf("seed %d, %+v: changes at %v", seed, terms, changes)
		}
	}
}

func TestOneBadCheckChangesNothing(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 1))
		terms, bad := randomTerms(random), random.IntN(5)
		if changes := simulate(terms, 10*terms.LeaseDuration, func(n int, _ time.Duration) (time.Duration, error) {
			if n == bad {
				return []time.Duration{0, checkTimeout(terms) / 2, time.Hour}[random.IntN(3)], errSick
			}
			return time.Duration(random.Int64N(int64(checkTimeout(terms) / 2))), nil
		}); len(changes) > 0 {
			t.Errorf("seed %d, %+v: changes at %v", seed, terms, changes)
		}
	}
}

func TestLapsesOnTimeAndComesBack(t *testing.T) {
	terms := config.Health{LeaseDuration: 40 * time.Second, RenewInterval: 10 * time.Second}
	for _, latency := range []time.Duration{0, time.Hour} {
		changes := simulate(terms, 5*time.Minute, func(_ int, at time.Duration) (time.Duration, error) {
			if at > 25*time.Second && at < 115*time.Second {
				return latency, errSick
			}
			return 0, nil
		})
		if want := []time.Duration{60 * time.Second, 120 * time.Second}; !slices.Equal(changes, want) {
			t.Errorf("failures that take %s: changes at %v, want %v", latency, changes, want)
		}
	}
}

func TestOurOwnPauseIsNoLapse(t *testing.T) {
	l := newLease(epoch)
	l.Send(epoch)
	l.Finish(epoch, epoch, nil)
	if l.Lapsed(epoch.Add(time.Hour), config.Health{LeaseDuration: time.Minute, RenewInterval: time.Second}) {
		t.Error("lapsed with no failed check")
	}
}
