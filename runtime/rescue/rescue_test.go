package rescue

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
)

func TestCall(t *testing.T) {
	var seen *Panic
	Observe(func(p *Panic) { seen = p; panic("the observer too") })
	before := Count()
	err := Call(func() error { panic("boom") })
	if !errors.Is(err, seen) || Count() != before+1 || seen.Message != "boom" || !strings.Contains(string(seen.Stack), "TestCall") {
		t.Errorf("got %v, and observed %+v", err, seen)
	}
	if err := Call(func() error { return context.Canceled }); !errors.Is(err, context.Canceled) || Count() != before+1 {
		t.Errorf("got %v", err)
	}
}

func TestKeep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runs := 0
		Keep(t.Context(), func(context.Context) {
			if runs++; runs < 3 {
				panic("boom")
			}
		})
		if runs != 3 {
			t.Errorf("ran %d times", runs)
		}
	})
}
