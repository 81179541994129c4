//go:build e2e

package kill_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	killDaemons = "exec: {daemons: kill, " + suite.BriefGrace + "}"
	daemon      = "/bin/sleep 300"
	detach      = "(setsid env -i " + daemon + " </dev/null >/dev/null 2>&1 &)"
)

func operateWithTags(t *testing.T) *suite.Operated {
	t.Helper()
	guard := suite.Operate(t, killDaemons)
	if !suite.OnContainerd() {
		// eBPF is loaded once the runtime is known.
		suite.AwaitLog(t, waitTimeout, guard.Process, "ready: ")
	}
	if s := guard.Status(t); !s.GetKills().GetDaemons() {
		suite.Missing(t, "ebpf", strings.Join(s.GetProblems(), "; "))
	}
	return guard
}

func TestDaemonsEnd(t *testing.T) {
	guard := operateWithTags(t)
	for name, script := range map[string]string{
		"full daemon":            hang.FullDaemon.Script,
		"a daemon's daemon":      "(setsid sh -c '/bin/sleep 0.1; " + detach + "' </dev/null >/dev/null 2>&1 &); exec sleep 300",
		"a daemon that respawns": "(setsid sh -c 'while :; do " + daemon + "; " + next + "; done' </dev/null >/dev/null 2>&1 &); exec sleep 300",
	} {
		t.Run(name, func(t *testing.T) { timeOut(t, guard, suite.Pod(t, node.PodOptions{}), script) })
	}
	t.Run("host PID namespace", func(t *testing.T) {
		timeOut(t, guard, suite.Pod(t, node.PodOptions{PIDs: node.HostPIDs}), hang.FullDaemon.Script)
	})
}

// TestOnlyTheExecsDaemonEnds has the app and a healthy exec start the same
// daemon as the probe, all woken by one write.
func TestOnlyTheExecsDaemonEnds(t *testing.T) {
	script := func(who string) string {
		return fmt.Sprintf(`exec 3</shared/go; : >/shared/ready-%[1]s; read line <&3; `+
			`(setsid env -i %[2]s </dev/null >/dev/null 2>&1 3<&- & echo $! >/shared/%[1]s)`, who, daemon)
	}
	start := func() *node.Container {
		return suite.Pod(t, node.PodOptions{Script: "mkfifo /shared/go; " + script("app") + "; exec sleep 2147483647"})
	}
	older := start()
	guard := operateWithTags(t)
	for name, c := range map[string]*node.Container{"an app that is older than the tags": older, "a younger one": start()} {
		t.Run(name, func(t *testing.T) {
			exists := func(names ...string) func() error {
				return func() (err error) {
					for _, name := range names {
						_, statErr := os.Stat(filepath.Join(c.Shared, name))
						err = errors.Join(err, statErr)
					}
					return err
				}
			}
			suite.Eventually(t, waitTimeout, exists("go"))
			gun, err := os.OpenFile(filepath.Join(c.Shared, "go"), os.O_RDWR, 0)
			suite.Must(t, err)
			ctx := suite.Context(t, waitTimeout)
			hung, healthy := make(chan suite.Result, 1), make(chan suite.Result, 1)
			go func() { hung <- suite.Probe{Script: script("hung") + "; exec sleep 301"}.Run(ctx, guard.Client, c) }()
			go func() { healthy <- suite.Probe{Script: script("healthy")}.Run(ctx, guard.Client, c) }()
			suite.Eventually(t, waitTimeout, exists("ready-app", "ready-hung", "ready-healthy"))
			suite.Must(t, gun.Close())

			suite.AwaitRunning(t, c, daemon, 3)
			if r := <-healthy; !r.Passed() {
				t.Error(r)
			}
			(<-hung).WantTimeout(t, timeouts.RanTooLong)
			suite.WantLeft(t, c, 2)
			alive := `for who in app healthy hung; do grep -q '(sleep) S' /proc/$(cat /shared/$who)/stat && echo $who; done`
			if r := suite.Exec(ctx, suite.Node.Direct, c.ID, 0, "sh", "-c", alive); string(r.Reply.GetStdout()) != "app\nhealthy\n" {
				t.Errorf("want the daemons of the app and the healthy exec alive, got %s", r)
			}
		})
	}
}

func bpfDescriptors(t *testing.T, guard *suite.Operated) (n int) {
	t.Helper()
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", guard.Process.PID()))
	suite.Must(t, err)
	for _, file := range files {
		if target, _ := os.Readlink(file); strings.Contains(target, "bpf") {
			n++
		}
	}
	return n
}

func TestEBPFIsLoadedOnlyOnRequestAndOnCRIO(t *testing.T) {
	guard := operateWithTags(t)
	want := func(loaded bool) {
		t.Helper()
		suite.Eventually(t, 5*time.Second, func() error {
			if got := guard.Status(t).GetKills().GetDaemons(); got != loaded || (bpfDescriptors(t, guard) > 0) != (loaded && !suite.OnContainerd()) {
				return fmt.Errorf("want loaded %t, got %t and %d descriptors", loaded, got, bpfDescriptors(t, guard))
			}
			return nil
		})
	}
	guard.Run(t, "bypass", "on")
	want(false)
	guard.Run(t, "bypass", "off")
	want(true)
	guard.Reload(t, "")
	want(false)
	guard.Reload(t, "rules: [{match: {container: other}, exec: {daemons: kill}}]")
	want(true)
	wantSpared(t, guard)
}

func wantSpared(t *testing.T, guard *suite.Operated) {
	t.Helper()
	c := suite.Pod(t, node.PodOptions{})
	suite.Probe{Script: hang.FullDaemon.Script}.Run(suite.Context(t, waitTimeout), guard.Client, c).WantTimeout(t, timeouts.RanTooLong)
	suite.WantLeft(t, c, 1)
	suite.AwaitRunning(t, c, daemon, 1)
}

func TestKernelRefusesEBPF(t *testing.T) {
	suite.NeedDaemon(t)
	guard := suite.Operate(t, killDaemons)
	restartUnder(t, guard, traceeHelper(t, "tracee-helper"), "deny", "bpf")
	if suite.OnContainerd() {
		timeOut(t, guard, suite.Pod(t, node.PodOptions{}), hang.FullDaemon.Script)
		return
	}
	suite.AwaitLog(t, waitTimeout, guard.Process, "daemons are spared")
	suite.WantText(t, guard.Run(t, "status"), "daemons are spared")
	wantSpared(t, guard)
}
