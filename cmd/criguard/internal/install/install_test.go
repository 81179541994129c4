package install

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/criguard/criguard/shim/config"
)

func TestInstallInAnImage(t *testing.T) {
	for dryRun, want := range map[bool]error{false: ErrByHand, true: nil} {
		m, out := newMachine(t, nil)
		m.DryRun = dryRun
		if err := m.Install(t.Context(), Options{Enforce: true}); !errors.Is(err, want) {
			t.Errorf("dry run %t: got %v, want %v", dryRun, err, want)
		}
		if text := out.String(); !strings.Contains(text, "systemd is not running") || !strings.Contains(text, "mode: enforce") ||
			!strings.Contains(text, KubeconfigVariable) || strings.Contains(text, "%!") {
			t.Errorf("printed:\n%s", text)
		}
		if files := filesOf(t, m); len(files) > 0 {
			t.Errorf("wrote %q", files)
		}
	}
}

func TestModeAndItsDefault(t *testing.T) {
	const none = "(none)"
	for name, test := range map[string]struct {
		file, recorded   string
		enforce, running bool
		// want is the mode, the default mode and the mode of eviction.
		want string
	}{
		"new":                                 {none, none, false, false, "audit audit audit"},
		"new, with --enforce":                 {none, none, true, false, "enforce enforce enforce"},
		"new, over an old record":             {none, "enforce", false, false, "audit audit audit"},
		"a file with no mode":                 {"", none, false, false, "audit audit audit"},
		"a file with no mode, with --enforce": {"", none, true, false, "enforce enforce audit"},
		"a file with a mode":                  {"exec: {mode: enforce}", none, false, false, "enforce audit audit"},
		"--enforce changes no file":           {newConfig(false), "audit", true, true, "audit audit audit"},
		"a repeat keeps enforce":              {"", "enforce", false, true, "enforce enforce audit"},
		"a repeat keeps audit":                {"exec: {mode: enforce}", "audit", false, true, "enforce audit audit"},
		"a repeat with no record":             {"", none, false, true, "enforce enforce audit"},
	} {
		files := map[string]string{config.SystemFile: test.file, defaultModeFile: test.recorded}
		maps.DeleteFunc(files, func(_, content string) bool { return content == none })
		m, _ := newMachine(t, files)
		steps, mode, err := m.planConfig(test.enforce, test.running)
		err = errors.Join(err, m.run(t.Context(), steps))
		c, loadErr := config.Load(m.Root + config.SystemFile)
		got := fmt.Sprintf("%s %s %s", mode, strings.TrimSpace(m.read(defaultModeFile)), c.Eviction.Mode)
		if err := errors.Join(err, loadErr); err != nil || got != test.want || c.Exec.Base().Mode != mode {
			t.Errorf("%s: got %q, and %s in force: %v", name, got, c.Exec.Base().Mode, err)
		}
		if test.file != none && m.read(config.SystemFile) != test.file {
			t.Errorf("%s: the file was changed", name)
		}
	}
}
