//go:build e2e

package kubelet_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
)

// blockOnHook leaves kubelet waiting for a hook, with the disk just past its hard threshold.
func (n *pressed) blockOnHook(t *testing.T) (slow, next *victim, full time.Time) {
	t.Helper()
	slow, next = n.slowHook(t, 30), n.start(t, corev1.Container{}, 1, 5, "exit")
	n.ready(t, slow)
	n.fillDisk(t, "soft", 40)
	slow.awaitStop(t)
	return slow, next, n.fillDisk(t, "hard", 110)
}

func preemptsASlowHook(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	slow, next, full := n.blockOnHook(t)
	if slow.gone(t, full, 14*time.Second) != 0 || !next.runs() {
		t.Error("something ended before the threshold had stood for 15 s")
	}
	slow.wantPreempted(t, full, "the hard threshold")
	slow.awaitFile(t, "term")
	slow.awaitEvent(t, "EvictionPreempted", "nodefs.available")
	next.awaitEvent(t, "Evicted", "ephemeral-storage")
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", slow)
	t.Logf("\n%s", n.guard.Run(t, "status"))
}

// preemptsWhenPassesListImages turns off the gate that kubelet 1.31 turned on. On
// CRI-O a pass then makes no call but ListImages.
func preemptsWhenPassesListImages(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds+`, "featureGates": {"KubeletSeparateDiskGC": false}`)
	slow, _, full := n.blockOnHook(t)
	slow.wantPreempted(t, full, "the hard threshold")
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", slow)
}

// leftAlone returns a test of a slow hook that nothing must preempt.
func leftAlone(config, report string) func(*testing.T, *kube.Cluster) {
	return func(t *testing.T, control *kube.Cluster) {
		t.Helper()
		n := press(t, control, config, diskThresholds)
		slow, next, full := n.blockOnHook(t)
		if slow.gone(t, full, 30*time.Second) != 0 || !next.runs() {
			t.Error("a pod has ended")
		}
		if n.guard == nil {
			return
		}
		suite.WantText(t, n.guard.Run(t, "status"), "KUBELET CANNOT EVICT", report, slow.name)
		n.guard.WantMetrics(t, map[string]float64{"criguard_eviction_blocked": 1})
		if strings.Contains(config, "exempt") {
			n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "")
		} else {
			n.wantPreemptions(t, criguardv1.Mode_MODE_AUDIT, "nodefs.available", slow)
		}
	}
}

func preemptsOneAfterAnother(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, memoryThresholds)
	first, second := n.stubborn(t, 20, sevenHours), n.stubborn(t, 1, sevenHours)
	n.ready(t, first)
	// Memory that outlives the first pod keeps the soft threshold crossed.
	takeMemory(t, 130)
	first.awaitStop(t)
	first.wantPreempted(t, n.fillDisk(t, "hard", 150), "the hard threshold")
	second.wantPreempted(t, second.awaitStop(t), "its own stop began")
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", first, second)
}

func preemptsForMemory(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, memoryThresholds)
	slow := n.slowHook(t, 20)
	n.ready(t, slow)
	takeMemory(t, 130)
	slow.awaitStop(t)
	// The disk is past its threshold too.
	takeMemory(t, 200)
	slow.wantPreempted(t, n.fillDisk(t, "hard", 150), "the hard threshold")
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "allocatableMemory.available", slow)
}

// preemptsASidecarToo also has a short sleep before the drain, and a replica that is none the worse for it.
func preemptsASidecarToo(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	nap := corev1.Container{Lifecycle: &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 5}}}}
	n.start(t, nap, 10, 1, "exit")
	n.sidecars = sidecarOnly()
	slow := n.start(t, nap, sevenHours, 30, markStop)
	status, err := n.Pod(t.Context(), slow.name)
	suite.Must(t, err)
	sidecar := &victim{slow.pod, containerID(status.Status.InitContainerStatuses[0])}
	n.ready(t, slow)
	n.fillDisk(t, "soft", 40)
	slow.awaitStop(t)
	full := n.fillDisk(t, "hard", 80)
	slow.wantPreempted(t, full, "the hard threshold")
	if !sidecar.runs() {
		t.Error("the sidecar was stopped before kubelet came to it")
	}
	sidecar.wantPreempted(t, full, "the hard threshold")
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", slow)
}

// preemptsAPodThatWasDraining has kubelet choose one that is stopping already.
func preemptsAPodThatWasDraining(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, strings.Replace(memoryThresholds, `"1s"`, `"15s"`, 1))
	big, small := n.slowHook(t, 20), n.start(t, corev1.Container{}, sevenHours, 1, markStop)
	n.ready(t, big)
	takeMemory(t, 130)
	suite.Must(t, n.DeletePod(t.Context(), big.name))
	big.awaitStop(t)
	time.Sleep(40 * time.Second)
	takeMemory(t, 200)
	if big.gone(t, time.Now(), waitTimeout) == 0 || !small.runs() {
		t.Error("want only the pod preempted that was stopping")
	}
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "allocatableMemory.available", big)
}

// sparesADeletedPod deletes one that uses more, just as kubelet begins to evict another.
func sparesADeletedPod(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	evicted, deleted := n.slowHook(t, 30), n.slowHook(t, 1)
	n.ready(t, evicted)
	n.fillDisk(t, "soft", 40)
	evicted.awaitStop(t)
	suite.Must(t, n.DeletePod(t.Context(), deleted.name))
	if r := suite.Exec(t.Context(), suite.Node.Direct, deleted.id, 0, "sh", "-c", "head -c 60m /dev/zero >/scratch/more"); !r.Passed() {
		t.Fatal(r)
	}
	evicted.wantPreempted(t, n.fillDisk(t, "hard", 50), "the hard threshold")
	if !deleted.runs() {
		t.Error("the deleted pod lost its grace")
	}
}

func graceRunsInFull(t *testing.T, control *kube.Cluster) {
	t.Helper()
	const grace = 35
	n := press(t, control, "eviction: {mode: enforce, patience: 1s}", diskThresholds)
	v := n.stubborn(t, 30, grace)
	n.ready(t, v)
	n.fillDisk(t, "soft", 40)
	if took := v.gone(t, v.awaitStop(t), 2*grace*time.Second); took < (grace-1)*time.Second {
		t.Errorf("gone after %s", took)
	}
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "")
}

// sparesOtherStops has them begin under a soft threshold that is never due.
func sparesOtherStops(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, strings.Replace(diskThresholds, `"1s"`, `"1h"`, 1))
	// kubelet evicts no critical pod.
	n.critical = true
	draining := n.slowHook(t, 1)
	restarting := n.start(t, corev1.Container{LivenessProbe: probe(1, "sh", "-c", "[ ! -e /shared/sick ]")}, sevenHours, 1, markStop)
	n.critical = false
	other := n.stubborn(t, 30, sevenHours)
	n.ready(t, other)

	n.fillDisk(t, "soft", 40)
	restarting.touch(t, "sick")
	suite.Must(t, n.DeletePod(t.Context(), draining.name))
	draining.awaitStop(t)
	restarting.awaitStop(t)
	full := n.fillDisk(t, "hard", 120)
	if other.gone(t, full, freedWithin) == 0 {
		t.Error("kubelet has evicted nothing")
	}
	if draining.gone(t, full, 80*time.Second) != 0 || !restarting.runs() {
		t.Error("a stop that blocks nothing lost its grace")
	}
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "")
	suite.WantText(t, n.guard.Run(t, "top"), "BELOW HARD for 1m")
	if e := n.guard.Status(t).GetEviction(); e.GetStopsInFlight() != 2 || e.GetBlockedBy() != "" {
		t.Errorf("want two stops in flight and kubelet at work, got %v", e)
	}
}

func reportsASleepHook(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	held := n.start(t, corev1.Container{Lifecycle: &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: sevenHours}}}}, sevenHours, 30, "exit")
	draining := n.slowHook(t, 1)
	n.ready(t, held)
	n.fillDisk(t, "soft", 40)
	held.awaitEvent(t, "Evicted", "")
	time.Sleep(5 * time.Second)
	suite.Must(t, n.DeletePod(t.Context(), draining.name))
	n.fillDisk(t, "hard", 110)
	suite.Eventually(t, 2*waitTimeout, func() error {
		if time.Sleep(time.Second); !strings.Contains(n.guard.Status(t).GetEviction().GetBlockedBy(), "preStop hook, probably in one of: default/"+held.name) {
			return errors.New("the hook has not been reported")
		}
		return nil
	})
	if !held.runs() || !draining.runs() {
		t.Error("a pod has ended")
	}
	n.wantPreemptions(t, criguardv1.Mode_MODE_ENFORCE, "")
}

func TestEvictionPreemption(t *testing.T) {
	control := startCluster(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, *kube.Cluster)
		long bool
	}{
		{"a slow hook", preemptsASlowHook, false},
		{"passes that list images", preemptsWhenPassesListImages, true},
		{"a stuck shim", preemptsBehindAStuckShim, true},
		{"directly", leftAlone("", ""), true},
		{"audit", leftAlone("# the defaults", "would preempt"), true},
		{"exempt", leftAlone("eviction: {mode: enforce, exempt: [{namespace: default}]}", "exempt"), true},
		{"one after another", preemptsOneAfterAnother, true},
		{"a sidecar", preemptsASidecarToo, true},
		{"was draining", preemptsAPodThatWasDraining, true},
		{"a deleted pod", sparesADeletedPod, true},
		{"memory", preemptsForMemory, true},
		{"below the hard threshold", graceRunsInFull, true},
		{"other stops", sparesOtherStops, true},
		{"a sleep hook", reportsASleepHook, true},
	} {
		t.Run(test.name, func(t *testing.T) {
			if test.long && !suite.Long() {
				t.Skip("make test-long runs it")
			}
			test.run(t, control)
		})
	}
}
