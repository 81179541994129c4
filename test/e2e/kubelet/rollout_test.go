//go:build e2e

package kubelet_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// rollout is a cluster whose criguard has a rule for each test.
type rollout struct {
	*cluster
	guard *suite.Operated
}

func rolloutConfig() string {
	return fmt.Sprintf(`
rules:
  - {match: {podLabels: {app: audited}}, exec: {mode: audit}}
  - {match: {container: verbose}, exec: {report: exit-code}}
  - {match: {container: broken}, exec: {failAfterErrors: 2}}
  - {match: {container: hooked}, exec: {hookTimeout: %s, preStopTimeout: %s}}
`, node.Scale(time.Minute), suite.Timeout())
}

func (p *pod) awaitEvent(t *testing.T, reason, text string) {
	t.Helper()
	suite.Eventually(t, waitTimeout, func() error {
		if p.events(t, reason, text) == 0 {
			time.Sleep(node.Scale(poll))
			return fmt.Errorf("no event %s says %q", reason, text)
		}
		return nil
	})
}

// stalling runs a pod whose liveness probe waits, in a child, for as long as the app stalls.
func (c *rollout) stalling(t *testing.T, name string) (*pod, string) {
	t.Helper()
	liveness := probe(3, "sh", "-c", "(while [ -e /shared/stall ]; do /bin/sleep 0.1; done); true")
	liveness.PeriodSeconds = seconds(2)
	p := c.run(t, corev1.Container{Name: name, LivenessProbe: liveness}, 1)
	return p, containerID(p.await(t, "ready", ready))
}

// auditPredicts gives the same stall to a pod in audit mode and to one under enforcement.
func (c *rollout) auditPredicts(t *testing.T) {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("CRI-O ends this probe on time by itself, so enforcement changes nothing")
	}
	audited, id := c.stalling(t, "audited")
	enforced, _ := c.stalling(t, "enforced")
	before := c.guard.Probe(t, id, 4)
	if before.GetEnforcedFailuresInARow() > 0 {
		t.Fatalf("a healthy probe: %v", before)
	}

	for _, p := range []*pod{audited, enforced} {
		p.touch(t, "stall")
	}
	time.Sleep(node.Scale(8 * time.Second))
	for _, p := range []*pod{audited, enforced} {
		suite.Must(t, os.Remove(p.file("stall")))
	}

	got := c.guard.Probe(t, id, before.GetRuns()+3)
	t.Logf("\n%s", c.guard.Run(t, "probes"))
	// The stall holds three or four probes, by where in the period it begins.
	if n := got.GetEnforcedFailuresInARow(); n < 3 || n > 4 || got.GetFailuresInARow() != 1 || got.GetPeriod().GetSeconds() != int64(seconds(2)) {
		t.Errorf("want one failure, and three or four under enforcement, got %v", got)
	}
	c.guard.WantMetrics(t, map[string]float64{
		`criguard_probe_enforced_failures_in_a_row{container="audited",namespace="default"}`: float64(got.GetEnforcedFailuresInARow()),
	})
	enforced.await(t, "restarted", func(s corev1.ContainerStatus) bool { return s.RestartCount == 1 })
	if status := audited.await(t, "ready", ready); status.RestartCount > 0 || audited.failures(t, "") != 1 {
		t.Errorf("audit changed the outcome: %d restarts, %d failures", status.RestartCount, audited.failures(t, ""))
	}
}

func (c *rollout) exitCodeInEvents(t *testing.T) {
	t.Helper()
	const diagnosis = "waiting on a timer"
	run := func(name string) *pod {
		readiness := probe(1, "sh", "-c", hungScript)
		readiness.PeriodSeconds = seconds(10)
		return c.run(t, corev1.Container{Name: name, ReadinessProbe: readiness}, 1)
	}
	verbose, control := run("verbose"), run("terse")
	verbose.awaitEvent(t, "Unhealthy", diagnosis)
	control.awaitEvent(t, "Unhealthy", "timed out")
	if control.failures(t, diagnosis) > 0 {
		t.Error("the typed error's diagnosis reaches events too")
	}
}

func (c *rollout) missingProgram(t *testing.T) {
	t.Helper()
	run := func(name string) *pod {
		liveness := probe(1, "nosuchprogram")
		liveness.PeriodSeconds = seconds(2)
		return c.run(t, corev1.Container{Name: name, LivenessProbe: liveness}, 1)
	}
	// The runtime must be seen to run others.
	c.run(t, corev1.Container{ReadinessProbe: probe(1, "true")}, 1)
	control, broken := run("ignored"), run("broken")
	broken.await(t, "restarted", func(s corev1.ContainerStatus) bool { return s.RestartCount > 0 })
	control.awaitEvent(t, "Unhealthy", "errored")
	if status := control.await(t, "running", running); status.RestartCount > 0 {
		t.Error("kubelet restarts the container without the setting too")
	}
}

// hookCeilings shows that the two hooks are told apart, with kubelet's own annotation.
func (c *rollout) hookCeilings(t *testing.T) {
	t.Helper()
	p := c.run(t, corev1.Container{Name: "hooked", Lifecycle: &corev1.Lifecycle{PostStart: hook("postStart"), PreStop: hook("preStop")}}, int64(seconds(3)))
	id := containerID(p.await(t, "ready", ready))
	suite.Must(t, p.remove())
	if got := c.guard.Timeouts(t, id); p.read("order") != "postStart\n" || len(got) != 1 || !strings.HasSuffix(got[0].GetKind().String(), "PRE_STOP") {
		t.Errorf("want only the preStop hook cut short, got %q and %v", p.read("order"), got)
	}
}
