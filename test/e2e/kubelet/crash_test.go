//go:build e2e

package kubelet_test

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// stubborn notes each SIGTERM, and goes on.
var stubborn = []string{"sh", "-c", "trap 'echo >>/shared/terms' TERM; : >/shared/up; while :; do sleep 0.2; done"}

// terminating is a pod whose deletion has begun.
type terminating struct {
	*pod
	id    string
	grace time.Duration
	began time.Time
	// lag is how long kubelet took to act on the deletion.
	lag time.Duration
}

// terminate returns once kubelet has sent the pod its SIGTERM, or has begun its hook.
func (c *cluster) terminate(t *testing.T, hook string, graces ...time.Duration) []*terminating {
	t.Helper()
	container, sign := corev1.Container{Command: stubborn}, "terms"
	if hook != "" {
		container.Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", hook}}}}
		sign = "hooks"
	}
	var all []*terminating
	for _, grace := range graces {
		all = append(all, &terminating{pod: c.run(t, container, int64(node.Scale(grace).Seconds())), grace: node.Scale(grace)})
	}
	for _, p := range all {
		p.id = containerID(p.await(t, "running", running))
		p.awaitFile(t, "up")
	}
	for _, p := range all {
		p.began = time.Now()
		suite.Must(t, c.DeletePod(t.Context(), p.name))
	}
	for _, p := range all {
		p.lag = p.awaitFile(t, sign).Sub(p.began)
	}
	return all
}

// wantEnd fails the test unless the container ends that long after its deletion.
func (p *terminating) wantEnd(least, most time.Duration) func(*testing.T) {
	return func(t *testing.T) {
		t.Helper()
		most += p.lag
		for len(node.Processes(p.id)) > 0 && time.Since(p.began) <= most {
			time.Sleep(node.Scale(2 * poll))
		}
		lived := time.Since(p.began)
		t.Logf("lived %s of its %s, with %d SIGTERM and %d hooks", lived.Round(poll), p.grace, len(p.read("terms")), len(p.read("hooks")))
		if lived < least || lived > most || p.read("terms") == "" {
			t.Errorf("want a SIGTERM, and %s to %s", least, most)
		}
	}
}

func (p *terminating) force(least, most time.Duration) func(*testing.T) {
	return func(t *testing.T) {
		t.Helper()
		time.Sleep(node.Scale(time.Second))
		from := len(p.kubelet.Log())
		p.began = time.Now()
		suite.Must(t, p.ForgetPod(t.Context(), p.name))
		time.Sleep(node.Scale(2 * time.Second))
		if linesWith(p.kubelet.Log()[from:], fmt.Sprintf("gracePeriod=%.0f", p.grace.Seconds()), p.name) > 0 {
			t.Skip("this kubelet asks for the whole grace period even when the deletion is forced, as 1.29 and earlier do")
		}
		p.wantEnd(least, most)(t)
	}
}

func TestCrash(t *testing.T) {
	suite.NeedDaemon(t)
	guard := suite.Operate(t, "")
	suite.Must(t, guard.Activate(suite.Context(t, waitTimeout)))
	c := startKubelet(t, startCluster(t), guard.Client)
	c.forceDelete = true
	up := time.Now()
	slack := node.Scale(4 * time.Second)
	crash := func() {
		t.Helper()
		suite.Must(t, guard.Crash(suite.Context(t, waitTimeout)))
	}

	// The control: under the bypass nothing keeps the grace.
	if suite.OnContainerd() {
		guard.Run(t, "bypass", "on")
		p := c.terminate(t, "", time.Minute)[0]
		crash()
		t.Run("under the bypass", p.wantEnd(0, 2*slack))
		guard.Run(t, "bypass", "off")
	}

	graces := []time.Duration{8 * time.Second}
	if suite.Long() {
		graces = []time.Duration{time.Minute, 3 * time.Minute}
	}
	forced := &terminating{pod: c.run(t, corev1.Container{Command: stubborn}, 3600), grace: time.Hour}
	forced.id = containerID(forced.await(t, "running", running))
	hooked := c.terminate(t, "echo >>/shared/hooks; exec sleep 300", graces[0]+2*time.Second)[0]
	all := c.terminate(t, "", append(graces, time.Hour)...)
	graceful, held := all[:len(graces)], all[len(graces)]
	crash()
	tests := map[string]func(*testing.T){
		// If the StopContainer after the broken hook is lost too, kubelet begins again.
		"in a hook": hooked.wantEnd(hooked.grace-time.Second, 2*hooked.grace+node.Scale(waitTimeout)),
		"forced":    forced.force(0, 2*slack),
	}
	if suite.Long() {
		// kubelet sees to a forced deletion only when its call in flight has returned.
		tests["forced while it is held"] = held.force(0, 2*time.Minute+node.Scale(waitTimeout/2))
		unbroken := c.terminate(t, "", 150*time.Second)[0]
		tests["forced, in a stop that did not break"] = unbroken.force(unbroken.grace-2*slack, unbroken.grace+slack)
	}
	for _, p := range graceful {
		tests[fmt.Sprint("with a grace of ", p.grace)] = p.wantEnd(p.grace, p.grace+slack)
	}
	suite.Together(t, tests)
	if since, err := c.ReadySince(t.Context(), time.Time{}); err != nil || since.After(up) {
		t.Errorf("the node has been Ready since %s: %v", since, err)
	}
}
