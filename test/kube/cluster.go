// Package kube runs a control plane and kubelet on a throwaway node.
package kube

import (
	"context"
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
	apiURL  = "https://127.0.0.1"

	// The API server's Service gets the first address of this range, which is the
	// node's on the pods' bridge. So pods reach it without kube-proxy.
	serviceRange, serviceAddress = "10.88.0.0/24", "10.88.0.1"

	adminToken, nodeToken = "admin", "node"

	kubeconfigFormat = `apiVersion: v1
kind: Config
current-context: node
contexts: [{name: node, context: {cluster: node, user: node}}]
clusters: [{name: node, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: node, user: {token: %q}}]
`
)

// ErrNotInstalled means that a program of the cluster is missing.
var ErrNotInstalled = errors.New("a program of Kubernetes is missing")

// Options configure a cluster.
type Options struct {
	// Controllers adds the controller manager, the scheduler and service accounts.
	// Without them, pods name their node.
	Controllers bool
	// Dir has the cluster's data. A cluster that is started in it again goes on from
	// there. If it is empty, a new one is made.
	Dir string
}

// Cluster is a control plane on the node. Only the node's own network reaches it.
type Cluster struct {
	programs map[string]string
	dir      string
	http     *http.Client
	daemons  []*node.Process
}

// Start starts the control plane.
func Start(ctx context.Context, n *node.Node, opts Options) (_ *Cluster, err error) {
	c := &Cluster{programs: map[string]string{}, dir: opts.Dir}
	names, disabled := []string{"etcd", "kube-apiserver", "kubelet", "kubectl", "busybox"}, "TaintNodesByCondition"
	if opts.Controllers {
		names = append(names, "kube-controller-manager", "kube-scheduler")
	} else {
		disabled += ",ServiceAccount"
	}
	for _, name := range names {
		if c.programs[name], err = n.Program(name); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrNotInstalled, err)
		}
	}
	if c.dir == "" {
		if c.dir, err = os.MkdirTemp(node.Dir, "kube-"); err != nil {
			return nil, err
		}
	}
	if err := c.writeCredentials(); err != nil {
		return nil, err
	}

	err = c.startDaemon(ctx, etcdURL+"/health", "etcd",
		"--data-dir", c.file("etcd"), "--unsafe-no-fsync", "--heartbeat-interval", "30", "--election-timeout", "150",
		"--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL, "--listen-peer-urls", "http://127.0.0.1:2380")
	if err == nil {
		err = c.startDaemon(ctx, apiURL+"/api/v1/namespaces/default", "kube-apiserver",
			"--etcd-servers", etcdURL, "--secure-port", "443", "--advertise-address", node.Address,
			"--tls-cert-file", c.file("tls.crt"), "--tls-private-key-file", c.file("tls.key"), "--token-auth-file", c.file("tokens.csv"),
			"--service-account-issuer", "node", "--service-account-key-file", c.file("tls.key"),
			"--service-account-signing-key-file", c.file("tls.key"),
			"--service-cluster-ip-range", serviceRange, "--endpoint-reconciler-type", "none",
			"--kubelet-preferred-address-types", "InternalIP",
			"--authorization-mode", "Node,RBAC", "--enable-admission-plugins", "NodeRestriction",
			"--disable-admission-plugins", disabled, "--enable-priority-and-fairness=false")
	}
	if err == nil && opts.Controllers {
		err = c.startControllers(ctx)
	}
	if err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) startControllers(ctx context.Context) error {
	common := []string{"--kubeconfig", c.Kubeconfig(), "--leader-elect=false", "--secure-port", "0"}
	// The controller manager exits if the API server is not healthy within 10 s. A resumed one serves its objects before it is healthy.
	if err := c.startDaemon(ctx, apiURL+"/healthz", "kube-scheduler", common...); err != nil {
		return err
	}
	// Only a running controller manager makes this anew. A new cluster has none to delete.
	const witness = apiURL + "/api/v1/namespaces/kube-public/serviceaccounts/default"
	_, _ = c.do(ctx, http.MethodDelete, witness, nil)
	if err := c.startDaemon(ctx, witness, "kube-controller-manager", append(common,
		"--root-ca-file", c.file("tls.crt"), "--service-account-private-key-file", c.file("tls.key"),
		"--flex-volume-plugin-dir", c.file("volume-plugins"), "--kube-api-qps", "200")...); err != nil {
		return err
	}
	// No pod is admitted without its namespace's account.
	return c.daemons[len(c.daemons)-1].AwaitReady(ctx, func(ctx context.Context) error {
		_, err := c.do(ctx, http.MethodGet, apiURL+"/api/v1/namespaces/default/serviceaccounts/default", nil)
		return err
	})
}

// Stop ends the control plane.
func (c *Cluster) Stop() {
	for _, daemon := range c.daemons {
		daemon.Stop(syscall.SIGKILL)
	}
}

// Kubeconfig is a file with an administrator's credentials.
func (c *Cluster) Kubeconfig() string {
	return c.file("kubeconfig")
}

// NodeKubeconfig is a file with credentials that allow only what a real kubelet's do.
func (c *Cluster) NodeKubeconfig() string {
	return c.file("node.kubeconfig")
}

func (c *Cluster) file(name string) string {
	return filepath.Join(c.dir, name)
}

func (c *Cluster) writeCredentials() error {
	// It makes them only if the directory has none.
	certificate, key, err := cert.GenerateSelfSignedCertKeyWithFixtures("127.0.0.1", []net.IP{net.ParseIP(node.Address), net.ParseIP(serviceAddress)}, nil, c.dir)
	if err != nil {
		return err
	}
	if c.http, err = trusting(certificate); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(c.file("tls.crt"), certificate, 0o600),
		os.WriteFile(c.file("tls.key"), key, 0o600),
		os.WriteFile(c.file("tokens.csv"), fmt.Appendf(nil, "%s,admin,admin,system:masters\n%s,system:node:%s,node,system:nodes\n", adminToken, nodeToken, node.Name), 0o600),
		os.WriteFile(c.NodeKubeconfig(), fmt.Appendf(nil, kubeconfigFormat, apiURL, c.file("tls.crt"), nodeToken), 0o600),
		os.WriteFile(c.Kubeconfig(), fmt.Appendf(nil, kubeconfigFormat, apiURL, c.file("tls.crt"), adminToken), 0o600),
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
