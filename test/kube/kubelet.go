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

// StartKubelet starts kubelet on a CRI socket, and returns once it has
// reported the node Ready.
func (c *Cluster) StartKubelet(ctx context.Context, via *node.Client, flags ...string) (*node.Process, error) {
	driver := "cgroupfs"
	if node.Systemd() {
		driver = "systemd"
	}
	score, err := os.ReadFile("/proc/self/oom_score_adj")
	if err != nil {
		return nil, err
	}
	config := fmt.Appendf(nil, kubeletConfigFormat, driver, strings.TrimSpace(string(score)), c.dir, node.Address)
	if err := os.WriteFile(c.file("kubelet.yaml"), config, 0o600); err != nil {
		return nil, err
	}

	// Heartbeat times are in whole seconds, and an earlier kubelet's must not count.
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
	since := time.Now().Truncate(time.Second)
	kubelet, err := node.Start(c.programs["kubelet"], append([]string{
		"--container-runtime-endpoint", via.Endpoint(),
		"--config", c.file("kubelet.yaml"), "--kubeconfig", c.file("kubeconfig"), "--node-ip", node.Address, "--v", "2",
	}, flags...)...)
	if err != nil {
		return nil, err
	}
	return kubelet, kubelet.AwaitReady(ctx, func(ctx context.Context) error {
		n, err := get[corev1.Node](ctx, c, apiURL+"/api/v1/nodes/"+node.Name)
		if err == nil && !slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue && !c.LastHeartbeatTime.Time.Before(since)
		}) {
			return errors.New("the node is not Ready")
		}
		return err
	})
}
