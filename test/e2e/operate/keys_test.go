//go:build e2e

package operate_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const waitTimeout = 20 * time.Second

var hung = suite.Probe{Script: hang.ChildHoldsStdout.Script}

// sleepFor returns a command that sleeps for that many of the probes' timeouts.
func sleepFor(timeouts float64) string {
	return fmt.Sprintf("/bin/sleep %.2f", timeouts*suite.Timeout().Seconds())
}

func wantEnforced(t *testing.T, via *node.Client, c *node.Container) {
	t.Helper()
	r := hung.Run(suite.Context(t, waitTimeout), via, c)
	r.WantTimeout(t, timeouts.RanTooLong)
	r.WantOnTime(t)
}

// wantUntouched sends a probe that each runtime by itself times out and leaves
// a process of, and fails the test unless just that happens.
func wantUntouched(t *testing.T, via *node.Client, c *node.Container) {
	t.Helper()
	const child = "/bin/sleep 301"
	before := len(suite.Running(c, child))
	r := suite.Probe{Script: "setsid " + child + " >/dev/null 2>&1 & wait"}.Run(suite.Context(t, waitTimeout), via, c)
	_, ours := timeouts.FromError(r.Err)
	timedOut := status.Code(r.Err) == codes.DeadlineExceeded || r.Reply.GetExitCode() == -1
	if ours || !timedOut || r.Answered.Sub(r.Started) > suite.Timeout()+node.Scale(time.Second) {
		t.Errorf("want the runtime's own timeout, got %s", r)
	}
	time.Sleep(node.Scale(suite.Promptly))
	if len(suite.Running(c, child)) != before+1 {
		t.Errorf("want the child left running, got %v", c.Others())
	}
}

func TestModesAndRules(t *testing.T) {
	guard := suite.Operate(t, `
exec: {mode: off}
rules:
  - {match: {namespace: [shop, bank]}, exec: {mode: enforce}}
  - {match: {namespace: shop, podLabels: {tier: db}}, exec: {mode: audit}}
  - {match: {container: strict}, exec: {mode: enforce}}
`)
	db := map[string]string{"tier": "db"}
	for name, test := range map[string]struct {
		pod      node.PodOptions
		want     func(*testing.T, *node.Client, *node.Container)
		recorded int
	}{
		"the default":        {node.PodOptions{Labels: db}, wantUntouched, 0},
		"by namespace":       {node.PodOptions{Namespace: "bank", Labels: db}, wantEnforced, 1},
		"by label":           {node.PodOptions{Namespace: "shop", Labels: db}, wantUntouched, 1},
		"by container, last": {node.PodOptions{Namespace: "shop", Labels: db, Container: "strict"}, wantEnforced, 1},
	} {
		t.Run(name, func(t *testing.T) {
			c := suite.Pod(t, test.pod)
			test.want(t, guard.Client, c)
			if got := guard.Timeouts(t, c.ID); len(got) != test.recorded {
				t.Errorf("want %d timeouts on record, got %v", test.recorded, got)
			}
		})
	}
	t.Run("control", func(t *testing.T) { wantUntouched(t, suite.Node.Direct, suite.Pod(t, node.PodOptions{})) })
}

func wantTimeoutAfter(t *testing.T, r suite.Result, limit time.Duration) {
	t.Helper()
	d := r.WantTimeout(t, timeouts.RanTooLong)
	if ran := d.GetRan().AsDuration(); d.GetTimeout().AsDuration() != limit || ran < limit || ran > limit+node.Scale(suite.Promptly) {
		t.Errorf("want a timeout after %s, got %v", limit, d)
	}
}

func TestMinTimeout(t *testing.T) {
	floor := node.Scale(2500 * time.Millisecond)
	guard := suite.Operate(t, fmt.Sprintf("exec: {minTimeout: %s}", floor))
	c, slow := suite.Pod(t, node.PodOptions{}), suite.Probe{Script: "exec " + sleepFor(2)}
	control := suite.Pod(t, node.PodOptions{})
	suite.Together(t, map[string]func(*testing.T){
		"below it": func(t *testing.T) {
			t.Helper()
			if r := slow.Run(suite.Context(t, waitTimeout), guard.Client, c); !r.Passed() {
				t.Error(r)
			}
		},
		"control": func(t *testing.T) {
			t.Helper()
			if r := slow.Run(suite.Context(t, waitTimeout), suite.Node.Direct, control); r.Passed() {
				t.Error(r)
			}
		},
		"above it": func(t *testing.T) {
			t.Helper()
			wantTimeoutAfter(t, hung.Run(suite.Context(t, waitTimeout), guard.Client, c), floor)
		},
		"a longer timeout stays": func(t *testing.T) {
			t.Helper()
			longer := 3 * suite.Timeout()
			wantTimeoutAfter(t, suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, int64(longer.Seconds()), "sleep", "300"), longer)
		},
	})
}

func TestStartAllowance(t *testing.T) {
	guard := suite.Operate(t, "exec: {startAllowance: 0s}\nrules: [{match: {container: patient}, exec: {startAllowance: none}}]")
	slow := func(name string) suite.Result {
		c := suite.Pod(t, node.PodOptions{Slow: true, Container: name})
		suite.Must(t, c.DelayExecs(node.Scale(1400*time.Millisecond)))
		return suite.Probe{Script: "true"}.Run(suite.Context(t, waitTimeout), guard.Client, c)
	}
	slow("app").WantTimeout(t, timeouts.NeverStarted)
	if r := slow("patient"); !r.Passed() {
		t.Error(r)
	}
}

func TestHookCeilings(t *testing.T) {
	ceiling := node.Scale(500 * time.Millisecond)
	guard := suite.Operate(t, fmt.Sprintf(`
rules:
  - {match: {container: hooks}, exec: {hookTimeout: %[1]s}}
  - {match: {container: prestop}, exec: {preStopTimeout: %[1]s}}
`, ceiling))
	preStop, other := sleepFor(1)+"; echo stopping", sleepFor(1)+"; echo starting"
	annotations := map[string]string{"io.kubernetes.container.preStopHandler": fmt.Sprintf(`{"exec":{"command":["sh","-c",%q]}}`, preStop)}
	for container, scripts := range map[string]struct{ cut, spared string }{"hooks": {other, preStop}, "prestop": {preStop, other}} {
		c := suite.Pod(t, node.PodOptions{Container: container, Annotations: annotations})
		wantTimeoutAfter(t, suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 0, "sh", "-c", scripts.cut), ceiling)
		suite.WantLeft(t, c, 0)
		if r := suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 0, "sh", "-c", scripts.spared); !r.Passed() {
			t.Errorf("%s: %s", container, r)
		}
	}
}

func TestReportAsExitCode(t *testing.T) {
	guard, c := suite.Operate(t, "exec: {report: exit-code, "+suite.BriefGrace+"}"), suite.Pod(t, node.PodOptions{})
	r := hung.Run(suite.Context(t, waitTimeout), guard.Client, c)
	if r.Err != nil || r.Reply.GetExitCode() != 124 {
		t.Fatalf("want exit 124, got %s", r)
	}
	r.WantOnTime(t)
	suite.WantText(t, string(r.Reply.GetStderr()), `timed out: "sleep" was waiting on a timer`)
	suite.WantLeft(t, c, 0)
}

// period plays one period of kubelet's prober, which tries an error three times.
func period(ctx context.Context, via *node.Client, c *node.Container, program string) (r suite.Result) {
	defer func(next time.Time) { time.Sleep(time.Until(next)) }(time.Now().Add(node.Scale(time.Second)))
	for range 3 {
		if r = suite.Exec(ctx, via, c.ID, int64(suite.Timeout().Seconds()), program); r.Err == nil || status.Code(r.Err) == codes.DeadlineExceeded {
			break
		}
	}
	return r
}

func TestFailAfterErrors(t *testing.T) {
	const program = "/shared/check"
	config := "exec: {failAfterErrors: 3}"
	// Each case has a criguard of its own, as any exec that runs is evidence.
	play := func(t *testing.T, config string, othersRun bool) (*suite.Operated, *node.Container, []bool) {
		t.Helper()
		guard, c, ctx := suite.Operate(t, config), suite.Pod(t, node.PodOptions{}), suite.Context(t, time.Minute)
		var failed []bool
		for range 3 {
			r := period(ctx, guard.Client, c, program)
			e, ours := timeouts.FromError(r.Err)
			if r.Err == nil || ours && (e.Reason() != timeouts.CannotRun || !strings.Contains(e.Error(), "no such file")) {
				t.Fatalf("want an error that names the cause, got %s", r)
			}
			failed = append(failed, ours)
			if othersRun && !suite.Exec(ctx, guard.Client, c.ID, 0, "true").Passed() {
				t.Fatal("the runtime runs nothing")
			}
		}
		return guard, c, failed
	}
	want := func(t *testing.T, got []bool, want string) {
		t.Helper()
		if fmt.Sprint(got) != want {
			t.Errorf("failed in the periods %v, want %s", got, want)
		}
	}
	suite.Together(t, map[string]func(*testing.T){
		"others run": func(t *testing.T) {
			t.Helper()
			guard, c, failed := play(t, config, true)
			want(t, failed, "[false false true]")
			// One run ends the streak.
			file := filepath.Join(c.Shared, "check")
			suite.Must(t, os.WriteFile(file, []byte("#!/bin/sh\n"), 0o755))
			if r := period(t.Context(), guard.Client, c, program); !r.Passed() {
				t.Error(r)
			}
			suite.Must(t, os.Remove(file))
			if r := period(t.Context(), guard.Client, c, program); status.Code(r.Err) == codes.DeadlineExceeded {
				t.Error(r)
			}
		},
		"nothing runs": func(t *testing.T) {
			t.Helper()
			_, _, failed := play(t, config, false)
			want(t, failed, "[false false false]")
		},
	})
	t.Run("pid limit", func(t *testing.T) {
		guard, ctx := suite.Operate(t, "exec: {failAfterErrors: 2}"), suite.Context(t, time.Minute)
		full, other := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
		suite.Must(t, full.LimitPIDs(1))
		if r := period(ctx, guard.Client, full, "true"); r.Err == nil {
			t.Skipf("this OCI runtime needs no further pid: %s", r)
		}
		suite.Exec(ctx, guard.Client, other.ID, 0, "true")
		period(ctx, guard.Client, full, "true").WantTimeout(t, timeouts.CannotRun)
	})
	t.Run("audit", func(t *testing.T) {
		guard, c, failed := play(t, "exec: {mode: audit, failAfterErrors: 3}", true)
		want(t, failed, "[false false false]")
		if p := guard.Probe(t, c.ID, 9); p.GetEnforcedFailuresInARow() != 1 || p.GetTimeouts() != 1 || p.GetFailuresInARow() != 0 {
			t.Errorf("want one failure foretold, got %v", p)
		}
	})
}

func TestReportWithKubeletsGateOff(t *testing.T) {
	if suite.OnContainerd() {
		t.Skip("only CRI-O's own timeouts count with the gate off")
	}
	c := suite.Pod(t, node.PodOptions{})
	for gate, want := range map[string]string{"false": "exit-code", "true": "error"} {
		file := filepath.Join(t.TempDir(), "kubelet.yaml")
		suite.Must(t, os.WriteFile(file, []byte("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nfeatureGates: {ExecProbeTimeout: "+gate+"}\n"), 0o600))
		guard := suite.Operate(t, "", "--kubelet-config", file)
		suite.Eventually(t, waitTimeout, func() error {
			if guard.Status(t).GetKubelet() == nil {
				return errors.New("kubelet's settings have not been read")
			}
			return nil
		})
		r := hung.Run(suite.Context(t, waitTimeout), guard.Client, c)
		if got := r.Reply.GetExitCode() == 124; got != (want == "exit-code") || got == (r.Err != nil) {
			t.Errorf("with the gate %s, want an %s, got %s", gate, want, r)
		}
		if explained := guard.Run(t, "config", "explain", c.ID); strings.Contains(explained, "gate is off") != (gate == "false") {
			t.Errorf("with the gate %s:\n%s", gate, explained)
		}
	}
}
