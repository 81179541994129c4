package main

import (
	"math"
	"slices"
	"time"
)

// samples are repeated measurements of one thing. There must be at least one.
type samples []time.Duration

// quantile is by nearest rank, so it is always a sample. Below 100 samples p99 is the worst.
func (s samples) quantile(percent int) time.Duration {
	rank := int(math.Ceil(float64(percent*len(s)) / 100))
	return slices.Sorted(slices.Values(s))[max(rank, 1)-1]
}

func (s samples) median() time.Duration {
	return s.quantile(50)
}

func (s samples) p99() time.Duration {
	return s.quantile(99)
}

func (s samples) mean() time.Duration {
	var sum time.Duration
	for _, d := range s {
		sum += d
	}
	return sum / time.Duration(len(s))
}

func ratio(a, b time.Duration) float64 {
	return float64(a) / float64(b)
}
