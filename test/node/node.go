package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Node is the running node, as the payload sees it.
type Node struct {
	// Direct calls the runtime's own socket.
	Direct *Client
	// Version is the runtime's name and version.
	Version string

	plan   plan
	daemon *Process
	// hosted is the guard that is a plugin of the runtime, or nil.
	hosted *Guard
	// baseConfig is containerd's file before anything was added, or nil.
	baseConfig []byte
	criSetting string
}

func runPayload(opts Options, p plan, payload func(*Node) int) (int, error) {
	n := &Node{plan: p}
	if err := n.setEnvironment(); err != nil {
		return 1, err
	}
	opts.progress("Making an image from this machine's programs")
	registry, err := serveRegistry()
	if err != nil {
		return 1, err
	}
	defer registry.Close()

	opts.progress("Starting %s", p.Runtime)
	if n.Direct, err = Connect(n.RuntimeSocket()); err != nil {
		return 1, err
	}
	defer n.Direct.Close()
	ctx, cancel := context.WithTimeout(context.Background(), Scale(time.Minute))
	defer cancel()
	if err := errors.Join(n.configureRuntime(), n.StartRuntime(ctx)); err != nil {
		return 1, err
	}
	if _, err := n.Direct.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: Image}}); err != nil {
		return 1, fmt.Errorf("pull the image: %w\n%s", err, n.daemon.Tail())
	}

	status := payload(n)
	if status != 0 {
		fmt.Fprintf(os.Stderr, "The node ran %s. The end of its log:\n%s\n", n.Version, n.daemon.Tail())
	}
	if Systemd() {
		// systemd has these pods outside the node's cgroup.
		return status, n.RemovePods(context.Background())
	}
	return status, nil
}

func (n *Node) setEnvironment() error {
	var err error
	for _, name := range []string{envStage, envPlan, "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NOTIFY_SOCKET", "XDG_RUNTIME_DIR"} {
		err = errors.Join(err, os.Unsetenv(name))
	}
	// containerd looks for its shim on PATH before it looks beside itself.
	path := []string{filepath.Dir(n.plan.Daemon), n.plan.Tools, Dir, os.Getenv("PATH")}
	crictlConfig := filepath.Join(Dir, "crictl.yaml")
	return errors.Join(err,
		os.Setenv("PATH", strings.Join(path, ":")),
		os.Setenv("TMPDIR", filepath.Join(Dir, "tmp")),
		os.Setenv("CRI_CONFIG_FILE", crictlConfig),
		os.WriteFile(crictlConfig, nil, 0o644),
	)
}

// Runtime is Containerd, Containerd22, SystemContainerd, Plugin or CRIO.
func (n *Node) Runtime() string {
	return n.plan.Runtime
}

// Program returns the path of a pinned program, or else of one on PATH.
func (n *Node) Program(name string) (string, error) {
	return lookPath(n.plan.Tools, name)
}

// HasSubgroups reports whether a container's processes are in a cgroup below the one that is
// named for it, as crun arranges under systemd.
func (n *Node) HasSubgroups() bool {
	return Systemd() && strings.HasSuffix(n.plan.OCI, "crun")
}

// HasSeccomp reports whether the OCI runtime was built with seccomp.
func (n *Node) HasSeccomp(ctx context.Context) bool {
	version, _ := exec.CommandContext(ctx, n.plan.OCI, "--version").Output()
	return strings.Contains(string(version), "libseccomp") || strings.Contains(string(version), "+SECCOMP")
}

// Await calls check until it returns nil, and returns its last error if ctx ends first.
func Await(ctx context.Context, check func() error) error {
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(Scale(10 * time.Millisecond)):
		}
	}
}
