//go:build e2e

package kill_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// threaded runs a script from a thread, beside others that sleep and come and go.
const threaded = `
import os, subprocess, sys, threading, time

def run():
    subprocess.call(["/bin/sh", "-c", sys.argv[1]])
    open("/shared/next", "w")

def churn():
    while True:
        t = threading.Thread(target=time.sleep, args=(0.02,))
        t.start()
        t.join()

for target in run, churn, threading.Event().wait:
    threading.Thread(target=target).start()
`

func TestThreadedPython(t *testing.T) {
	python, mounts := suite.Borrow(t, "python", "python3")
	guard := suite.Brief(t)
	adopted := 0
	var probes sync.WaitGroup
	for _, shape := range slices.Concat(hang.Shapes(), hang.SingleTies()) {
		adopted += shape.Adopted
		c := suite.Pod(t, node.PodOptions{Mounts: mounts})
		probes.Go(func() {
			t.Run(shape.Name, func(t *testing.T) {
				r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 2*int64(suite.Timeout().Seconds()), python, "-S", "-c", threaded, shape.Script)
				if d := r.WantTimeout(t, timeouts.RanTooLong); d.GetProcessCount() < 2 {
					t.Errorf("the script had not begun: %v", d)
				}
				suite.WantLeft(t, c, shape.Daemons)
				wantExitOne(t, c, shape.Adopted)
				wantNoNextStatement(t, c)
			})
		})
		time.Sleep(node.Scale(200 * time.Millisecond))
	}
	probes.Wait()
	wantCounted(t, guard, map[string]uint64{"adopted": uint64(adopted)})
}

// TestPostgres runs PostgreSQL as PID 1, which reaps, and takes a child that
// died of a signal for a crash of one of its own.
func TestPostgres(t *testing.T) {
	postgres, mounts := suite.Borrow(t, "postgres", "postgres")
	bin := filepath.Dir(postgres)
	scripts := []string{hang.ChildHoldsStdout.Script, "/bin/sleep 300 | cat; true", "(/bin/sleep 300 &); (bash -c 'trap : EXIT; /bin/sleep 300; true' &); /bin/sleep 300; true"}
	// run returns how often the server went into recovery.
	run := func(config string, probes int, wrapper ...string) int {
		guard := suite.Operate(t, config)
		if wrapper != nil {
			restartUnder(t, guard, wrapper...)
		}
		c := suite.Pod(t, node.PodOptions{Mounts: mounts, User: 65534, Script: fmt.Sprintf(
			"exec >/tmp/log 2>&1; %[1]s/initdb -N --locale=C -U postgres /tmp/data && exec %[1]s/postgres -D /tmp/data -h '' -k /tmp -F", bin)})
		log := func() string {
			data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/root/tmp/log", c.Init))
			return string(data)
		}
		suite.Eventually(t, time.Minute, func() error {
			if !strings.Contains(log(), "ready to accept connections") {
				return errors.New("PostgreSQL is not up:\n" + log())
			}
			return nil
		})
		for batch := range slices.Chunk(make([]struct{}, probes), len(scripts)) {
			var running sync.WaitGroup
			for i := range batch {
				running.Go(func() {
					// Each is a probe of its own, so none is under back-pressure.
					r := suite.Probe{Script: scripts[i] + " # " + rand.Text()}.Repeat(suite.Context(t, waitTimeout), guard.Client, c)
					if _, ok := timeouts.FromError(r.Err); !ok {
						t.Error(r)
					}
				})
				time.Sleep(node.Scale(200 * time.Millisecond))
			}
			running.Wait()
		}
		if wrapper == nil {
			suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
		}
		// Whatever the server makes of the last kill, it has done so once it answers.
		suite.Eventually(t, time.Minute, func() error {
			if r := suite.Exec(t.Context(), suite.Node.Direct, c.ID, 0, bin+"/pg_isready", "-h", "/tmp", "-U", "postgres"); !r.Passed() {
				return fmt.Errorf("%s", r)
			}
			return nil
		})
		// Its own children are zombies for a moment too.
		suite.Eventually(t, time.Second, func() error {
			if zombies := c.Zombies(); len(zombies) > 0 {
				return fmt.Errorf("zombies: %v", zombies)
			}
			return nil
		})
		recoveries := strings.Count(log(), "reinitializing")
		t.Logf("%q: %d timeouts, %d recoveries", config, probes, recoveries)
		return recoveries
	}
	if run(clean, suite.Count(6, 100)) > 0 {
		t.Error("clean kills sent PostgreSQL into recovery")
	}
	// CRI-O's own kill is of the process group, and sends it into recovery too.
	if suite.OnContainerd() && suite.Node.Runtime() != node.Plugin && run(clean, suite.Count(3, 100), traceeHelper(t, "tracee-helper"), "deny", "ptrace") > 0 {
		t.Error("kills without ptrace sent PostgreSQL into recovery")
	}
	if run(atOnce, suite.Count(3, 100)) == 0 {
		t.Error("the control shows no recovery")
	}
}
