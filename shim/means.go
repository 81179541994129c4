package shim

import (
	"sync"
	"sync/atomic"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/timeouts/policy"
)

// means are ptrace and eBPF. Security agents notice both, so neither is even
// tried unless a setting asks for it.
type means struct {
	problems *admin.Problems
	canTrace func() error

	providing sync.Mutex
	tracing   atomic.Bool
	tagger    forktag.Tagger
}

func newMeans(problems *admin.Problems) *means {
	return &means{problems: problems, canTrace: sync.OnceValue(kill.CanTrace)}
}

// provide follows a change of the settings. inForce reports whether those of
// some container satisfy a condition.
func (m *means) provide(inForce func(func(policy.Settings) bool) bool) {
	m.providing.Lock()
	defer m.providing.Unlock()
	var traceErr, tagErr error
	clean := inForce(func(s policy.Settings) bool { return s.Kill == policy.Clean })
	if clean {
		traceErr = rescue.Call(m.canTrace)
	}
	m.tracing.Store(clean && traceErr == nil)
	m.problems.Set("the node denies ptrace, so kills are at-once and can leave zombies", traceErr)

	if inForce(func(s policy.Settings) bool { return s.Daemons == policy.KillDaemons }) {
		tagErr = rescue.Call(m.tagger.Load)
	} else {
		m.tagger.Unload()
	}
	m.problems.Set("the kernel cannot tell whose a daemon is, so daemons are spared", tagErr)
}

// Means reports whether clean kills are in use, and whether daemons can be told.
func (m *means) Means() (clean, daemons bool) {
	return m.tracing.Load(), m.tagger.Loaded()
}
