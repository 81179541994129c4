package turns

import (
	"context"
	"crypto/rand"
	"sync/atomic"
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

func TestAnOwnerThatIsBlockedStepsOutOfTheLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		const length = 200 * time.Millisecond
		one := newQueue(length, 1, func() bool { return false })
		end := one.Take(t.Context(), "stuck")
		time.Sleep(length)
		synctest.Wait()
		var begun atomic.Int32
		for range 100 {
			go func() {
				defer one.Take(t.Context(), "stuck")()
				begun.Add(1)
			}()
		}
		time.Sleep(time.Minute)
		began := time.Now()
		one.Take(t.Context(), "healthy")()
		if waited := time.Since(began); waited > 0 || begun.Load() > 0 {
			t.Errorf("the healthy one has waited %s, and %d of the others have begun", waited, begun.Load())
		}
		end()
		time.Sleep(time.Second)
		if begun.Load() != 100 {
			t.Errorf("%d have begun after the blocked work ended", begun.Load())
		}
	})
}
