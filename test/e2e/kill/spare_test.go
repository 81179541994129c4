//go:build e2e

package kill_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// wantEarliestLives runs a probe three times. Each run must leave only the first one's process.
func wantEarliestLives(t *testing.T, guard *suite.Operated, c *node.Container, script string) {
	t.Helper()
	var first node.Proc
	for run := range 3 {
		suite.Probe{Script: script}.Repeat(suite.Context(t, waitTimeout), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
		suite.WantLeft(t, c, 1)
		if left := suite.AwaitRunning(t, c, daemon, 1)[0]; run == 0 {
			first = left
		} else if left.PID != first.PID {
			t.Errorf("want %v alive, got %v", first, left)
		}
	}
}

func TestWhatMayBeTheAppLives(t *testing.T) {
	guard := suite.Operate(t, "exec: {hookTimeout: "+suite.Timeout().String()+"}")
	pod := func() *node.Container { return suite.Pod(t, node.PodOptions{}) }
	overran, su, writing, hooked := pod(), pod(), pod(), pod()
	suite.Together(t, map[string]func(*testing.T){
		"the daemon of a run that overran": func(t *testing.T) {
			t.Helper()
			wantEarliestLives(t, guard, overran, "setsid "+daemon+" >/dev/null 2>&1 & sleep 301")
		},
		"a check in a session of its own does not pile up": func(t *testing.T) {
			t.Helper()
			wantEarliestLives(t, guard, su, "setsid su -s /bin/sh nobody -c 'exec "+daemon+"' >/dev/null 2>&1; true")
			suite.WantZombies(t, su, 0)
		},
		"an app that writes to the probe's output": func(t *testing.T) {
			t.Helper()
			if !suite.OnContainerd() {
				t.Skip("CRI-O closes the pipes when the command exits")
			}
			// Each round writes more than the pipes hold.
			app := "while head -c 300000 /dev/zero >&2; do echo >>/shared/rounds; /bin/sleep 0.1; done"
			if r := (suite.Probe{Script: "setsid sh -c '" + app + "' >/tmp/log &"}).Run(suite.Context(t, waitTimeout), guard.Client, writing); !r.Passed() {
				t.Fatalf("%.200s", r)
			}
			rounds := func() int {
				data, _ := os.ReadFile(filepath.Join(writing.Shared, "rounds"))
				return len(data)
			}
			// containerd would close the pipes 10 s after it was asked to delete the exec.
			want := rounds() + suite.Count(15, 150)
			suite.Eventually(t, time.Minute, func() error {
				if n := rounds(); n < want {
					return fmt.Errorf("the app has stopped after %d rounds", n)
				}
				return nil
			})
		},
		"a hook's helpers": func(t *testing.T) {
			t.Helper()
			for range 2 {
				if r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, hooked.ID, 0, "sh", "-c", daemon+" & exit 0"); !r.Passed() {
					t.Error(r)
				}
			}
			time.Sleep(node.Scale(suite.Promptly))
			suite.WantLeft(t, hooked, 2)
		},
	})
}

func TestScriptsGetToUnlock(t *testing.T) {
	if !suite.OnContainerd() {
		t.Skip("CRI-O itself kills the whole process group")
	}
	guard := suite.Operate(t, "")
	locking := func(trap string) string {
		return fmt.Sprintf(`mkdir /shared/lock; trap "%s; /bin/sleep %.0f; `, trap, 2*suite.Timeout().Seconds())
	}
	term, exit := locking(`rmdir /shared/lock; exit 143" TERM`), locking(`rmdir /shared/lock" EXIT`)
	// In an emulated guest the probes start in turn. Seven at once saturate it, and a prompt answer needs an unloaded node.
	var turn time.Duration
	run := func(via *node.Client, script string, adopted int) func(*testing.T) {
		c, wait := suite.Pod(t, node.PodOptions{}), turn
		if node.Emulated() {
			turn += node.Scale(suite.Promptly)
		}
		return func(t *testing.T) {
			t.Helper()
			time.Sleep(wait)
			if r := (suite.Probe{Script: script}).Run(suite.Context(t, waitTimeout), via, c); via == guard.Client {
				r.WantTimeout(t, timeouts.RanTooLong)
				r.WantOnTime(t)
			}
			awaitEnd(t, c)
			if _, err := os.Stat(filepath.Join(c.Shared, "lock")); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("the lock is still there (%v)", err)
			}
			if via == guard.Client {
				wantNoNextStatement(t, c)
				wantExitOne(t, c, adopted)
			}
		}
	}
	suite.Together(t, map[string]func(*testing.T){
		"directly":                    run(suite.Node.Direct, "bash -c '"+exit+next+"'; true", 0),
		"a TERM trap":                 run(guard.Client, "sh -c '"+term+next+"'; "+next, 0),
		"bash's EXIT trap":            run(guard.Client, "bash -c '"+exit+next+"'; "+next, 0),
		"between plain shells":        run(guard.Client, "(dash -c '"+term+"("+next+")'; "+next+"); "+next, 0),
		"a trap that raises it again": run(guard.Client, "sh -c '"+locking(`rmdir /shared/lock; trap - TERM; kill $$" TERM`)+next+"'; "+next, 0),
		"adopted by PID 1":            run(guard.Client, "(sh -c '"+term+next+"' &); exec sleep 300", 1),
		"bash, adopted":               run(guard.Client, "(bash -c '"+exit+next+"' &); exec sleep 300", 1),
	})
}
