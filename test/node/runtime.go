package node

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"text/template"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

//go:embed config
var configTemplates embed.FS

const (
	// OtherShim is a runtime handler whose type criguard does not know. Its shim is runc's under another name.
	OtherShim = "other"
	// GVisor is the runtime handler for runsc under the shim for runc. runsc must be on PATH.
	GVisor = "runsc"
	// GVisorShim is the one for runsc under containerd-shim-runsc-v1, which must be on PATH too.
	GVisorShim = "runsc-v1"
	// slowHandler is the one whose execs can be delayed.
	slowHandler = "slow"
)

// configValues is what the templates under config may refer to.
type configValues struct {
	Dir, Tools, OCI, Registry, Pause string
	Handlers                         map[string]string
	Systemd                          bool
	// These are containerd's defaults, scaled. If the clean-up after a dead shim times out, its containers run on.
	ShimTimeout, CleanupTimeout time.Duration
}

func (n *Node) configureRuntime() error {
	values := configValues{
		Dir: Dir, Tools: n.plan.Tools, OCI: n.plan.OCI, Registry: Registry, Pause: pauseImage, Systemd: Systemd(),
		ShimTimeout:    Scale(2 * time.Second),
		CleanupTimeout: Scale(5 * time.Second),
		Handlers:       map[string]string{"runc": n.plan.OCI, slowHandler: filepath.Join(Dir, "slow-oci"), GVisor: filepath.Join(Dir, "runsc-oci")},
	}
	templates, err := template.ParseFS(configTemplates, "config/*")
	if err != nil {
		return err
	}
	for _, file := range []string{
		"containerd.toml", "hosts/" + Registry + "/hosts.toml", "hosts/_default/hosts.toml",
		"crio.toml", "policy.json", "registries.conf",
		"cni/node.conflist", "slow-oci", "runsc-oci", "runsc.toml",
	} {
		var text bytes.Buffer
		path := filepath.Join(Dir, file)
		if err := errors.Join(
			templates.ExecuteTemplate(&text, filepath.Base(file), values),
			os.MkdirAll(filepath.Dir(path), 0o755),
			os.WriteFile(path, text.Bytes(), 0o755),
		); err != nil {
			return err
		}
	}
	if n.plan.Runtime != CRIO {
		shim, err := exec.LookPath("containerd-shim-runc-v2")
		if err := errors.Join(err, os.Symlink(shim, filepath.Join(Dir, "containerd-shim-other-v1"))); err != nil {
			return err
		}
	}
	return os.Mkdir(filepath.Join(Dir, "delays"), 0o755)
}

// RuntimeSocket is where the runtime listens: its usual place, on the node's own /run.
func (n *Node) RuntimeSocket() string {
	if n.plan.Runtime == CRIO {
		return "/run/crio/crio.sock"
	}
	return "/run/containerd/containerd.sock"
}

// StartRuntime starts the runtime, and returns once it answers.
func (n *Node) StartRuntime(ctx context.Context) error {
	args := []string{"--config", filepath.Join(Dir, "containerd.toml")}
	if n.plan.Runtime == CRIO {
		args = []string{"--config", filepath.Join(Dir, "crio.toml"), "--config-dir", "", "--registries-conf", filepath.Join(Dir, "registries.conf")}
	}
	daemon, err := Start(n.plan.Daemon, args...)
	if err != nil {
		return err
	}
	n.daemon = daemon
	return daemon.AwaitReady(ctx, func(ctx context.Context) error {
		v, err := n.Direct.Version(ctx, &runtimeapi.VersionRequest{})
		if err == nil {
			n.Version = fmt.Sprintf("%s %s", v.GetRuntimeName(), v.GetRuntimeVersion())
		}
		return err
	})
}

// KillRuntime ends the runtime as a crash would. Its containers go on.
func (n *Node) KillRuntime() {
	n.daemon.Stop(syscall.SIGKILL)
}

// SignalRuntime sends sig to the runtime's daemon.
func (n *Node) SignalRuntime(sig syscall.Signal) {
	n.daemon.Signal(sig)
}

// SetStatsPeriod restarts containerd with another stats_collect_period, which is how often 2.3 and later poll
// their shims. Earlier ones ignore it. An empty period is the default.
func (n *Node) SetStatsPeriod(ctx context.Context, period string) error {
	const section = "\n[plugins.\"io.containerd.cri.v1.runtime\"]\n"
	path := filepath.Join(Dir, "containerd.toml")
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	text, _, _ = bytes.Cut(text, []byte(section))
	if period != "" {
		text = fmt.Appendf(text, "%sstats_collect_period = %q\n", section, period)
	}
	if err := os.WriteFile(path, text, 0o644); err != nil {
		return err
	}
	n.daemon.Stop(syscall.SIGTERM)
	return n.StartRuntime(ctx)
}
