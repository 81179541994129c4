package containerd

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestStuckStartsHoldUpOthersOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		one := make(turns, 1)
		take := func(maxWait, want time.Duration) func() {
			began := time.Now()
			end := one.take(t.Context(), maxWait)
			if waited := time.Since(began); waited != want {
				t.Errorf("waited %s, want %s", waited, want)
			}
			return end
		}
		take(time.Hour, 0)()
		late := take(time.Hour, 0)
		take(time.Hour, turnLength)
		// A turn is given back only once.
		late()
		take(time.Millisecond, time.Millisecond)()
		take(time.Hour, turnLength-time.Millisecond)()
	})
}
