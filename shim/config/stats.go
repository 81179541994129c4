package config

import "time"

// DefaultBudget leaves a stats call time to be answered within a second.
const DefaultBudget = 700 * time.Millisecond

// Stats says when criguard answers a stats call itself.
type Stats struct {
	// Off only forwards.
	Off bool
	// Budget is how long the runtime gets. Zero always answers from cgroups.
	Budget time.Duration
}

// ParseBudget reads the setting stats.budget.
func ParseBudget(text string) (Stats, error) {
	if text == "off" {
		return Stats{Off: true}, nil
	}
	budget, err := parseRequired(text, "want a duration such as 700ms, or 0, or off")
	return Stats{Budget: budget}, err
}
