package shim

import (
	"sync"
	"sync/atomic"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/admin"
)

// features are ptrace and eBPF. Security agents notice both, so neither is even
// tried unless a setting asks for it.
type features struct {
	problems *admin.Problems
	canTrace func() error

	providing sync.Mutex
	tracing   atomic.Bool
	tagger    forktag.Tagger
}

func newFeatures(problems *admin.Problems) *features {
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
	f.tracing.Store(clean && traceErr == nil)
	f.problems.Set("the node denies ptrace, so kills are at-once and can leave zombies", traceErr)

	if inForce(func(s config.Settings) bool { return s.Daemons == config.KillDaemons }) {
		tagErr = rescue.Call(f.tagger.Load)
	} else {
		f.tagger.Unload()
	}
	f.problems.Set("the kernel cannot tell whose a daemon is, so daemons are spared", tagErr)
}

// Features reports whether clean kills are in use, and whether daemons can be told.
func (f *features) Features() (clean, daemons bool) {
	return f.tracing.Load(), f.tagger.Loaded()
}
