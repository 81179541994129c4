package proctree

import (
	"maps"

	"github.com/criguard/criguard/runtime/proc"
)

// holders returns the tied and loose processes that hold one of the exec's
// output pipes.
func (f *Family) holders(r *reading) ([]proc.Process, error) {
	// Once members begin to die, the count behind a deduction goes stale, so
	// the pipes are settled once.
	if len(f.outputs) == 0 {
		outputs, err := r.outputs()
		if err != nil {
			return nil, err
		}
		f.outputs = outputs
	}
	var holders []proc.Process
	for _, p := range r.filter(func(p proc.Process) bool { return !r.stranger(p) }) {
		pipes, err := r.pipesOf(p.PID)
		if err != nil {
			return nil, err
		}
		if f.outputs.hasAny(pipes) {
			holders = append(holders, p)
		}
	}
	return holders, nil
}

func (r *reading) stranger(p proc.Process) bool {
	return !r.tied.has(p.PID) && r.foreign.has(p.Session)
}

// outputs returns the exec's output pipes that no stranger holds. A probe that
// writes to /proc/1/fd/1 holds the app's pipe, and that ties no one to it.
func (r *reading) outputs() (set[string], error) {
	monitored, err := r.pipesOf(r.exec.Monitor)
	if err != nil {
		return nil, err
	}
	read := set[string]{}
	read.add(monitored...)

	ofTied, err := r.heldBy(read, r.filter(func(p proc.Process) bool { return r.tied.has(p.PID) }))
	if err != nil {
		return nil, err
	}
	ofLoose, err := r.heldBy(read, r.loose())
	if err != nil || len(ofTied)+len(ofLoose) == 0 {
		return nil, err
	}
	ofStrangers, err := r.heldBy(read, r.filter(func(p proc.Process) bool {
		return r.stranger(p) && p.PID != r.exec.Monitor
	}))
	if err != nil {
		return nil, err
	}

	maps.DeleteFunc(ofLoose, func(pipe string, _ struct{}) bool { return ofTied.has(pipe) || ofStrangers.has(pipe) })
	outputs := maps.Clone(ofTied)
	if len(ofLoose) > 0 && (r.exec.Shared == nil || r.mustBeOurs(ofLoose, ofTied)) {
		maps.Copy(outputs, ofLoose)
	}
	maps.DeleteFunc(outputs, func(pipe string, _ struct{}) bool { return ofStrangers.has(pipe) })
	return outputs, nil
}

// heldBy returns those of pipes that any of processes holds.
func (r *reading) heldBy(pipes set[string], processes []proc.Process) (set[string], error) {
	held := set[string]{}
	for _, p := range processes {
		own, err := r.pipesOf(p.PID)
		if err != nil {
			return nil, err
		}
		for _, pipe := range own {
			if pipes.has(pipe) {
				held.add(pipe)
			}
		}
	}
	return held, nil
}

// mustBeOurs decides about pipes that only loose processes hold, as after
// `setsid daemon & exit`. They are the exec's if it has that many outputs open
// besides those found, and none of their holders can be another exec starting.
func (r *reading) mustBeOurs(pipes, ofTied set[string]) bool {
	for _, p := range r.loose() {
		// outputs has read these already.
		if own, _ := r.pipesOf(p.PID); pipes.hasAny(own) && !r.orphaned(p) {
			return false
		}
	}
	// Of the pipes that tied processes hold, only the app's log is surely not an output.
	found := maps.Clone(ofTied)
	for _, log := range r.kernel.Outputs(r.exec.Host.Init) {
		delete(found, log)
	}
	return len(found)+len(pipes) <= r.exec.Shared.OpenOutputs()
}

// orphaned reports whether p's line of parents ends at a reaper that is older
// than the exec. That of another exec ends at runc or at the monitor.
func (r *reading) orphaned(p proc.Process) bool {
	for range r.Processes {
		parent, ok := r.byPID[p.Parent]
		if !ok {
			outside, err := r.kernel.Read(p.Parent)
			return err == nil && outside.PID != r.exec.Monitor && outside.Start < r.notBefore
		}
		if !r.eligible(parent) {
			return true
		}
		p = parent
	}
	return false
}
