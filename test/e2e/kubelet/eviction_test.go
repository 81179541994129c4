package kubelet_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

const (
	diskSize = 200 << 20
	// The threshold comes from a drop-in, and kubelet's folder from a flag.
	diskDropIn = `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
		"evictionHard": {"nodefs.available": "50%"}, "volumeStatsAggPeriod": "3s", "evictionPressureTransitionPeriod": "1s"}`
)

// smallDisk returns the flags of a kubelet whose folder is a small file system of its own.
func smallDisk(t *testing.T) []string {
	t.Helper()
	root, err := os.MkdirTemp("/var/lib", "kubelet-")
	suite.Must(t, err)
	suite.Must(t, syscall.Mount("small", root, "tmpfs", 0, fmt.Sprint("size=", diskSize)))
	dropIns := t.TempDir()
	suite.Must(t, os.WriteFile(filepath.Join(dropIns, "10-disk.conf"), []byte(diskDropIn), 0o600))
	return []string{"--root-dir", root, "--config-dir=" + dropIns}
}

// wantSameSignals compares criguard's signals with what kubelet reports.
func (c *cluster) wantSameSignals(t *testing.T, guard *suite.Operated) {
	t.Helper()
	// kubelet's figures are up to 15 s old, and the machine does other things meanwhile.
	slack := map[string]float64{
		"memory.available": 64 << 20, "allocatableMemory.available": 8 << 20, "pid.available": 50,
		"nodefs.available": 1 << 20, "nodefs.inodesFree": 50, "imagefs.available": 1 << 20, "imagefs.inodesFree": 50,
	}
	var top criguardv1.GetUsageResponse
	suite.Eventually(t, patience, func() error {
		guard.JSON(t, &top, "top")
		summary, err := c.Summary(t.Context())
		if err != nil {
			return err
		}
		theirs := summary.Signals()
		if len(top.GetSignals()) != len(slack) || len(theirs) != len(slack) {
			return fmt.Errorf("want every signal, got %v and kubelet's %v", top.GetSignals(), theirs)
		}
		for _, s := range top.GetSignals() {
			want := theirs[s.GetName()]
			if math.Abs(float64(s.GetAvailable())-float64(want.Available)) > slack[s.GetName()] || s.GetCapacity() != want.Capacity {
				err = errors.Join(err, fmt.Errorf("%v, but kubelet has %+v", s, want))
			}
		}
		return err
	})
	t.Logf("\n%s", guard.Run(t, "top"))
	hard := map[string]uint64{}
	for _, s := range top.GetSignals() {
		if s.GetHard() != nil {
			hard[s.GetName()] = s.GetHard().GetValue()
		}
	}
	want := map[string]uint64{"memory.available": 1 << 20, "allocatableMemory.available": 1 << 20, "nodefs.available": diskSize / 2}
	if fmt.Sprint(hard) != fmt.Sprint(want) || int(top.GetKubelet().GetPid()) != c.kubelet.PID() {
		t.Errorf("want the thresholds %v of pid %d, got %v of %v", want, c.kubelet.PID(), hard, top.GetKubelet())
	}
}

// awaitDiskUse waits until kubelet, which measures volumes only now and then,
// knows that the pod has written to its own.
func (c *cluster) awaitDiskUse(t *testing.T, p *pod) {
	t.Helper()
	suite.Eventually(t, patience, func() error {
		time.Sleep(node.Scale(poll))
		summary, err := c.Summary(t.Context())
		if err != nil {
			return err
		}
		for _, stats := range summary.Pods {
			if stats.PodRef.Name == p.name && stats.Storage.UsedBytes > 10<<20 {
				return nil
			}
		}
		return errors.New("kubelet has not measured the volume")
	})
}

// fillDiskBesideAStuckShim returns how long kubelet took to evict the pod that
// filled the disk, or zero if it had not after wait.
func (c *cluster) fillDiskBesideAStuckShim(t *testing.T, wait time.Duration) time.Duration {
	t.Helper()
	bystander := c.run(t, corev1.Container{}, 1)
	filler := c.run(t, corev1.Container{
		Command: []string{"sh", "-c", "fill() { head -c 65000000 /dev/zero >>/scratch/fill; }; " +
			"fill; mkfifo /shared/go; read line </shared/go; fill; : >/shared/full; exec sleep 3000"},
		VolumeMounts: []corev1.VolumeMount{{Name: scratch, MountPath: "/scratch"}},
	}, 1)
	first := node.Processes(containerID(bystander.await(t, "ready", ready)))[0]
	id := containerID(filler.await(t, "ready", ready))
	c.awaitDiskUse(t, filler)
	suite.Must(t, syscall.Kill(first.Parent, syscall.SIGSTOP))
	defer func() { suite.Must(t, syscall.Kill(first.Parent, syscall.SIGCONT)) }()

	exists := func(name string) func() error {
		return func() error {
			_, err := os.Stat(filler.file(name))
			return err
		}
	}
	suite.Eventually(t, patience, exists("go"))
	suite.Must(t, os.WriteFile(filler.file("go"), []byte("\n"), 0))
	suite.Eventually(t, patience, exists("full"))
	full := time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), node.Scale(wait))
	defer cancel()
	if node.Await(ctx, func() error {
		if time.Sleep(poll); len(node.Processes(id)) > 0 {
			return errors.New("it still runs")
		}
		return nil
	}) != nil {
		return 0
	}
	took := time.Since(full)
	filler.awaitEvent(t, "Evicted", "ephemeral-storage")
	if bystander.events(t, "Evicted", "") > 0 {
		t.Error("the pod with the stuck shim was evicted too")
	}
	return took
}

func testEviction(t *testing.T, control *kube.Cluster) {
	t.Helper()
	// criguard is there first, and then kubelet restarts with other settings.
	guard := suite.Operate(t, "")
	c := startKubelet(t, control, guard.Client)
	suite.Eventually(t, patience, func() error {
		if time.Sleep(poll); int(guard.Status(t).GetKubelet().GetPid()) != c.kubelet.PID() {
			return errors.New("criguard has not found kubelet")
		}
		return nil
	})
	c.kubelet.Stop(syscall.SIGKILL)
	c.start(t, smallDisk(t)...)
	c.wantSameSignals(t, guard)
	if !suite.OnContainerd() {
		t.Log("on CRI-O kubelet takes its stats from cAdvisor, and no shim can hold them up")
		return
	}

	if took := c.fillDiskBesideAStuckShim(t, 20*time.Second); took == 0 {
		t.Error("no pod was evicted")
	} else {
		t.Logf("evicted %s after the disk filled", took.Round(100*time.Millisecond))
	}
}

func testNoEviction(t *testing.T, control *kube.Cluster) {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("CRI-O has no shim to get stuck")
	}
	c := startKubelet(t, control, suite.Node.Direct, smallDisk(t)...)
	if took := c.fillDiskBesideAStuckShim(t, 22*time.Second); took != 0 {
		t.Errorf("kubelet evicted after %s without criguard too", took)
	}
}
