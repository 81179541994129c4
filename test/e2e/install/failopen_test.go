//go:build e2e

package install_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

const (
	standbyUnit     = "criguard-standby.service"
	standbyDir      = "/var/lib/criguard/standby"
	defaultModeFile = "/etc/criguard/default-mode"
	flagsOverride   = "/etc/default/criguard"
	// notReadyTimeout is how long kubelet takes at most to report a runtime that it cannot reach.
	notReadyTimeout = 50 * time.Second
)

func (c *cluster) defaultMode(t *testing.T) {
	t.Helper()
	write(t, configFile, "")
	run(t, "systemctl", "reload", "criguard")
	eventually(t, func() error {
		out, err := try(t, criguard, "config", "explain", c.container)
		if !regexp.MustCompile(`mode +audit +` + defaultModeFile + ` \(chosen at install\)`).MatchString(out) {
			return errors.Join(errors.New(out), err)
		}
		return nil
	})
}

func stopUnits(t *testing.T) {
	t.Helper()
	run(t, "systemctl", "stop", "criguard.socket", "criguard.service")
}

// startUnits returns once kubelet goes through criguard again.
func startUnits(t *testing.T) {
	t.Helper()
	start := time.Now()
	run(t, "systemctl", "start", "criguard.socket", "criguard.service")
	awaitKubeletConnected(t)
	t.Logf("kubelet was back on criguard after %s", time.Since(start).Round(100*time.Millisecond))
}

// endCrashLoop starts criguard once its fault has been removed. A start can join one that began
// before that, and fail with it.
func endCrashLoop(t *testing.T) {
	t.Helper()
	eventually(t, func() error {
		_, err := try(t, "systemctl", "start", "criguard.socket", "criguard.service")
		return err
	})
}

// hide moves files out of the way, until restore is called.
func hide(t *testing.T, paths ...string) (restore func()) {
	t.Helper()
	for _, path := range paths {
		suite.Must(t, os.Rename(path, path+".hidden"))
	}
	return func() {
		for _, path := range paths {
			suite.Must(t, os.Rename(path+".hidden", path))
		}
	}
}

// wantReadyThrough fails the test unless the node stays Ready, and its pod is probed, after fault has taken criguard down.
func (c *cluster) wantReadyThrough(t *testing.T, fault func()) {
	t.Helper()
	ready, start := c.readySince(t), time.Now()
	fault()
	c.awaitProbe(t)
	t.Logf("probes ran again after %s", time.Since(start).Round(100*time.Millisecond))
	time.Sleep(notReadyTimeout - time.Since(start))
	if now, err := c.ReadySince(t.Context(), time.Time{}); err != nil || !now.Equal(ready) {
		t.Errorf("the node had been Ready since %s, and is now since %s: %v", ready, now, err)
	}
	if state := property(t, "criguard", "ActiveState"); state == "active" {
		t.Error("criguard is not down")
	}
	c.awaitProbe(t)
}

func (c *cluster) failOpen(t *testing.T) {
	t.Helper()
	defer keeping(t, "kubelet")()
	restart := func() { runFailing(t, "systemctl", "restart", "criguard") }
	t.Run("units stopped", func(t *testing.T) {
		defer startUnits(t)
		c.wantReadyThrough(t, func() { stopUnits(t) })
	})
	t.Run("binary missing", func(t *testing.T) {
		defer awaitKubeletConnected(t)
		defer endCrashLoop(t)
		defer hide(t, criguard)()
		c.wantReadyThrough(t, restart)
	})
	t.Run("a bad flag", func(t *testing.T) {
		defer awaitKubeletConnected(t)
		defer endCrashLoop(t)
		defer func() { suite.Must(t, os.Remove(flagsOverride)) }()
		write(t, flagsOverride, "CRIGUARD_FLAGS=--no-such-flag\n")
		c.wantReadyThrough(t, restart)
	})
}

// brokenStop stops criguard for good while kubelet stops a pod that ignores SIGTERM.
func (c *cluster) brokenStop(t *testing.T) {
	t.Helper()
	defer keeping(t, "kubelet")()
	const name = "stopping"
	shared, grace := t.TempDir(), node.Scale(30*time.Second)
	pod := steadyPod(shared)
	pod.Name, pod.Spec.TerminationGracePeriodSeconds = name, new(int64(grace.Seconds()))
	pod.Spec.Containers = []corev1.Container{{
		Name: name, Image: node.Image, VolumeMounts: pod.Spec.Containers[0].VolumeMounts,
		Command: []string{"sh", "-c", "while :; do touch /shared/alive; sleep 0.2; done"},
	}}
	suite.Must(t, c.CreatePod(t.Context(), pod))
	await := func(pattern string) {
		eventually(t, func() error {
			if found, _ := filepath.Glob(pattern); len(found) == 0 {
				return fmt.Errorf("there is no %s", pattern)
			}
			return nil
		})
	}
	await(filepath.Join(shared, "alive"))
	deleted := time.Now()
	suite.Must(t, c.DeletePod(t.Context(), name))
	await("/var/lib/criguard/journal.v1/stop,*")
	stopUnits(t)
	defer startUnits(t)

	suite.Eventually(t, 2*waitTimeout, func() error {
		if _, err := c.Pod(t.Context(), name); !errors.Is(err, kube.ErrNotFound) {
			time.Sleep(poll)
			return errors.Join(errors.New("the pod has not gone"), err)
		}
		return nil
	})
	alive, err := os.Stat(filepath.Join(shared, "alive"))
	suite.Must(t, err)
	lived := alive.ModTime().Sub(deleted).Round(100 * time.Millisecond)
	if t.Logf("the app lived for %s of its %s", lived, grace); lived < grace-time.Second {
		t.Error("it lost its grace")
	}
}

func (c *cluster) lastResort(t *testing.T) {
	t.Helper()
	restore := hide(t, criguard, standbyDir+"/criguard")
	func() {
		defer restore()
		c.wantReadyThrough(t, func() { runFailing(t, "systemctl", "restart", "criguard") })
		suite.WantText(t, run(t, "readlink", socket), suite.Node.RuntimeSocket())
	}()
	// Only the runtime could tell kubelet to connect again.
	endCrashLoop(t)
	run(t, "systemctl", "restart", "kubelet")
	awaitKubeletConnected(t)
}

func (c *cluster) withoutStandby(t *testing.T) {
	t.Helper()
	run(t, "systemctl", "mask", "--now", standbyUnit)
	defer c.readySince(t)
	defer run(t, "systemctl", "unmask", standbyUnit)
	defer startUnits(t)
	start := time.Now()
	stopUnits(t)
	suite.Eventually(t, notReadyTimeout, func() error {
		if _, err := c.ReadySince(t.Context(), time.Time{}); err == nil {
			time.Sleep(poll)
			return errors.New("the node is Ready")
		}
		return nil
	})
	t.Logf("the node was NotReady after %s", time.Since(start).Round(time.Second))
}
