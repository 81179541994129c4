package doctor

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestACheckThatNeverReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), examTimeout)
		defer cancel()
		release := make(chan []Finding)
		defer close(release)
		checks := []check{{"hung", func(context.Context) []Finding { return <-release }}}
		// Several, as a select would pick one of them by luck.
		for range 20 {
			checks = append(checks, check{"quick", func(context.Context) []Finding { return ok("") }})
		}
		if err := runAll(ctx, checks).Err(); err == nil || err.Error() != "doctor found 1 failure" {
			t.Errorf("got %v, want the hung check alone to fail", err)
		}
	})
}
