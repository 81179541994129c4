//go:build e2e

package kubelet_test

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

func needLongOnContainerd(t *testing.T) {
	t.Helper()
	if !suite.Long() {
		t.Skip("make test-long runs it")
	}
	if !suite.OnContainerd() {
		t.Skip("CRI-O has no shim to get stuck")
	}
}

func sidecarOnly() []corev1.Container {
	return []corev1.Container{{
		Name: "sidecar", Image: node.Image, RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
		// It takes 5 s to shut down.
		Command:      []string{"sh", "-c", `trap '/bin/sleep 5; : >/shared/flushed; exit' TERM; while :; do /bin/sleep 0.2; done`},
		VolumeMounts: []corev1.VolumeMount{{Name: "shared", MountPath: "/shared"}},
	}}
}

func TestAPodWithAStuckShimCanGo(t *testing.T) {
	needLongOnContainerd(t)
	control := startCluster(t)
	guard := suite.Operate(t, "exec: {startAllowance: 2s}\nrules: [{match: {container: audited}, exec: {mode: audit}}]", "--kubeconfig", control.NodeKubeconfig())
	c := startKubelet(t, control, guard.Client)
	c.forceDelete = true
	liveness := corev1.Container{LivenessProbe: probe(1, "true")}
	hook := &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sleep", "300"}}}}
	bystander := c.doom(t, liveness, 1)
	plain, hooked, restarted := c.doom(t, corev1.Container{}, 30), c.doom(t, corev1.Container{Lifecycle: hook}, 10), c.doom(t, liveness, 5)
	audited, crashed := c.doom(t, corev1.Container{Name: "audited"}, 5), c.doom(t, corev1.Container{}, 5)
	idle := c.doom(t, corev1.Container{Command: []string{"sh", "-c", ": >/shared/alive; until [ -e /shared/exit ]; do /bin/sleep 0.2; done"}}, 5)
	c.sidecars = sidecarOnly()
	withSidecar, spared := c.doom(t, corev1.Container{}, 20), c.doom(t, liveness, 5)

	//nolint:thelper // they are tests
	suite.Together(t, map[string]func(*testing.T){
		"deleted": func(t *testing.T) {
			plain.wantGone(t, plain.stickAndDelete(t))
			plain.wantWholeGrace(t)
			plain.wantActs(t, guard, allThreeActs)
		},
		"deleted, with a preStop hook": func(t *testing.T) { hooked.wantGone(t, hooked.stickAndDelete(t)) },
		"deleted, with a sidecar": func(t *testing.T) {
			withSidecar.wantGone(t, withSidecar.stickAndDelete(t))
			withSidecar.wantWholeGrace(t)
			if !withSidecar.awaitFile(t, "flushed").After(withSidecar.awaitFile(t, "alive")) {
				t.Error("the sidecar has ended before the app")
			}
		},
		"deleted after a crash that the shim missed": func(t *testing.T) {
			crashed.stick(t)
			suite.Must(t, syscall.Kill(node.Processes(crashed.id)[0].PID, syscall.SIGKILL))
			crashed.wantGone(t, crashed.stickAndDelete(t))
			crashed.wantActs(t, guard, "enforce:kill_shim")
		},
		"deleted while no container runs": func(t *testing.T) {
			idle.touch(t, "exit")
			idle.await(t, "in its back-off", func(s corev1.ContainerStatus) bool { return s.RestartCount > 0 && s.State.Running == nil })
			idle.wantGone(t, idle.stickAndDelete(t))
			idle.wantActs(t, guard, "enforce:kill_shim")
		},
		"restarted": func(t *testing.T) {
			restarted.stick(t)
			restarted.awaitEvent(t, "Killing", "liveness")
			restarted.within(t, time.Now(), "restarted", func() error {
				p, err := restarted.Pod(t.Context(), restarted.name)
				if err == nil && (p.Status.ContainerStatuses[0].RestartCount == 0 || !running(p.Status.ContainerStatuses[0])) {
					return errors.New("the container has not been restarted")
				}
				return err
			})
			restarted.wantActs(t, guard, allThreeActs)
			restarted.awaitEvent(t, "ShimKilled", "unresponsive shim")
		},
		"restarted beside a container that runs on": func(t *testing.T) { sparesASidecar(t, spared, guard) },
		"audit": func(t *testing.T) {
			audited.stickAndDelete(t)
			time.Sleep(audited.grace + goneWithin)
			audited.wantUntouched(t)
			audited.wantActs(t, guard, "audit:signal audit:kill_container audit:kill_shim")
			suite.WantText(t, guard.Run(t, "status"), "would have killed the shim", "UNRESPONSIVE SHIM", "mode audit")
		},
	})
	bystander.wantUntouched(t)
	suite.Eventually(t, 2*time.Minute, func() error {
		if time.Sleep(time.Second); len(leftovers(plain.traces...)) > 0 {
			return fmt.Errorf("kubelet's garbage collection has left %q", leftovers(plain.traces...))
		}
		return nil
	})
	t.Logf("\n%s", guard.Run(t, "status"))
}

func sparesASidecar(t *testing.T, d *doomed, guard *suite.Operated) {
	t.Helper()
	p, err := d.Pod(t.Context(), d.name)
	suite.Must(t, err)
	d.stick(t)
	d.awaitEvent(t, "Killing", "liveness")
	time.Sleep(d.grace + goneWithin)
	d.wantUntouched(t)
	d.wantActs(t, guard, "")
	if !d.shimRuns() || len(node.Processes(containerID(p.Status.InitContainerStatuses[0]))) == 0 {
		t.Error("the shim or the sidecar has gone")
	}
	suite.WantText(t, guard.Run(t, "status"), "would kill container sidecar; the app is left running")
	guard.AwaitHealth(t, "stuck", 1, "from stopping")
	d.wantGone(t, d.stickAndDelete(t))
}

func TestAPodWithAStuckShimStaysWithoutCriguard(t *testing.T) {
	needLongOnContainerd(t)
	c := startKubelet(t, startCluster(t), suite.Node.Direct)
	c.forceDelete = true
	d := c.doom(t, corev1.Container{}, 5)
	d.stickAndDelete(t)
	time.Sleep(2 * (d.grace + goneWithin))
	d.wantUntouched(t)
}

func TestAStuckPodThatFillsTheDiskIsEvicted(t *testing.T) {
	needLongOnContainerd(t)
	guard := suite.Operate(t, "")
	// The node's /var/lib is in memory, and holds the images and the writable layers.
	var images syscall.Statfs_t
	suite.Must(t, syscall.Statfs("/var/lib", &images))
	_, flags := smallDisk(t, fmt.Sprintf(`"evictionHard": {"imagefs.available": "%d"}`, int64(images.Bavail)*images.Bsize-200<<20))
	c := startKubelet(t, startCluster(t), guard.Client, flags...)
	c.forceDelete = true
	var innocent []*doomed
	for range 3 {
		innocent = append(innocent, c.doom(t, corev1.Container{}, 1))
		innocent[len(innocent)-1].write(t, 3)
	}
	hog := c.doom(t, corev1.Container{}, 1)
	c.wantLayer(t, innocent[2].pod)
	hog.stick(t)
	hog.write(t, 320)
	hog.awaitEvent(t, "Evicted", "ephemeral-storage")
	hog.within(t, time.Now(), "evicted", func() error {
		p, err := hog.Pod(t.Context(), hog.name)
		if err == nil && (p.Status.Phase != corev1.PodFailed || hog.shimRuns()) {
			return errors.New("the pod has not ended")
		}
		return err
	})
	time.Sleep(25 * time.Second)
	for _, d := range innocent {
		d.wantUntouched(t)
	}
}

// write adds a file of that size to the container's writable layer.
func (d *doomed) write(t *testing.T, megabytes int) {
	t.Helper()
	suite.Must(t, os.WriteFile(fmt.Sprintf("/proc/%d/root/fill-%d", node.Processes(d.id)[0].PID, megabytes), make([]byte, megabytes<<20), 0o600))
}
