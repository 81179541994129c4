//go:build e2e

package kubelet_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

// pod is a pod with one container, which has the directory shared as /shared.
type pod struct {
	*cluster
	name, shared string
}

// These are the names of each pod's emptyDir volumes.
const scratch, inMemory = "scratch", "memory"

// poll keeps the tests' own requests from loading the API server.
const poll = 100 * time.Millisecond

func seconds(n int) int32 {
	return int32(node.Scale(time.Duration(n) * time.Second).Seconds())
}

// run creates a pod whose PID 1 sleeps unless container has a command.
func (c *cluster) run(t *testing.T, container corev1.Container, grace int64, adjust ...func(*corev1.Pod)) *pod {
	t.Helper()
	p := &pod{cluster: c, name: "pod-" + strings.ToLower(rand.Text()[:8]), shared: t.TempDir()}
	container.Name, container.Image = cmp.Or(container.Name, node.ContainerName), node.Image
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "shared", MountPath: "/shared"})
	if container.Command == nil {
		container.Command = []string{"sleep", "2147483647"}
	}
	spec := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: p.name, Labels: map[string]string{"app": container.Name}},
		Spec: corev1.PodSpec{
			Containers:                    []corev1.Container{container},
			InitContainers:                c.sidecars,
			PriorityClassName:             map[bool]string{true: "system-node-critical"}[c.critical],
			TerminationGracePeriodSeconds: &grace,
			Volumes: []corev1.Volume{{
				Name: "shared", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: p.shared}},
			}, {
				Name: scratch, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}},
			}, {
				Name: inMemory, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}},
			}},
		},
	}
	for _, f := range adjust {
		f(spec)
	}
	suite.Must(t, c.CreatePod(t.Context(), spec))
	t.Cleanup(func() {
		if t.Failed() {
			events, _ := c.Events(context.Background(), p.name)
			for _, e := range events {
				t.Logf("event: %s x%d: %s", e.Reason, e.Count, e.Message)
			}
		}
		if c.forceDelete {
			if err := c.ForgetPod(context.Background(), p.name); !errors.Is(err, kube.ErrNotFound) {
				suite.Must(t, err)
			}
		} else if err := p.remove(); err != nil {
			t.Error(err)
		}
	})
	return p
}

// remove deletes the pod, and waits until kubelet has let it go.
func (p *pod) remove() error {
	ctx, cancel := context.WithTimeout(context.Background(), node.Scale(waitTimeout))
	defer cancel()
	err := p.DeletePod(ctx, p.name)
	for ; err == nil; time.Sleep(node.Scale(poll)) {
		_, err = p.Pod(ctx, p.name)
	}
	if errors.Is(err, kube.ErrNotFound) {
		return nil
	}
	return fmt.Errorf("delete the pod: %w", err)
}

// await returns the container's status once it is as wanted.
func (p *pod) await(t *testing.T, what string, wanted func(corev1.ContainerStatus) bool) corev1.ContainerStatus {
	t.Helper()
	var status corev1.ContainerStatus
	suite.Eventually(t, waitTimeout, func() error {
		got, err := p.Pod(t.Context(), p.name)
		if err != nil {
			return err
		}
		if all := got.Status.ContainerStatuses; len(all) == 1 && wanted(all[0]) && isReady(got) == all[0].Ready {
			status = all[0]
			return nil
		}
		time.Sleep(node.Scale(poll))
		return fmt.Errorf("the container is not %s: %+v", what, got.Status)
	})
	return status
}

func isReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func running(s corev1.ContainerStatus) bool { return s.State.Running != nil }
func ready(s corev1.ContainerStatus) bool   { return s.Ready }

func containerID(s corev1.ContainerStatus) string {
	_, id, _ := strings.Cut(s.ContainerID, "://")
	return id
}

// failures counts the events of failed probes whose message contains text.
func (p *pod) failures(t *testing.T, text string) int {
	t.Helper()
	return p.events(t, "Unhealthy", text)
}

func (p *pod) events(t *testing.T, reason, text string) (n int) {
	t.Helper()
	events, err := p.Events(t.Context(), p.name)
	suite.Must(t, err)
	for _, e := range events {
		if e.Reason == reason && strings.Contains(e.Message, text) {
			n += int(e.Count)
		}
	}
	return n
}

func (p *pod) file(name string) string {
	return filepath.Join(p.shared, name)
}

func (p *pod) touch(t *testing.T, name string) {
	t.Helper()
	suite.Must(t, os.WriteFile(p.file(name), nil, 0o644))
}

// read returns nothing for a file that does not exist yet.
func (p *pod) read(name string) string {
	data, _ := os.ReadFile(p.file(name))
	return string(data)
}

// awaitFile returns when the pod made the file.
func (p *pod) awaitFile(t *testing.T, name string) time.Time {
	t.Helper()
	var info os.FileInfo
	suite.Eventually(t, waitTimeout, func() (err error) {
		info, err = os.Stat(p.file(name))
		return err
	})
	return info.ModTime()
}
