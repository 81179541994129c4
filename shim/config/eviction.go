package config

import (
	"slices"
	"time"
)

// Eviction says when a pod's grace period is preempted, to free kubelet for a hard eviction.
type Eviction struct {
	Mode Mode
	// Patience is how long a hard threshold must have stood.
	Patience time.Duration
	// Exempt selects the pods that are never preempted.
	Exempt []Selector
}

// DefaultEviction only says what it would do.
func DefaultEviction() Eviction {
	return Eviction{Mode: Audit, Patience: 15 * time.Second, Exempt: []Selector{{Namespaces: []string{"kube-system"}}}}
}

// Exempts reports whether a pod is never preempted.
func (e Eviction) Exempts(subject Subject) bool {
	return slices.ContainsFunc(e.Exempt, func(s Selector) bool { return s.Matches(subject) })
}

// ParseMode reads a mode.
func ParseMode(text string) (Mode, error) {
	return oneOf(Enforce, Audit, Off)(text)
}

// ParsePatience reads the setting eviction.patience.
func ParsePatience(text string) (time.Duration, error) {
	return parseRequired(text, "want a duration such as 15s")
}
