package install

import (
	"errors"
	"strings"
	"testing"

	"github.com/criguard/criguard/shim/config"
)

func TestInstallInAnImage(t *testing.T) {
	for dryRun, want := range map[bool]error{false: ErrByHand, true: nil} {
		m, out := newMachine(t, nil)
		m.DryRun = dryRun
		if err := m.Install(t.Context(), true); !errors.Is(err, want) {
			t.Errorf("dry run %t: got %v, want %v", dryRun, err, want)
		}
		if text := out.String(); !strings.Contains(text, "systemd is not running") || !strings.Contains(text, "mode: enforce") || strings.Contains(text, "%!") {
			t.Errorf("printed:\n%s", text)
		}
		if files := filesOf(t, m); len(files) > 0 {
			t.Errorf("wrote %q", files)
		}
	}
}

func TestAnExistingConfigIsKept(t *testing.T) {
	for text, want := range map[string]string{newConfig(false): "audit", newConfig(true): "enforce", "": "enforce", "exec: {mode: off}": "off"} {
		m, _ := newMachine(t, map[string]string{config.SystemFile: text})
		if steps, mode, err := m.planConfig(false); len(steps) > 0 || mode != want || err != nil {
			t.Errorf("%q: got %d steps, mode %q, %v; want mode %q", text, len(steps), mode, err, want)
		}
	}
}
