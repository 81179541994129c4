package config

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

const (
	// These are kubelet's defaults, for a node where its settings are unknown.
	defaultLeaseDuration = 40 * time.Second
	maxRenewInterval     = 10 * time.Second
	// minPeriod keeps a slip of the unit from flooding the runtime.
	minPeriod = 100 * time.Millisecond
)

// Health is the terms of the lease on the runtime's health. Zero means the default.
type Health struct {
	LeaseDuration, RenewInterval time.Duration
}

// Terms fills in the defaults from kubelet's nodeLeaseDurationSeconds and
// nodeStatusUpdateFrequency, which are zero if unknown. If the interval is not
// below the duration it returns an error, and terms with the default interval.
func (h Health) Terms(kubeletLease, kubeletStatus time.Duration) (Health, error) {
	terms := Health{LeaseDuration: cmp.Or(h.LeaseDuration, max(kubeletLease, 0), defaultLeaseDuration)}
	terms.RenewInterval = min(maxRenewInterval, cmp.Or(max(kubeletStatus, 0), maxRenewInterval), terms.LeaseDuration/4)
	if h.RenewInterval >= terms.LeaseDuration {
		return terms, fmt.Errorf("renewInterval %s must be below the lease's duration, %s", h.RenewInterval, terms.LeaseDuration)
	}
	terms.RenewInterval = cmp.Or(h.RenewInterval, terms.RenewInterval)
	return terms, nil
}

// ParsePeriod reads a duration that must be set, and not be tiny.
func ParsePeriod(text string) (time.Duration, error) {
	d, err := parseRequired(text, "want a duration such as 10s")
	if err == nil && d < minPeriod {
		return 0, errors.New("want 100ms or more")
	}
	return d, err
}
