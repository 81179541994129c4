//go:build e2e

package kubelet_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

// withAndWithout runs a test on a kubelet behind criguard and on one that is not, each before a tap.
func withAndWithout(t *testing.T, test func(t *testing.T, start func(flags ...string) *cluster, tap *suite.Tap, guarded bool)) {
	t.Helper()
	needLongOnContainerd(t)
	control := startCluster(t)
	for name, guarded := range map[string]bool{"through criguard": true, "directly": false} {
		t.Run(name, func(t *testing.T) {
			tap := suite.StartTap(t)
			via, err := node.Connect(tap.Socket)
			suite.Must(t, err)
			t.Cleanup(via.Close)
			if guarded {
				via = suite.Guard(t, "--runtime-endpoint", tap.Socket).Client
			}
			test(t, func(flags ...string) *cluster {
				c := startKubelet(t, control, via, flags...)
				c.forceDelete = true
				return c
			}, tap, guarded)
		})
	}
}

func TestOnePodsStatusHangs(t *testing.T) {
	withAndWithout(t, func(t *testing.T, start func(...string) *cluster, tap *suite.Tap, guarded bool) {
		t.Helper()
		c := start()
		hung, other := c.doom(t, corev1.Container{}, 1), c.doom(t, corev1.Container{}, 1)
		// kubelet's relist asks about a pod when one of its containers has changed.
		tap.Hung.Store(&hung.id)
		suite.Must(t, syscall.Kill(node.Processes(hung.id)[0].PID, syscall.SIGKILL))
		time.Sleep(2 * time.Second)
		suite.Must(t, syscall.Kill(node.Processes(other.id)[0].PID, syscall.SIGKILL))
		killed := time.Now()
		err := node.Await(suite.Context(t, 30*time.Second), func() error {
			time.Sleep(poll)
			p, err := c.Pod(t.Context(), other.name)
			if err == nil && p.Status.ContainerStatuses[0].RestartCount == 0 {
				return errors.New("the other pod has not been restarted")
			}
			return err
		})
		if t.Logf("after %s: %v", time.Since(killed).Round(100*time.Millisecond), err); (err == nil) != guarded {
			t.Error("want the other pod restarted only through criguard")
		}
	})
}

func TestTheRuntimeLeavesAnIdlePodOutOfItsStats(t *testing.T) {
	withAndWithout(t, func(t *testing.T, start func(...string) *cluster, tap *suite.Tap, guarded bool) {
		t.Helper()
		_, flags := smallDisk(t, halfTheDisk)
		c := start(flags...)
		idle := c.doom(t, corev1.Container{}, 1)
		tap.Omitted.Store(&idle.id)
		filler := c.run(t, corev1.Container{
			Command:      []string{"sh", "-c", "fill() { head -c 65000000 /dev/zero >>/scratch/fill; }; fill; until [ -e /shared/go ]; do /bin/sleep 0.2; done; fill; exec sleep 3000"},
			VolumeMounts: []corev1.VolumeMount{{Name: scratch, MountPath: "/scratch"}},
		}, 1)
		c.awaitDiskUse(t, filler)
		filler.touch(t, "go")
		filler.awaitEvent(t, "Evicted", "ephemeral-storage")
		if evicted := idle.events(t, "Evicted", "") > 0; evicted == guarded {
			t.Errorf("the idle pod was evicted first: %t", evicted)
		}
	})
}

// preemptsBehindAStuckShim has kubelet wait for a pod that a second StopContainer does not reach.
func preemptsBehindAStuckShim(t *testing.T, control *kube.Cluster) {
	t.Helper()
	needLongOnContainerd(t)
	n := press(t, control, enforce, diskThresholds)
	slow, next := n.stubborn(t, 30, sevenHours), n.start(t, corev1.Container{}, 1, 5, "exit")
	n.ready(t, slow)
	(&doomed{shim: node.Processes(slow.id)[0].Parent}).stick(t)
	n.fillDisk(t, "soft", 40)
	slow.awaitStop(t)
	slow.wantPreempted(t, n.fillDisk(t, "hard", 110), "the hard threshold")
	next.awaitEvent(t, "Evicted", "ephemeral-storage")
}
