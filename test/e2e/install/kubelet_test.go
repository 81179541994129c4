//go:build e2e

package install_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

const (
	podName = "steady"
	// clusterDir outlasts a reboot.
	clusterDir = "/var/lib/test-cluster"

	// These are laid out as kubeadm's, whose file of flags holds the endpoint.
	kubeletUnit = "/etc/systemd/system/kubelet.service"
	flagsFile   = "/var/lib/kubelet/kubeadm-flags.env"
	unitFormat  = `[Service]
ExecStart=%s
Restart=always
RestartSec=10

[Install]
WantedBy=multi-user.target
`
	kubeadmFormat = `[Service]
Environment="KUBELET_CONFIG_ARGS=%s"
EnvironmentFile=-` + flagsFile + `
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=%s $KUBELET_CONFIG_ARGS \
  $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`
)

// cluster has a kubelet that systemd runs, and a pod with a liveness probe.
type cluster struct {
	*kube.Cluster
	// container is the id of the pod's, and probed a file that each probe touches.
	container, probed string
	// kubelet is its command line, less the endpoint.
	kubelet []string
}

// resumeCluster starts the control plane that clusterDir has, or a new one.
func resumeCluster(t *testing.T, controllers bool) *cluster {
	t.Helper()
	suite.Must(t, os.MkdirAll(clusterDir+"/shared", 0o755))
	t.Cleanup(func() {
		if !rebooting() {
			suite.Must(t, exec.CommandContext(context.Background(), "systemctl", "disable", "--now", "kubelet").Run())
			suite.Must(t, errors.Join(os.RemoveAll(dropIns), os.Remove(kubeletUnit), os.RemoveAll(clusterDir), suite.Node.RemovePods(context.Background())))
		}
	})
	c := &cluster{Cluster: suite.Cluster(t, kube.Options{Controllers: controllers, Dir: clusterDir}), probed: clusterDir + "/shared/probed"}
	var err error
	c.kubelet, err = c.KubeletCommand()
	suite.Must(t, err)
	return c
}

func startCluster(t *testing.T, controllers bool) *cluster {
	t.Helper()
	c := resumeCluster(t, controllers)
	c.startKubeadmKubelet(t)
	c.readySince(t)
	suite.Must(t, c.CreatePod(t.Context(), steadyPod(filepath.Dir(c.probed))))
	c.awaitProbe(t)
	c.container = c.onlyContainer(t)
	return c
}

func (c *cluster) startKubeadmKubelet(t *testing.T) {
	t.Helper()
	write(t, kubeletUnit, fmt.Sprintf(unitFormat, c.kubelet[0]))
	write(t, dropIns+"10-kubeadm.conf", fmt.Sprintf(kubeadmFormat, strings.Join(c.kubelet[1:], " "), c.kubelet[0]))
	write(t, flagsFile, `KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=`+suite.Node.Direct.Endpoint()+`"`+"\n")
	run(t, "systemctl", "daemon-reload")
	run(t, "systemctl", "enable", "--now", "kubelet")
}

// stage is a part of a story. vital is true if the later ones build on it.
type stage struct {
	name  string
	run   func(*testing.T)
	vital bool
}

// tell runs the stages in order. The pod must come through each untouched.
func (c *cluster) tell(t *testing.T, stages []stage) {
	t.Helper()
	for _, s := range stages {
		passed := t.Run(s.name, func(t *testing.T) {
			t.Cleanup(func() {
				if t.Failed() {
					logJournal(t)
				}
			})
			s.run(t)
			c.wantPodUntouched(t)
		})
		if !passed && s.vital {
			return
		}
	}
}

func steadyPod(shared string) *corev1.Pod {
	seconds := func(n time.Duration) int32 { return int32(node.Scale(n * time.Second).Seconds()) }
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: podName},
		Spec: corev1.PodSpec{
			Containers: []corev1.Container{{
				Name: podName, Image: node.Image, Command: []string{"sleep", "2147483647"},
				VolumeMounts: []corev1.VolumeMount{{Name: "shared", MountPath: "/shared"}},
				// One failure would restart it.
				LivenessProbe: &corev1.Probe{
					ProbeHandler:  corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"touch", "/shared/probed"}}},
					PeriodSeconds: seconds(1), TimeoutSeconds: seconds(10), FailureThreshold: 1,
				},
			}},
			Volumes: []corev1.Volume{{Name: "shared", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: shared}}}},
		},
	}
}

func (c *cluster) readySince(t *testing.T) (since time.Time) {
	t.Helper()
	eventually(t, func() (err error) {
		since, err = c.ReadySince(t.Context(), time.Time{})
		return err
	})
	return since
}

// awaitProbe shows that kubelet is at work on the pod.
func (c *cluster) awaitProbe(t *testing.T) {
	t.Helper()
	suite.Must(t, os.RemoveAll(c.probed))
	eventually(t, func() error {
		_, err := os.Stat(c.probed)
		return err
	})
}

// onlyContainer asks the runtime, which keeps an ended container too.
func (c *cluster) onlyContainer(t *testing.T) string {
	t.Helper()
	reply, err := suite.Node.Direct.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{LabelSelector: map[string]string{"io.kubernetes.pod.name": podName}},
	})
	suite.Must(t, err)
	// A container from before a reboot is no restart. kubelet can make one while the node is being taken down.
	var system syscall.Sysinfo_t
	suite.Must(t, syscall.Sysinfo(&system))
	boot := time.Now().Add(-time.Duration(system.Uptime) * time.Second)
	all := slices.DeleteFunc(reply.GetContainers(), func(c *runtimeapi.Container) bool { return c.GetCreatedAt() < boot.UnixNano() })
	if len(all) != 1 || all[0].GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING {
		t.Fatalf("want the pod's one container running, got %v", all)
	}
	return all[0].GetId()
}

func (c *cluster) wantPodUntouched(t *testing.T) {
	t.Helper()
	c.awaitProbe(t)
	if id := c.onlyContainer(t); id != c.container {
		t.Errorf("the container was %s, and is now %s", c.container, id)
	}
}

// wantEndpoint checks the last flag of the running kubelet, which wins.
func wantEndpoint(t *testing.T, want string) {
	t.Helper()
	args := read(t, fmt.Sprintf("/proc/%d/cmdline", mainPID(t, "kubelet")))
	if !strings.HasSuffix(args, "--container-runtime-endpoint="+want+"\x00") {
		t.Errorf("want kubelet on %s, got %q", want, args)
	}
}

// keeping fails the test if any of units has a new main process at its end.
func keeping(t *testing.T, units ...string) (check func()) {
	t.Helper()
	before := map[string]int{}
	for _, unit := range units {
		before[unit] = mainPID(t, unit)
	}
	return func() {
		for unit, pid := range before {
			if now := mainPID(t, unit); now != pid {
				t.Errorf("%s was restarted: its pid was %d, and is %d", unit, pid, now)
			}
		}
	}
}
