package kube

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/node"
)

const kubeletConfigFormat = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: %[1]s
# Lowering the score takes CAP_SYS_RESOURCE, which a build machine may lack.
oomScoreAdj: %[2]s
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
resolvConf: ""
# Nothing listens there. It spares every pod a warning event.
clusterDNS: [10.96.0.10]
volumePluginDir: %[3]s/volume-plugins
address: %[4]s
tlsCertFile: %[3]s/tls.crt
tlsPrivateKeyFile: %[3]s/tls.key
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# The machine's load must not evict the tests' pods.
evictionHard: {memory.available: 1Mi}
`

// KubeletCommand writes kubelet's configuration, and returns its command line
// less the endpoint.
func (c *Cluster) KubeletCommand() ([]string, error) {
	driver := "cgroupfs"
	if node.Systemd() {
		driver = "systemd"
	}
	score, err := os.ReadFile("/proc/self/oom_score_adj")
	if err != nil {
		return nil, err
	}
	config := fmt.Appendf(nil, kubeletConfigFormat, driver, strings.TrimSpace(string(score)), c.dir, node.Address)
	return []string{
		c.programs["kubelet"],
		"--config", c.file("kubelet.yaml"), "--kubeconfig", c.Kubeconfig(), "--node-ip", node.Address, "--v", "2",
	}, os.WriteFile(c.file("kubelet.yaml"), config, 0o600)
}

// StartKubelet starts kubelet on a CRI socket, and returns once it has
// reported the node Ready.
func (c *Cluster) StartKubelet(ctx context.Context, via *node.Client, flags ...string) (*node.Process, error) {
	command, err := c.KubeletCommand()
	if err != nil {
		return nil, err
	}
	if flags, err = c.foldDropIns(ctx, flags); err != nil {
		return nil, err
	}

	// Heartbeat times are in whole seconds, and an earlier kubelet's must not count.
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
	since := time.Now().Truncate(time.Second)
	kubelet, err := node.Start(command[0], slices.Concat([]string{"--container-runtime-endpoint", via.Endpoint()}, command[1:], flags)...)
	if err != nil {
		return nil, err
	}
	return kubelet, kubelet.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := c.ReadySince(ctx, since)
		return err
	})
}

// ReadySince returns when the node last became Ready. It fails unless kubelet
// has reported so at or after heartbeat.
func (c *Cluster) ReadySince(ctx context.Context, heartbeat time.Time) (time.Time, error) {
	n, err := get[corev1.Node](ctx, c, apiURL+"/api/v1/nodes/"+node.Name)
	if err != nil {
		return time.Time{}, err
	}
	for _, c := range n.Status.Conditions {
		if c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue && !c.LastHeartbeatTime.Time.Before(heartbeat) {
			return c.LastTransitionTime.Time, nil
		}
	}
	return time.Time{}, errors.New("the node is not Ready")
}
