//go:build e2e

package kill_test

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// wantEightLive runs a probe nine times at once. Only eight runs may leave their process.
func wantEightLive(t *testing.T, guard *suite.Operated, c *node.Container, script string) {
	t.Helper()
	const spared = 8
	var runs sync.WaitGroup
	for range spared + 1 {
		runs.Go(func() {
			r := suite.Probe{Script: script}.Repeat(suite.Context(t, waitTimeout), guard.Client, c)
			if _, timedOut := timeouts.FromError(r.Err); !timedOut {
				t.Error(r)
			}
		})
	}
	runs.Wait()
	suite.WantLeft(t, c, spared)
	suite.AwaitRunning(t, c, daemon, spared)
}

func TestWhatMayBeTheAppLives(t *testing.T) {
	guard := suite.Operate(t, "exec: {hookTimeout: "+suite.Timeout().String()+", "+suite.BriefGrace+"}")
	pod := func() *node.Container { return suite.Pod(t, node.PodOptions{}) }
	overran, su, writing, hooked := pod(), pod(), pod(), pod()
	suite.Together(t, map[string]func(*testing.T){
		"the daemon of a run that overran": func(t *testing.T) {
			t.Helper()
			wantEightLive(t, guard, overran, "setsid "+daemon+" >/dev/null 2>&1 & sleep 301")
		},
		"a check in a session of its own does not pile up": func(t *testing.T) {
			t.Helper()
			wantEightLive(t, guard, su, "setsid su -s /bin/sh nobody -c 'exec "+daemon+"' >/dev/null 2>&1; true")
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
