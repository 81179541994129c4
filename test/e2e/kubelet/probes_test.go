//go:build e2e

package kubelet_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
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

// hungLiveness watches a probe until its container restarts. finishing is 1 if the command has a child, and else 0.
func (c *cluster) hungLiveness(finishing int, hung string, command ...string) func(*testing.T) {
	return func(t *testing.T) {
		t.Helper()
		if !suite.OnContainerd() {
			finishing = 0
		}
		p := c.run(t, corev1.Container{LivenessProbe: lateProbe(command...)}, 1)
		spans, most := lives(t, containerID(p.await(t, "running", running)), hung, containerEnded)
		t.Logf("the probes lived %v", spans)
		if len(spans) != 3 || most != 1+finishing {
			t.Fatalf("want three probes before the restart, got %d, and %d at once", len(spans), most)
		}
		slices.SortFunc(spans, func(a, b life) int { return cmp.Compare(b.most, a.most) })
		if finishing > 0 && spans[0].most < 3*suite.Timeout() {
			t.Errorf("the first run's child lived only %s", spans[0])
		}
		for _, span := range spans[finishing:] {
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
	t.Helper()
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
	// On containerd the first run's child is finishing all the while.
	finishing := 0
	if suite.OnContainerd() {
		finishing = 1
	}
	if len(spans) < periods || most != 1+finishing {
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
		if all := node.Processes(id); len(all) != 1+2*finishing {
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

// slowOnce is Ready only if the child of its first run gets to finish.
func (c *cluster) slowOnce(t *testing.T) {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("CRI-O kills that child by itself")
	}
	script := fmt.Sprintf("[ -e /shared/cache ] || (sleep %d; touch /shared/cache); true", seconds(2))
	c.run(t, corev1.Container{ReadinessProbe: probe(1, "sh", "-c", script)}, 1).await(t, "ready", ready)
}

func TestAHungRunGoesWhenKubeletWouldHaveGivenUp(t *testing.T) {
	if !suite.Long() || !suite.OnContainerd() {
		t.Skip("make test-long runs it, on containerd")
	}
	c := startKubelet(t, startCluster(t), suite.Operate(t, "").Client)
	p := c.run(t, corev1.Container{ReadinessProbe: lateProbe("sh", "-c", hungScript)}, 1)
	id := containerID(p.await(t, "running", running))
	var first node.Proc
	var began time.Time
	suite.Eventually(t, 3*waitTimeout, func() error {
		time.Sleep(poll)
		children := slices.DeleteFunc(node.Processes(id), func(p node.Proc) bool { return p.Command != hungChild })
		if len(children) > 2 {
			t.Errorf("more than two runs have processes: %v", children)
		}
		if began.IsZero() && len(children) > 0 {
			first, began = children[0], time.Now()
		}
		if began.IsZero() || slices.ContainsFunc(children, func(p node.Proc) bool { return p.PID == first.PID }) {
			return errors.New("the first run's child has not gone")
		}
		return nil
	})
	lived := time.Since(began)
	if t.Logf("the first run's child lived %s", lived); (lived - suite.Timeout() - 2*time.Minute).Abs() > node.Scale(time.Second) {
		t.Error("want the timeout and two minutes")
	}
	for _, process := range node.Processes(id) {
		if container := (&node.Container{Init: process.PID}); strings.HasPrefix(process.Command, "sleep 2147") {
			suite.WantZombies(t, container, 0)
		}
	}
}
