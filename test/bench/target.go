package main

import "fmt"

// flat is the most that a ratio may be which should be 1. The rest is room for noise.
const flat = 1.25

// target is a figure and the most that it may be.
type target struct {
	name            string
	measured, limit float64
	unit            figure
}

func (b *bench) hold(name string, measured, limit float64, unit figure) {
	b.targets = append(b.targets, target{name, measured, limit, unit})
}

func (t target) verdict() string {
	if t.measured <= t.limit {
		return "met"
	}
	over := t.measured - t.limit
	return fmt.Sprintf("MISSED by %s (%.1f%% over)", t.unit(over), 100*over/t.limit)
}

func printTargets(targets []target) {
	if len(targets) == 0 {
		return
	}
	rows := [][]string{{"TARGET", "AT MOST", "MEASURED", "RESULT"}}
	for _, t := range targets {
		rows = append(rows, []string{t.name, t.unit(t.limit), t.unit(t.measured), t.verdict()})
	}
	printTable("Targets", rows)
}
