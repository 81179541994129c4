package doctor

import (
	"testing"

	"github.com/criguard/criguard/runtime/proc"
)

func TestWhatIsTooEarlyToTell(t *testing.T) {
	const monitor, first, gone, suspect, settled = 10, 11, 12, 13, 100
	process := func(pid, parent, session int, start proc.Ticks) proc.Process {
		return proc.Process{ID: proc.ID{PID: pid, Start: start}, Parent: parent, Session: session}
	}
	for name, test := range map[string]struct {
		suspect proc.Process
		leaks   int
	}{
		"an orphan":           {process(suspect, first, gone, settled), 1},
		"a young orphan":      {process(suspect, first, gone, settled+1), 0},
		"an exec that starts": {process(suspect, monitor, monitor, settled), 0},
	} {
		app := process(first, monitor, first, 1)
		h := &containerProcesses{
			init:    first,
			members: map[int]proc.Process{first: app, suspect: test.suspect},
			node:    map[int]proc.Process{first: app, suspect: test.suspect, monitor: process(monitor, 1, monitor, 0)},
			pipes:   map[int][]proc.PipeEnd{suspect: {{Pipe: "pipe:[1]", FD: 1}}},
		}
		if got := h.leaked(settled); len(got) != test.leaks {
			t.Errorf("%s: got %v, want %d", name, got, test.leaks)
		}
	}
}
