package turns

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestBlockedWorkHoldsUpOthersOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		const length = 200 * time.Millisecond
		idle := false
		one := &Queue{length: length, taken: make(chan struct{}, 1), first: make(chan struct{}, 1), idle: func() bool { return idle }}
		take := func(maxWait, want time.Duration) func() {
			ctx, cancel := context.WithTimeout(t.Context(), maxWait)
			defer cancel()
			began := time.Now()
			end := one.Take(ctx)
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
