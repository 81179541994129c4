package evictionsignal

import "time"

// Reading is a signal beside kubelet's thresholds for it.
type Reading struct {
	Signal
	// Hard and Soft are nil where kubelet has none.
	Hard, Soft *Threshold
}

// Threshold is one of kubelet's, with a percentage applied to the signal's capacity.
type Threshold struct {
	Value uint64
	// CrossedSince is zero unless less than Value is available.
	CrossedSince time.Time
	// Grace is how long a soft threshold must stand before kubelet evicts.
	Grace time.Duration
}

// Crossed is false of a nil threshold.
func (t *Threshold) Crossed() bool {
	return t != nil && !t.CrossedSince.IsZero()
}
