package admin

import (
	"testing"
	"time"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probes"
)

func TestWhichHooksAreLong(t *testing.T) {
	now := time.Now()
	for name, test := range map[string]struct {
		kind         config.Kind
		mode         config.Mode
		timeout, age time.Duration
		want         bool
	}{
		"no limit":                     {config.Hook, config.Enforce, 0, longHook + time.Second, true},
		"too young":                    {config.Hook, config.Enforce, 0, longHook, false},
		"a limit that is only audited": {config.Hook, config.Audit, time.Minute, time.Hour, true},
		"within its limit":             {config.Hook, config.Enforce, 2 * time.Hour, time.Hour, false},
		"preStop":                      {config.PreStop, config.Enforce, 0, time.Hour, false},
		"a probe":                      {config.Probe, config.Audit, time.Second, time.Hour, false},
	} {
		e := probes.InFlight{Exec: &probes.Exec{Call: probes.Call{Mode: test.mode, Kind: test.kind, Timeout: test.timeout, Arrived: now.Add(-test.age)}}}
		if got := isLongHook(e, now); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
