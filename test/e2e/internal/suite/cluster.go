//go:build e2e

package suite

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/internal/fleet"
	"github.com/criguard/criguard/test/kube"
	"github.com/criguard/criguard/test/node"
)

// Release is the name of the Helm release, and of its namespace.
const Release = "criguard"

// Cluster starts a control plane for the test.
func Cluster(t *testing.T, opts kube.Options) *kube.Cluster {
	t.Helper()
	NeedSeccomp(t, "kubelet")
	control, err := kube.Start(Context(t, 3*setupTimeout), Node, opts)
	if errors.Is(err, kube.ErrNotInstalled) {
		Missing(t, "kubelet", err.Error())
	}
	Must(t, err)
	t.Cleanup(control.Stop)
	return control
}

// Output returns what a command prints. The test fails unless it succeeds.
func Output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(cmd.Args, " "), err, out, &stderr)
	}
	return string(out)
}

// Helm returns a helm command that keeps its files to the test.
func Helm(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	program, err := Node.Program("helm")
	if err != nil {
		Missing(t, "helm", "helm is not on PATH")
	}
	cmd := exec.CommandContext(Context(t, setupTimeout), program, args...)
	cmd.Env = append(os.Environ(), "HOME="+t.TempDir())
	return cmd
}

// ImportImage gives the node's containerd an archive that make image has written.
func ImportImage(t *testing.T, archive string) {
	t.Helper()
	if !OnContainerd() {
		t.Skip("ctr imports images only into containerd")
	}
	Output(t, exec.CommandContext(Context(t, 2*setupTimeout), "ctr", "--namespace", "k8s.io", "images", "import", archive))
}

// Chart is criguard's Helm chart, in a cluster.
type Chart struct {
	*kube.Cluster
	// Path is that of its directory or archive.
	Path string
}

// Helm runs helm on the release's namespace, and returns its output.
func (c Chart) Helm(t *testing.T, args ...string) string {
	t.Helper()
	return Output(t, Helm(t, append(args, "--kubeconfig", c.Kubeconfig(), "--namespace", Release)...))
}

// Upgrade installs or upgrades the release, with only the given values, and returns its notes.
func (c Chart) Upgrade(t *testing.T, values ...string) string {
	t.Helper()
	return c.Helm(t, "upgrade", "--install", "--create-namespace", "--reset-values", Release, c.Path, "--set", strings.Join(values, ","))
}

// Run runs kubectl, and returns its output.
func (c Chart) Run(t *testing.T, args ...string) string {
	t.Helper()
	return Output(t, c.Kubectl(Context(t, setupTimeout), args...))
}

// AwaitFleet waits until check accepts what `criguard fleet -o json` prints.
func (c Chart) AwaitFleet(t *testing.T, d time.Duration, check func(fleet.Fleet) bool) {
	t.Helper()
	Eventually(t, d, func() error {
		var f fleet.Fleet
		out, err := exec.CommandContext(t.Context(), Node.Criguard(), "fleet", "--kubeconfig", c.Kubeconfig(), "-o", "json").CombinedOutput()
		if err != nil || json.Unmarshal(out, &f) != nil || !f.Installed || !check(f) {
			time.Sleep(node.Scale(500 * time.Millisecond))
			return fmt.Errorf("criguard fleet prints %s", out)
		}
		return nil
	})
}

// Table returns what `kubectl criguard` prints.
func (c Chart) Table(t *testing.T) string {
	t.Helper()
	plugins := t.TempDir()
	Must(t, os.Symlink(Node.Criguard(), filepath.Join(plugins, fleet.PluginName)))
	cmd := exec.CommandContext(Context(t, setupTimeout), "kubectl", "criguard", "--kubeconfig", c.Kubeconfig())
	cmd.Env = append(os.Environ(), "PATH="+plugins)
	return Output(t, cmd)
}

// AwaitEvent waits until the release's pods have an event with a reason.
func (c Chart) AwaitEvent(t *testing.T, d time.Duration, reason, text string) {
	t.Helper()
	Eventually(t, d, func() error {
		out := c.Run(t, "get", "events", "--namespace", Release, "--field-selector", "reason="+reason)
		if !strings.Contains(out, text) {
			time.Sleep(node.Scale(500 * time.Millisecond))
			return fmt.Errorf("want an event %s with %q, got:\n%s", reason, text, out)
		}
		return nil
	})
}

// LogEvents shows the release's pods and events if the test fails.
func (c Chart) LogEvents(t *testing.T) {
	t.Helper()
	if t.Failed() {
		for _, args := range [][]string{{"get", "pods,events", "-o", "wide"}, {"logs", "daemonset/" + Release, "--tail", "20"}} {
			out, _ := c.Kubectl(Context(t, setupTimeout), append(args, "--namespace", Release)...).CombinedOutput()
			t.Logf("%s", out)
		}
	}
}
