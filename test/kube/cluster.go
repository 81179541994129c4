// Package kube runs etcd, kube-apiserver and kubelet on a throwaway node. There
// is no scheduler or controller manager, so pods name their node.
package kube

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"k8s.io/client-go/util/cert"

	"github.com/criguard/criguard/test/node"
)

const (
	etcdURL = "http://127.0.0.1:2379"
	apiURL  = "https://127.0.0.1:6443"

	kubeconfigFormat = `apiVersion: v1
kind: Config
current-context: node
contexts: [{name: node, context: {cluster: node, user: node}}]
clusters: [{name: node, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: node, user: {token: %q}}]
`
)

// ErrNotInstalled means that a program of the cluster is missing.
var ErrNotInstalled = errors.New("the kubelet suite needs etcd, kube-apiserver, kubelet, kubectl and busybox on PATH (see docs/testing.md)")

// Cluster is a control plane on the node.
type Cluster struct {
	programs map[string]string
	dir      string
	token    string
	http     *http.Client
	daemons  []*node.Process
}

// Start starts etcd and kube-apiserver.
func Start(ctx context.Context, n *node.Node) (*Cluster, error) {
	c := &Cluster{programs: map[string]string{}, token: rand.Text()}
	var err error
	for _, name := range []string{"etcd", "kube-apiserver", "kubelet", "kubectl", "busybox"} {
		if c.programs[name], err = n.Program(name); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrNotInstalled, err)
		}
	}
	if c.dir, err = os.MkdirTemp(node.Dir, "kube-"); err != nil {
		return nil, err
	}
	if err := c.writeCredentials(); err != nil {
		return nil, err
	}

	err = c.startDaemon(ctx, etcdURL+"/health", "etcd",
		"--data-dir", c.file("etcd"), "--unsafe-no-fsync", "--heartbeat-interval", "30", "--election-timeout", "150",
		"--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL, "--listen-peer-urls", "http://127.0.0.1:2380")
	if err == nil {
		err = c.startDaemon(ctx, apiURL+"/api/v1/namespaces/default", "kube-apiserver",
			"--etcd-servers", etcdURL, "--bind-address", "127.0.0.1", "--advertise-address", node.Address,
			"--tls-cert-file", c.file("tls.crt"), "--tls-private-key-file", c.file("tls.key"), "--token-auth-file", c.file("tokens.csv"),
			"--service-account-issuer", "node", "--service-account-key-file", c.file("tls.key"),
			"--service-account-signing-key-file", c.file("tls.key"),
			"--service-cluster-ip-range", "10.96.0.0/24", "--endpoint-reconciler-type", "none",
			"--kubelet-preferred-address-types", "InternalIP",
			"--authorization-mode", "Node,RBAC", "--enable-admission-plugins", "NodeRestriction",
			"--disable-admission-plugins", "ServiceAccount,TaintNodesByCondition", "--enable-priority-and-fairness=false")
	}
	if err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

// Stop ends the control plane.
func (c *Cluster) Stop() {
	for _, daemon := range c.daemons {
		daemon.Stop(syscall.SIGKILL)
	}
}

// NodeKubeconfig is a file with credentials that allow only what a real kubelet's do.
func (c *Cluster) NodeKubeconfig() string {
	return c.file("node.kubeconfig")
}

func (c *Cluster) file(name string) string {
	return filepath.Join(c.dir, name)
}

func (c *Cluster) writeCredentials() error {
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", []net.IP{net.ParseIP(node.Address)}, nil)
	if err != nil {
		return err
	}
	if c.http, err = trusting(certificate); err != nil {
		return err
	}
	nodeToken := rand.Text()
	return errors.Join(
		os.WriteFile(c.file("tls.crt"), certificate, 0o600),
		os.WriteFile(c.file("tls.key"), key, 0o600),
		os.WriteFile(c.file("tokens.csv"), fmt.Appendf(nil, "%s,admin,admin,system:masters\n%s,system:node:%s,node,system:nodes\n", c.token, nodeToken, node.Name), 0o600),
		os.WriteFile(c.NodeKubeconfig(), fmt.Appendf(nil, kubeconfigFormat, apiURL, c.file("tls.crt"), nodeToken), 0o600),
		os.WriteFile(c.file("kubeconfig"), fmt.Appendf(nil, kubeconfigFormat, apiURL, c.file("tls.crt"), c.token), 0o600),
	)
}

func (c *Cluster) startDaemon(ctx context.Context, readyURL, name string, args ...string) error {
	daemon, err := node.Start(c.programs[name], args...)
	if err != nil {
		return err
	}
	c.daemons = append(c.daemons, daemon)
	return daemon.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := c.do(ctx, http.MethodGet, readyURL, nil)
		return err
	})
}
