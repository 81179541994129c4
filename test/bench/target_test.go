package main

import (
	"math"
	"strings"
	"testing"
)

func TestVerdict(t *testing.T) {
	for measured, want := range map[float64]string{1: "met", 2: "met", 2.5: "MISSED by 0.50× (25.0% over)", math.NaN(): "MISSED"} {
		if got := (target{measured: measured, limit: 2, unit: times}).verdict(); !strings.HasPrefix(got, want) {
			t.Errorf("%v against 2: %q, want %q", measured, got, want)
		}
	}
}
