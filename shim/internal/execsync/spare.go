package execsync

import (
	"slices"
	"strings"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
)

// maxSpared is how many of a probe's spared processes are on record. The earliest are kept.
const maxSpared = 256

// judge tells a leak from an app that a probe has started. Either may be the
// daemon of a run that overran, or hold the output of one that exited in time.
//
// An app starts once, and a leak repeats. So a process is a duplicate only if an
// earlier run left one with the same command line, and that one still lives. With
// no record, as for a hook or after a restart, there are none.
//
// A judge serves one run, and never changes its mind about a process.
type judge struct {
	probe *probe
	// earlier has the command lines of what earlier runs left, each with its
	// earliest start. It is read once, so that a run is not compared with itself.
	earlier map[string]proc.Ticks
	// duplicate has the verdicts so far, by pid.
	duplicate map[int]bool
}

func newJudge(p *probe) *judge {
	return &judge{probe: p, duplicate: map[int]bool{}}
}

// duplicates returns those of candidates, which are oldest first, that are a leak.
// It puts the others on the probe's record.
func (j *judge) duplicates(table *proctree.Table, candidates []proc.Process) []proc.Process {
	if j.probe == nil || len(candidates) == 0 {
		return nil
	}
	if j.earlier == nil {
		j.earlier = map[string]proc.Ticks{}
		for _, p := range table.Subtrees(j.probe.sparedProcesses()) {
			if line := joined(p); line != "" && (j.earlier[line] == 0 || p.Start < j.earlier[line]) {
				j.earlier[line] = p.Start
			}
		}
	}
	repeats := func(p proc.Process) bool {
		first, found := j.earlier[joined(p)]
		return found && first < p.Start
	}
	var spared []proc.ID
	for _, p := range candidates {
		if _, judged := j.duplicate[p.PID]; judged {
			continue
		}
		// A process shares its parent's fate. Subshells all have their script's command
		// line, so it takes what runs below one to tell that it repeats.
		duplicate, judged := j.duplicate[p.Parent]
		if !judged {
			duplicate = !slices.ContainsFunc(table.Subtrees([]proc.ID{p.ID}), func(p proc.Process) bool { return !repeats(p) })
		}
		if j.duplicate[p.PID] = duplicate; !duplicate {
			spared = append(spared, p.ID)
		}
	}
	j.probe.spare(spared)
	return slices.DeleteFunc(slices.Clone(candidates), func(p proc.Process) bool { return !j.duplicate[p.PID] })
}

func joined(p proc.Process) string {
	return strings.Join(commandLine(p), "\x00")
}

func (p *probe) sparedProcesses() []proc.ID {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.spared)
}

func (p *probe) spare(more []proc.ID) {
	if len(more) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spared = append(slices.DeleteFunc(p.spared, func(id proc.ID) bool { return !id.Runs() }), more...)
	p.spared = p.spared[:min(len(p.spared), maxSpared)]
}
