package turns

import (
	"context"
	"crypto/rand"
	"testing"
	"testing/synctest"
	"time"
)

func TestBlockedWorkHoldsUpOthersOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		const length = 200 * time.Millisecond
		idle := false
		one := newQueue(length, 1, func() bool { return idle })
		take := func(maxWait, want time.Duration) func() {
			ctx, cancel := context.WithTimeout(t.Context(), maxWait)
			defer cancel()
			began := time.Now()
			end := one.Take(ctx, rand.Text())
			if waited := time.Since(began); waited != want {
				t.Errorf("waited %s, want %s", waited, want)
			}
			return end
		}
		take(time.Hour, 0)()
		late := take(time.Hour, 0)
		take(time.Hour, length)
		// A turn is given back only once.
		late()
		take(time.Millisecond, time.Millisecond)()
		take(time.Hour, length-time.Millisecond)
		idle = true
		take(time.Hour, idleInterval)()
	})
}

func TestAnOwnerThatIsBlockedTakesNoMoreTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		const length = 200 * time.Millisecond
		one := newQueue(length, 1, func() bool { return false })
		began := time.Now()
		end := one.Take(t.Context(), "stuck")
		time.Sleep(length)
		synctest.Wait()
		for range 100 {
			one.Take(t.Context(), "stuck")
		}
		one.Take(t.Context(), "healthy")()
		if waited := time.Since(began); waited != length {
			t.Errorf("the healthy one began after %s", waited)
		}
		end()
		defer one.Take(t.Context(), "stuck")()
		if len(one.taken) != 1 {
			t.Error("it takes no turn after its work has ended")
		}
	})
}
