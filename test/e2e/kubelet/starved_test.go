//go:build e2e

package kubelet_test

import (
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

// The soak's healthy pods are BestEffort. Beside pods that spin they get so little CPU time that their probes time out.
// Single runs differ widely, so the routes take turns for several rounds, and their sums are compared.
func TestStarvedPods(t *testing.T) {
	length, err := time.ParseDuration(os.Getenv("CRIGUARD_TEST_SOAK"))
	if err != nil {
		t.Skip("make soak-loaded runs it")
	}
	rounds, err := strconv.Atoi(os.Getenv("CRIGUARD_TEST_ROUNDS"))
	suite.Must(t, err)
	control, restarts := startCluster(t), map[string]int{}
	for range rounds {
		t.Run("directly", func(t *testing.T) { restarts["directly"] += restartsUnderLoad(t, control, suite.Node.Direct, length) })
		for _, runner := range []string{"runtime", "resident"} {
			t.Run(runner, func(t *testing.T) {
				guard := suite.Operate(t, "exec: {runner: "+runner+"}")
				restarts[runner] += restartsUnderLoad(t, control, guard.Client, length)
				if ran := guard.Status(t).GetResidentRunner().GetRan(); (ran > 0) != (runner == "resident") {
					t.Errorf("the resident runner ran %d probes", ran)
				}
			})
		}
	}
	t.Logf("restarts in %d rounds: %v", rounds, restarts)
	if restarts["directly"] == 0 {
		t.Fatal("no pod was restarted directly, so there is nothing to compare with")
	}
	if max(restarts["runtime"], restarts["resident"]) > restarts["directly"] {
		t.Error("criguard has caused more restarts than the runtime alone")
	}
}

// restartsUnderLoad returns how many restarts kubelet has begun.
func restartsUnderLoad(t *testing.T, control *kube.Cluster, via *node.Client, length time.Duration) (restarts int) {
	t.Helper()
	// At this level kubelet also logs the probes that pass.
	c := startKubelet(t, control, via, "--vmodule", "prober=3")
	c.forceDelete = true
	var pods, spinners []*pod
	for range soakPods {
		pods = append(pods, c.run(t, healthy(), 1))
	}
	for range runtime.NumCPU() {
		spinners = append(spinners, c.run(t, corev1.Container{
			Command:   []string{"sh", "-c", "until [ -e /shared/spin ]; do sleep 1; done; until [ -e /shared/rest ]; do :; done; exec sleep 2147483647"},
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("200m")}},
		}, 1))
	}
	for _, p := range append(spinners, pods...) {
		p.await(t, "running", running)
	}
	// kubelet drops the events of a pod that has many, so this reads its log.
	from := len(c.kubelet.Log())
	for _, p := range spinners {
		p.touch(t, "spin")
	}
	time.Sleep(length)
	log := c.kubelet.Log()[from:]
	for _, p := range spinners {
		p.touch(t, "rest")
	}

	restarted := 0
	for _, p := range pods {
		n := linesWith(log, "Killing container with a grace period", p.name)
		restarts, restarted = restarts+n, restarted+min(n, 1)
	}
	t.Logf("%d probes passed, %d failed and kubelet discarded %d; %d restarts of %d of the %d pods",
		strings.Count(log, "Probe succeeded"), strings.Count(log, "Probe failed"), strings.Count(log, "Probe errored"), restarts, restarted, len(pods))
	for _, p := range pods {
		p.await(t, "recovered", ready)
	}
	return restarts
}

func linesWith(log, message, podName string) (n int) {
	for line := range strings.Lines(log) {
		if strings.Contains(line, message) && strings.Contains(line, podName) {
			n++
		}
	}
	return n
}
