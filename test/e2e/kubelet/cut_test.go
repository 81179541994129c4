//go:build e2e

package kubelet_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

const (
	sevenHours = 7 * 60 * 60
	enforce    = "eviction: {mode: enforce}"
	// freedWithin is the limit for a cut. kubelet's periods do not scale.
	freedWithin = 25 * time.Second

	// Of the 200 MiB of the small disk, 140 free is the soft threshold and 60 the hard.
	diskThresholds = `"evictionHard": {"nodefs.available": "60Mi"}, "evictionSoft": {"nodefs.available": "140Mi"},
		"evictionSoftGracePeriod": {"nodefs.available": "1s"}`
	// Pods have 500 MiB. kubelet acts on memory first, so with this soft
	// threshold crossed it blocks again and again, however full the disk.
	memoryThresholds = `"evictionHard": {"memory.available": "200Mi", "nodefs.available": "60Mi"},
		"evictionSoft": {"allocatableMemory.available": "400Mi"}, "evictionSoftGracePeriod": {"allocatableMemory.available": "1s"}`
)

// pressed is a node with little disk and memory, and a scraper of kubelet's stats.
type pressed struct {
	*cluster
	// guard is nil in a control.
	guard *suite.Operated
	root  string
}

func press(t *testing.T, control *kube.Cluster, config, thresholds string) *pressed {
	t.Helper()
	fs, err := procfs.NewDefaultFS()
	suite.Must(t, err)
	memory, err := fs.Meminfo()
	suite.Must(t, err)
	n, via := &pressed{}, suite.Node.Direct
	if config != "" {
		n.guard = suite.Operate(t, config, "--log-level", "debug")
		via = n.guard.Client
	}
	var flags []string
	n.root, flags = smallDisk(t, fmt.Sprintf(`%s, "evictionMaxPodGracePeriod": %d, "systemReserved": {"memory": "%d"}`,
		thresholds, sevenHours, *memory.MemTotalBytes-500<<20))
	n.cluster = startKubelet(t, control, via, flags...)
	n.impatient = true

	var scraper sync.WaitGroup
	t.Cleanup(scraper.Wait)
	scraper.Go(func() {
		for tick := time.Tick(5 * time.Second); t.Context().Err() == nil; {
			// It fails while the API server has yet to learn kubelet's port.
			_, _ = n.Summary(t.Context())
			select {
			case <-tick:
			case <-t.Context().Done():
			}
		}
	})
	return n
}

// victim is a running pod, and the id of its container.
type victim struct {
	*pod
	id string
}

// Each of these marks the moment at which kubelet begins to stop it.
const markStop = ": >/shared/stopping"

func (n *pressed) start(t *testing.T, c corev1.Container, grace int64, megabytes int, onTerm string) *victim {
	t.Helper()
	// What it writes to each volume sets its rank.
	c.Command = []string{"sh", "-c", fmt.Sprintf(`trap '%s' TERM
		fill() { head -c $(($2 << 20)) /dev/zero >>$1/fill; }
		fill /scratch %[2]d; fill /memory %[2]d; : >/shared/filled
		while :; do /bin/sleep 0.2; done`, onTerm, megabytes)}
	c.VolumeMounts = []corev1.VolumeMount{{Name: scratch, MountPath: "/scratch"}, {Name: inMemory, MountPath: "/memory"}}
	p := n.run(t, c, grace)
	v := &victim{p, containerID(p.await(t, "ready", ready))}
	v.awaitFile(t, "filled")
	return v
}

func (n *pressed) slowHook(t *testing.T, megabytes int) *victim {
	t.Helper()
	hook := &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", fmt.Sprint(markStop, "; sleep ", sevenHours)}}}
	return n.start(t, corev1.Container{Lifecycle: &corev1.Lifecycle{PreStop: hook}}, sevenHours, megabytes, ": >/shared/term")
}

func (n *pressed) stubborn(t *testing.T, megabytes int, grace int64) *victim {
	t.Helper()
	return n.start(t, corev1.Container{}, grace, megabytes, "[ -e /shared/stopping ] || "+markStop)
}

// ready waits until kubelet can rank the pod first, and criguard has seen a pass.
func (n *pressed) ready(t *testing.T, first *victim) {
	t.Helper()
	n.awaitDiskUse(t, first.pod)
	suite.Eventually(t, patience, func() error {
		if time.Sleep(poll); n.guard != nil && n.guard.Status(t).GetEviction().GetLastPass() == nil {
			return errors.New("criguard has seen no pass")
		}
		return nil
	})
}

// fillDisk takes space that no eviction frees, and returns when.
func (n *pressed) fillDisk(t *testing.T, name string, megabytes int) time.Time {
	t.Helper()
	suite.Must(t, os.WriteFile(filepath.Join(n.root, name), make([]byte, megabytes<<20), 0o600))
	return time.Now()
}

func (v *victim) awaitStop(t *testing.T) time.Time {
	t.Helper()
	return v.awaitFile(t, "stopping")
}

func (v *victim) runs() bool {
	return len(node.Processes(v.id)) > 0
}

// gone returns how long after since the container ended, or zero if it ran for all of limit.
func (v *victim) gone(t *testing.T, since time.Time, limit time.Duration) time.Duration {
	t.Helper()
	ctx, cancel := context.WithDeadline(t.Context(), since.Add(limit))
	defer cancel()
	for ; v.runs(); time.Sleep(poll) {
		if ctx.Err() != nil {
			return 0
		}
	}
	return time.Since(since)
}

func (v *victim) wantCut(t *testing.T, since time.Time, what string) {
	t.Helper()
	took := v.gone(t, since, freedWithin+node.Scale(time.Second)-time.Second)
	if took == 0 {
		t.Fatalf("the pod still runs %s after %s", freedWithin, what)
	}
	t.Logf("gone %s after %s", took.Round(100*time.Millisecond), what)
}

func (n *pressed) wantCuts(t *testing.T, mode criguardv1.Mode, signal string, victims ...*victim) {
	t.Helper()
	cuts := n.guard.Status(t).GetEviction().GetCuts()
	if len(cuts) != len(victims) {
		t.Fatalf("want %d cuts, got %v", len(victims), cuts)
	}
	for i, c := range cuts {
		if c.GetPod().GetName() != victims[i].name || c.GetMode() != mode || c.GetSignal() != signal ||
			c.GetAvailable() >= c.GetThreshold() || (c.GetGraceLeft().AsDuration()-7*time.Hour).Abs() > 5*time.Minute {
			t.Errorf("want a cut of %s for %s, got %v", victims[i].name, signal, c)
		}
	}
	if len(victims) > 0 {
		name := strings.ToLower(strings.TrimPrefix(mode.String(), "MODE_"))
		n.guard.WantMetrics(t, map[string]float64{fmt.Sprintf(`criguard_eviction_cuts_total{mode=%q,signal=%q}`, name, signal): float64(len(victims))})
		suite.WantText(t, n.guard.Process.Log(), "cut a pod's grace period", victims[0].name, "graceLeft")
	}
}

// blockOnHook leaves kubelet waiting for a hook, with the disk just past its hard threshold.
func (n *pressed) blockOnHook(t *testing.T) (slow, next *victim, full time.Time) {
	t.Helper()
	slow, next = n.slowHook(t, 30), n.start(t, corev1.Container{}, 1, 5, "exit")
	n.ready(t, slow)
	n.fillDisk(t, "soft", 40)
	slow.awaitStop(t)
	return slow, next, n.fillDisk(t, "hard", 110)
}

func cutsASlowHook(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	slow, next, full := n.blockOnHook(t)
	if slow.gone(t, full, 14*time.Second) != 0 || !next.runs() {
		t.Error("something ended before the threshold had stood for 15 s")
	}
	slow.wantCut(t, full, "the hard threshold")
	slow.awaitFile(t, "term")
	next.awaitEvent(t, "Evicted", "ephemeral-storage")
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", slow)
	t.Logf("\n%s", n.guard.Run(t, "status"))
}

// leftAlone returns a test of a slow hook that nothing must cut.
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
			n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "")
		} else {
			n.wantCuts(t, criguardv1.Mode_MODE_AUDIT, "nodefs.available", slow)
		}
	}
}

func cutsOneAfterAnother(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, memoryThresholds)
	first, second := n.stubborn(t, 20, sevenHours), n.stubborn(t, 1, sevenHours)
	n.ready(t, first)
	// Memory that outlives the first pod keeps the soft threshold crossed.
	takeMemory(t, 130)
	first.awaitStop(t)
	first.wantCut(t, n.fillDisk(t, "hard", 150), "the hard threshold")
	second.wantCut(t, second.awaitStop(t), "its own stop began")
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", first, second)
}

// takeMemory charges the cgroup of all pods with memory that no pod has.
func takeMemory(t *testing.T, megabytes int) {
	t.Helper()
	var group string
	for _, pods := range []string{"memory/kubepods", "kubepods", "kubepods.slice"} {
		if dir := filepath.Join("/sys/fs/cgroup", pods, fmt.Sprint("ballast-", megabytes)); os.Mkdir(dir, 0o755) == nil {
			group = dir
			break
		}
	}
	t.Cleanup(func() { suite.Must(t, os.Remove(group)) })
	// The node's temporary files are in memory.
	script := `echo $$ >"$0/cgroup.procs" && exec head -c "$1" /dev/zero >"$2/fill"`
	if out, err := exec.CommandContext(t.Context(), "sh", "-c", script, group, fmt.Sprint(megabytes<<20), t.TempDir()).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

func cutsForMemory(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, memoryThresholds)
	slow := n.slowHook(t, 20)
	n.ready(t, slow)
	takeMemory(t, 130)
	slow.awaitStop(t)
	// The disk is past its threshold too.
	takeMemory(t, 200)
	slow.wantCut(t, n.fillDisk(t, "hard", 150), "the hard threshold")
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "allocatableMemory.available", slow)
}

// cutsASidecarToo also has a short sleep before the drain, and a replica that is none the worse for it.
func cutsASidecarToo(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, diskThresholds)
	nap := corev1.Container{Lifecycle: &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 5}}}}
	n.start(t, nap, 10, 1, "exit")
	n.sidecars = []corev1.Container{{
		Name: "sidecar", Image: node.Image, Command: []string{"sleep", "2147483647"}, RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
	}}
	slow := n.start(t, nap, sevenHours, 30, markStop)
	status, err := n.Pod(t.Context(), slow.name)
	suite.Must(t, err)
	sidecar := &victim{slow.pod, containerID(status.Status.InitContainerStatuses[0])}
	n.ready(t, slow)
	n.fillDisk(t, "soft", 40)
	slow.awaitStop(t)
	full := n.fillDisk(t, "hard", 80)
	slow.wantCut(t, full, "the hard threshold")
	if !sidecar.runs() {
		t.Error("the sidecar was stopped before kubelet came to it")
	}
	sidecar.wantCut(t, full, "the hard threshold")
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "nodefs.available", slow)
}

// cutsAPodThatWasDraining has kubelet choose one that is stopping already.
func cutsAPodThatWasDraining(t *testing.T, control *kube.Cluster) {
	t.Helper()
	n := press(t, control, enforce, strings.Replace(memoryThresholds, `"1s"`, `"15s"`, 1))
	big, small := n.slowHook(t, 20), n.slowHook(t, 1)
	n.ready(t, big)
	takeMemory(t, 130)
	for _, v := range []*victim{small, big} {
		suite.Must(t, n.DeletePod(t.Context(), v.name))
		v.awaitStop(t)
	}
	time.Sleep(40 * time.Second)
	takeMemory(t, 200)
	if big.gone(t, time.Now(), patience) == 0 || !small.runs() {
		t.Error("want the pod cut that uses more")
	}
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "allocatableMemory.available", big)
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
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "")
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
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "")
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
	suite.Eventually(t, 2*patience, func() error {
		if time.Sleep(time.Second); !strings.Contains(n.guard.Status(t).GetEviction().GetBlockedBy(), "preStop hook, probably in one of: default/"+held.name) {
			return errors.New("the hook has not been reported")
		}
		return nil
	})
	if !held.runs() || !draining.runs() {
		t.Error("a pod has ended")
	}
	n.wantCuts(t, criguardv1.Mode_MODE_ENFORCE, "")
}

func TestCuts(t *testing.T) {
	control := startCluster(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, *kube.Cluster)
		long bool
	}{
		{"a slow hook", cutsASlowHook, false},
		{"directly", leftAlone("", ""), true},
		{"audit", leftAlone("# the defaults", "would cut"), true},
		{"exempt", leftAlone("eviction: {mode: enforce, exempt: [{namespace: default}]}", "exempt"), true},
		{"one after another", cutsOneAfterAnother, true},
		{"a sidecar", cutsASidecarToo, true},
		{"was draining", cutsAPodThatWasDraining, true},
		{"memory", cutsForMemory, true},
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
