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

// stallScript counts its hung runs, as passUnlessHung does.
const stallScript = "[ ! -e /shared/stall ] || { echo >>/shared/hangs; " + hungChild + "; }; true"

func TestStalledNode(t *testing.T) {
	guard := suite.Operate(t, "shortCircuit: {maxUnhealthy: 40%}")
	c := startKubelet(t, startCluster(t), guard.Client)
	c.forceDelete = true
	guard.AwaitHealth(t, "proxy", 0, "pass through")
	pods := make([]*pod, 10)
	for i := range pods {
		p := probe(3, "sh", "-c", stallScript)
		p.PeriodSeconds = seconds(2)
		// The stall ends with the container.
		pods[i] = c.run(t, corev1.Container{Command: []string{"sh", "-c", "rm -f /shared/stall; exec sleep 2147483647"}, LivenessProbe: p}, 1)
	}
	awaitCircuit := func(timingOut uint32) {
		t.Helper()
		suite.Eventually(t, waitTimeout, func() error {
			time.Sleep(node.Scale(poll))
			if s := guard.Status(t).GetShortCircuit(); s.GetProbed() < 10 || s.GetTimingOut() != timingOut {
				return fmt.Errorf("want %d of 10 timing out, got %v", timingOut, s)
			}
			return nil
		})
	}
	stall := func(pods []*pod) {
		for _, p := range pods {
			p.touch(t, "stall")
		}
	}
	wantRestarts := func(pods []*pod, n int32) {
		t.Helper()
		for _, p := range pods {
			p.await(t, fmt.Sprint("at restart ", n), func(s corev1.ContainerStatus) bool { return s.RestartCount == n && running(s) })
		}
	}
	awaitCircuit(0)

	began := time.Now()
	stall(pods[:8])
	const hangs = 5
	for _, p := range pods[:8] {
		suite.Eventually(t, waitTimeout, func() error {
			if len(p.read("hangs")) < hangs {
				return fmt.Errorf("%s has hung %d times", p.name, len(p.read("hangs")))
			}
			return nil
		})
		if p.events(t, "Unhealthy", "(shortCircuit.maxUnhealthy)") == 0 {
			t.Errorf("no event of %s tells of the short circuit", p.name)
		}
	}
	// If kubelet's retries ran the command, it would hang once a second.
	if took := time.Since(began); took < node.Scale((hangs-1)*2*time.Second-time.Second) {
		t.Errorf("%d runs in %s", hangs, took)
	}
	for _, p := range pods[:8] {
		suite.Must(t, os.Remove(p.file("stall")))
	}
	awaitCircuit(0)
	stall(pods[8:9])
	wantRestarts(pods[8:9], 1)
	wantRestarts(pods[:8], 0)

	guard.Reload(t, "")
	if suite.Long() {
		stall(pods[9:])
		wantRestarts(pods[9:], 1)
	}
	stall(pods[:8])
	wantRestarts(pods[:8], 1)
}
