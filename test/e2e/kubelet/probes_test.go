//go:build e2e

package kubelet_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	// hungChild outlasts a soak, so that one that is leaked early still shows at the end.
	hungChild  = "/bin/sleep 864000"
	hungScript = hungChild + "; true"
	// passUnlessHung counts its hung runs in a file.
	passUnlessHung = "[ -e /shared/pass ] || { echo >>/shared/hangs; " + hungChild + "; }; true"
)

func probe(failures int32, command ...string) *corev1.Probe {
	return &corev1.Probe{
		ProbeHandler:   corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: command}},
		TimeoutSeconds: seconds(1), PeriodSeconds: seconds(1), FailureThreshold: failures,
	}
}

// lateProbe waits for the test to be watching, and for the other pods to have started.
func lateProbe(command ...string) *corev1.Probe {
	p := probe(3, command...)
	p.InitialDelaySeconds = seconds(5)
	return p
}

// life is for how long a process lived, as closely as sampling tells. Under
// emulation one sample can take a second.
type life struct {
	least, most time.Duration
}

func (l life) String() string {
	return fmt.Sprint(l.least.Round(time.Millisecond), " to ", l.most.Round(time.Millisecond))
}

// lives samples a container until done, and returns the life of each process
// with the given command line, and the most that were seen at once.
func lives(t *testing.T, id, command string, done func(all []node.Proc) bool) (spans []life, most int) {
	t.Helper()
	// Sample i is taken between began[i] and ended[i].
	var began, ended []time.Time
	first, last := map[int]int{}, map[int]int{}
	suite.Eventually(t, 2*waitTimeout, func() error {
		began = append(began, time.Now())
		all, together := node.Processes(id), 0
		ended = append(ended, time.Now())
		for _, p := range all {
			if p.Command != command {
				continue
			}
			together++
			if _, seen := first[p.PID]; !seen {
				first[p.PID] = len(began) - 1
			}
			last[p.PID] = len(began) - 1
		}
		most = max(most, together)
		if done(all) {
			return nil
		}
		time.Sleep(node.Scale(20 * time.Millisecond))
		return fmt.Errorf("still watching %v", all)
	})
	for pid := range first {
		spans = append(spans, life{
			least: began[last[pid]].Sub(ended[first[pid]]),
			most:  ended[min(last[pid]+1, len(ended)-1)].Sub(began[max(first[pid]-1, 0)]),
		})
	}
	return spans, most
}

func containerEnded(all []node.Proc) bool { return len(all) == 0 }

func (c *cluster) hungLiveness(hung string, command ...string) func(*testing.T) {
	return func(t *testing.T) {
		t.Helper()
		p := c.run(t, corev1.Container{LivenessProbe: lateProbe(command...)}, 1)
		spans, most := lives(t, containerID(p.await(t, "running", running)), hung, containerEnded)
		t.Logf("the probes lived %v", spans)
		if len(spans) != 3 || most != 1 {
			t.Errorf("want three probes one after another before the restart, got %d, and %d at once", len(spans), most)
		}
		for _, span := range spans {
			if slack := node.Scale(suite.Promptly); span.least > suite.Timeout()+slack || span.most < suite.Timeout()-slack {
				t.Errorf("a probe lived %s", span)
			}
		}
		p.await(t, "restarted", func(s corev1.ContainerStatus) bool { return s.RestartCount == 1 && running(s) })
		if n := p.failures(t, "timed out"); n < 3 {
			t.Errorf("want three events of a timeout, got %d", n)
		}
	}
}

// unguardedLiveness is the control.
func (c *cluster) unguardedLiveness(t *testing.T) {
	if !suite.OnContainerd() {
		t.Skip("CRI-O answers this shape by itself")
	}
	p := c.run(t, corev1.Container{LivenessProbe: lateProbe("sh", "-c", hungScript)}, 1)
	id := containerID(p.await(t, "running", running))
	end := time.Now().Add(node.Scale(15 * time.Second))
	spans, _ := lives(t, id, hungChild, func([]node.Proc) bool { return time.Now().After(end) })
	status := p.await(t, "running", running)
	if len(spans) != 1 || spans[0].least < 6*suite.Timeout() || p.failures(t, "") > 0 || status.RestartCount > 0 {
		t.Errorf("want one probe that hangs in silence, got %v, %d events and %d restarts", spans, p.failures(t, ""), status.RestartCount)
	}
}

// wantNoLeak watches 20 hung probes, then lets the probe pass.
func (p *pod) wantNoLeak(t *testing.T, id string) {
	t.Helper()
	const periods = 20
	from := len(p.read("hangs"))
	spans, most := lives(t, id, hungChild, func([]node.Proc) bool { return len(p.read("hangs")) > from+periods })
	if len(spans) < periods || most != 1 {
		t.Errorf("saw %d hung probes, %d at once", len(spans), most)
	}
	if status := p.await(t, "running", running); status.Ready || p.failures(t, "timed out") == 0 {
		t.Errorf("want an unready pod with events of timeouts, got %+v", status)
	}

	p.touch(t, "pass")
	if status := p.await(t, "ready", ready); status.RestartCount > 0 {
		t.Error("the container was restarted")
	}
	suite.Eventually(t, waitTimeout, func() error {
		if all := node.Processes(id); len(all) != 1 {
			return fmt.Errorf("processes left: %v", all)
		}
		return nil
	})
}

func (c *cluster) hungReadiness(t *testing.T) {
	t.Helper()
	p := c.run(t, corev1.Container{ReadinessProbe: probe(1, "sh", "-c", passUnlessHung)}, 1)
	p.touch(t, "pass")
	id := containerID(p.await(t, "ready", ready))
	suite.Must(t, os.Remove(p.file("pass")))
	p.await(t, "unready", func(s corev1.ContainerStatus) bool { return !s.Ready })
	p.wantNoLeak(t, id)
}

func (c *cluster) hungStartup(t *testing.T) {
	t.Helper()
	p := c.run(t, corev1.Container{StartupProbe: probe(100, "sh", "-c", passUnlessHung)}, 1)
	p.wantNoLeak(t, containerID(p.await(t, "running", running)))
}
