//go:build e2e

package kubelet_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

const waitTimeout = time.Minute

// cluster is a control plane, and a kubelet on one socket.
type cluster struct {
	*kube.Cluster
	via     *node.Client
	kubelet *node.Process
	// forceDelete ends a test's pods by force, as they would take hours.
	forceDelete bool
	// critical makes the pods that are run next ones that kubelet never evicts.
	critical bool
	// sidecars go in the pods that are run next.
	sidecars []corev1.Container
}

func startCluster(t *testing.T) *kube.Cluster {
	t.Helper()
	return suite.Cluster(t, kube.Options{})
}

func TestKubelet(t *testing.T) {
	control := startCluster(t)
	t.Run("through criguard", func(t *testing.T) {
		guard := suite.Operate(t, "")
		c := startKubelet(t, control, guard.Client)
		suite.Together(t, map[string]func(*testing.T){
			"liveness, plain": c.hungLiveness(0, "sleep 300", "sleep", "300"),
			"liveness, shell": c.hungLiveness(1, hungChild, "sh", "-c", hungScript),
			"readiness":       c.hungReadiness,
			"start-up":        c.hungStartup,
			"slow once":       c.slowOnce,
			"a stuck shim":    c.deletedPastAStuckShim(guard),
		})
		c.everydayUse(t)
	})
	t.Run("roll-out", func(t *testing.T) {
		guard := suite.Operate(t, rolloutConfig())
		c := &rollout{startKubelet(t, control, guard.Client), guard}
		suite.Together(t, map[string]func(*testing.T){
			"audit predicts the restart": c.auditPredicts,
			"exit-code reaches events":   c.exitCodeInEvents,
			"a probe that cannot run":    c.missingProgram,
			"ceilings of hooks":          c.hookCeilings,
		})
	})
	t.Run("directly", func(t *testing.T) {
		c := startKubelet(t, control, suite.Node.Direct)
		suite.Together(t, map[string]func(*testing.T){"liveness, shell": c.unguardedLiveness, "slow once": c.slowOnce})
		c.everydayUse(t)
	})
}

func startKubelet(t *testing.T, control *kube.Cluster, via *node.Client, flags ...string) *cluster {
	t.Helper()
	c := &cluster{Cluster: control, via: via}
	t.Cleanup(func() {
		if c.kubelet == nil {
			return
		}
		c.kubelet.Stop(syscall.SIGKILL)
		if c.forceDelete {
			suite.Must(t, suite.Node.RemovePods(context.Background()))
		}
		if t.Failed() {
			t.Logf("kubelet's log:\n%s", c.kubelet.Tail())
		}
	})
	c.start(t, flags...)
	return c
}

func (c *cluster) start(t *testing.T, flags ...string) {
	t.Helper()
	var err error
	c.kubelet, err = c.StartKubelet(suite.Context(t, waitTimeout), c.via, flags...)
	suite.Must(t, err)
}
