package main

import (
	"testing"
	"time"
)

func TestQuantiles(t *testing.T) {
	for _, c := range []struct{ count, median, p99 time.Duration }{{1, 1, 1}, {5, 3, 5}, {99, 50, 99}, {100, 50, 99}, {1000, 500, 990}} {
		var s samples
		for d := c.count; d > 0; d-- {
			s = append(s, d)
		}
		if s.median() != c.median || s.p99() != c.p99 {
			t.Errorf("1 to %d: median %d and p99 %d, want %d and %d", c.count, s.median(), s.p99(), c.median, c.p99)
		}
	}
}
