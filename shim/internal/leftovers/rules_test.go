package leftovers

import (
	"testing"
	"time"
)

func TestGrace(t *testing.T) {
	const childGrace = 2 * time.Minute
	crictl, aks, gone := 2*time.Second, 15*time.Minute, -time.Second
	for name, test := range map[string]struct {
		finishing int
		run       terms
		want      time.Duration
	}{
		"the first run":                    {0, terms{childGrace: childGrace}, childGrace},
		"cut short by the caller":          {0, terms{childGrace: childGrace, callerLeft: &crictl}, crictl},
		"not drawn out by the caller":      {0, terms{childGrace: childGrace, callerLeft: &aks}, childGrace},
		"a caller that has given up":       {0, terms{childGrace: childGrace, callerLeft: &gone}, 0},
		"childGrace is 0":                  {0, terms{callerLeft: &aks}, 0},
		"a second run":                     {1, terms{childGrace: childGrace, copies: 1}, 0},
		"a second, of two probes":          {1, terms{childGrace: childGrace, copies: 2}, childGrace},
		"a third, with a start-up probe":   {2, terms{childGrace: childGrace, copies: 3}, 0},
		"any hook":                         {5, terms{childGrace: childGrace, hook: true}, childGrace},
		"on CRI-O":                         {0, terms{childGrace: childGrace, runtimeKillsGroup: true}, 0},
		"on CRI-O, over budget":            {0, terms{childGrace: childGrace, runtimeKillsGroup: true, overBudget: true}, 0},
		"over budget, as long as a caller": {1, terms{overBudget: true, callerLeft: &aks}, aks},
		"over budget, with no deadline":    {1, terms{overBudget: true}, childGrace},
	} {
		if got := grace(tally{finishing: test.finishing}, test.run); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestAContainerHasRoomForSixteenFinishingRuns(t *testing.T) {
	probe, hook := terms{childGrace: time.Minute}, terms{childGrace: time.Minute, hook: true}
	if got := grace(tally{finishingInContainer: 15}, probe); got != time.Minute {
		t.Errorf("the 16th run got %s", got)
	}
	if got := grace(tally{finishingInContainer: 16}, probe); got != 0 {
		t.Errorf("the 17th run got %s", got)
	}
	probe.repeats = true
	if got := grace(tally{finishingInContainer: 16}, probe); got != time.Minute {
		t.Errorf("a command that repeats got %s", got)
	}
	if got := grace(tally{finishingInContainer: 16}, hook); got != time.Minute {
		t.Errorf("a hook got %s", got)
	}
}

// spare is what is left under a limit.
type spare struct{ memory, tasks uint64 }

func (s spare) HasMemory(bytes uint64) bool { return bytes <= s.memory }
func (s spare) HasRoom(tasks uint64) bool   { return tasks <= s.tasks }

func TestInTheWay(t *testing.T) {
	const mib = 1 << 20
	plenty, big := spare{1000 * mib, 1000}, footprint{memory: 60 * mib, tasks: 20}
	for name, test := range map[string]struct {
		earlier        footprint
		container, pod spare
		want           bool
	}{
		"both fit":                   {big, spare{60 * mib, 20}, plenty, false},
		"it holds a lock":            {footprint{holdsLock: true, tasks: 1}, plenty, plenty, true},
		"memory for one":             {big, spare{59 * mib, 1000}, plenty, true},
		"pids for one, in the pod":   {big, plenty, spare{1000 * mib, 19}, true},
		"no pids for the runtime":    {footprint{tasks: 2}, spare{1000 * mib, 7}, plenty, true},
		"no memory for the runtime":  {footprint{tasks: 2}, spare{mib, 1000}, plenty, true},
		"nothing of it, and no room": {footprint{}, spare{}, spare{}, false},
	} {
		if got := inTheWay(test.earlier, test.container, test.pod); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestOverBudget(t *testing.T) {
	for state, want := range map[tally]bool{
		{}:                             false,
		{open: 2}:                      false,
		{open: 3}:                      true,
		{zombies: 99}:                  false,
		{zombies: 100}:                 true,
		{zombies: 9, pidLimit: 100}:    false,
		{zombies: 10, pidLimit: 100}:   true,
		{zombies: 100, pidLimit: 4096}: true,
		{zombies: 1, pidLimit: 5}:      true,
		{pidLimit: 5}:                  false,
	} {
		if got := overBudget(state); got != want {
			t.Errorf("%+v: got %t", state, got)
		}
	}
}
