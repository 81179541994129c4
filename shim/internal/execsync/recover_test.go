package execsync

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
)

// brokenCall is a command that runs, with no caller.
var brokenCall = script{exits: never, err: unavailable, detached: true}

func TestRecoverAnExecOfOurs(t *testing.T) {
	for name, test := range map[string]struct {
		exits   time.Duration
		prepare func(*world)
		killed  time.Duration
	}{
		"hangs":                {never, func(*world) {}, 8050 * ms},
		"passes":               {5 * time.Second, func(*world) {}, 0},
		"under the bypass":     {never, func(w *world) { w.bypass.Store(true) }, 8050 * ms},
		"its container is not": {never, func(w *world) { w.lookup = func(context.Context) error { return index.ErrNotRunning } }, 0},
		"the runtime is away at first": {never, func(w *world) {
			back := time.Now().Add(20 * time.Second)
			w.lookup = func(context.Context) error {
				if time.Now().Before(back) {
					return unavailable
				}
				return nil
			}
		}, 20 * time.Second},
	} {
		inBubble(t, name, func(w *world) {
			t := w.t
			s := brokenCall
			s.exits = test.exits
			p := newFakeProcess(t.Context(), s)
			w.orphans = []process.OrphanedExec{{
				ContainerID: "c1", Timeout: 8 * time.Second, Checkpoint: process.Checkpoint{NotBefore: proc.Now()},
				Resume: func(*index.Container) (process.Process, error) { return p, nil },
			}}
			test.prepare(w)
			w.Recover(t.Context())
			settle(time.Minute)
			want(t, "killed after", time.Duration(p.killed.Load()), test.killed)
			want(t, "released", p.released.Load(), true)
			want(t, "probes on record", len(w.probes.Probes()), 0)
		})
	}
}

func TestRecoverFromTheJournal(t *testing.T) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		t.Fatal(err)
	}
	const second = 100 // ticks
	for name, test := range map[string]struct {
		age     proc.Ticks
		mode    config.Mode
		resumed int
	}{
		"a recent record": {0, config.Enforce, 1},
		"in audit by now": {0, config.Audit, 0},
		"too old to tell": {35 * second, config.Enforce, 0},
	} {
		inBubble(t, name, func(w *world) {
			t := w.t
			if proc.Now() < test.age {
				t.Skip("the machine has only just booted")
			}
			// This is the stored format, which must not change.
			sent := proc.Now() - test.age
			record := fmt.Sprintf("exec,_%s,%d,1,7,%d,_c1,%d,_6,0,0,false", strings.Split(string(boot), "-")[0], os.Getpid(), sent+2*second, sent)
			if err := os.WriteFile(filepath.Join(w.journalDir, record), nil, 0o600); err != nil {
				t.Fatal(err)
			}
			w.script, w.settings.Mode = brokenCall, test.mode
			w.Recover(t.Context())
			w.Recover(t.Context())
			settle(time.Minute)
			want(t, "resumed", len(w.started()), test.resumed)
			for _, p := range w.started() {
				want(t, "killed after", time.Duration(p.killed.Load()).Round(time.Second), 2*time.Second)
			}
		})
	}
}
