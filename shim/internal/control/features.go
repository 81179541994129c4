package control

import (
	"sync"
	"sync/atomic"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/problems"
)

// features are ptrace and eBPF. Security agents notice both, so neither is even
// tried unless a setting asks for it.
type features struct {
	problems *problems.List
	canTrace func() error

	needsForkTags atomic.Bool
	tagger        forktag.Tagger

	providing sync.Mutex
	// clean and daemons are set while a setting asks for them, and the node allows it.
	clean, daemons atomic.Bool
}

func newFeatures(problems *problems.List) *features {
	return &features{problems: problems, canTrace: sync.OnceValue(kill.CanTrace)}
}

// provide follows a change of the settings. inForce reports whether those of
// some container satisfy a condition.
func (f *features) provide(inForce func(func(config.Settings) bool) bool) {
	f.providing.Lock()
	defer f.providing.Unlock()
	var traceErr, tagErr error
	clean := inForce(func(s config.Settings) bool { return s.Kill == config.Clean })
	if clean {
		traceErr = rescue.Call(f.canTrace)
	}
	f.clean.Store(clean && traceErr == nil)
	f.problems.Set("the node denies ptrace, so a hung exec loses only the processes that the runtime itself would kill", traceErr)

	daemons := inForce(func(s config.Settings) bool { return s.Daemons == config.KillDaemons })
	if daemons && f.needsForkTags.Load() {
		tagErr = rescue.Call(f.tagger.Load)
	} else {
		f.tagger.Unload()
	}
	f.daemons.Store(daemons && tagErr == nil)
	f.problems.Set("the kernel cannot tell which exec started a daemon, so daemons are spared", tagErr)
}

// Features reports whether clean kills are in use, and whether daemons are killed.
func (f *features) Features() (clean, daemons bool) {
	return f.clean.Load(), f.daemons.Load()
}

// CanTrace does not depend on the settings in force, as an exec keeps those that it arrived under.
func (f *features) CanTrace() bool {
	return rescue.Call(f.canTrace) == nil
}

// ForkTags returns nil unless the eBPF program is loaded.
func (f *features) ForkTags(host *index.Host) proctree.ForkTags {
	// It fails if the container has stopped, and then so does the exec.
	if !f.tagger.Loaded() || f.tagger.AddRuntime(host.Monitor) != nil {
		return nil
	}
	return &f.tagger
}
