//go:build e2e

package kubelet_test

import (
	"math"
	"os"
	"runtime"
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
func TestStarvedPods(t *testing.T) {
	length, err := time.ParseDuration(os.Getenv("CRIGUARD_TEST_SOAK"))
	if err != nil {
		t.Skip("make soak-loaded runs it")
	}
	control := startCluster(t)
	var direct int
	if t.Run("directly", func(t *testing.T) { direct = restartsUnderLoad(t, control, suite.Node.Direct, length) }); direct == 0 {
		t.Fatal("no pod was restarted directly, so there is nothing to compare with")
	}
	for _, runner := range []string{"runtime", "resident"} {
		t.Run(runner, func(t *testing.T) {
			guard := suite.Operate(t, "exec: {runner: "+runner+"}")
			// Two runs of one route differ by chance, so this allows two standard deviations of a count.
			if guarded := restartsUnderLoad(t, control, guard.Client, length); float64(guarded-direct) > 2*math.Sqrt(float64(direct)) {
				t.Errorf("%d restarts, and %d directly", guarded, direct)
			}
			if ran := guard.Status(t).GetResidentRunner().GetRan(); (ran > 0) != (runner == "resident") {
				t.Errorf("the resident runner ran %d probes", ran)
			}
		})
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
