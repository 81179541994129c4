//go:build e2e

package plugin_test

import (
	"bytes"
	"debug/buildinfo"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	introspection "github.com/containerd/containerd/api/services/introspection/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	waitTimeout   = 30 * time.Second
	defaultSocket = "/run/criguard/cri.sock"
	briefGrace    = "exec = {childGrace = '200ms'}"
)

func TestMain(m *testing.M) {
	// The tests bring their own containerd.
	if err := os.Setenv("CRIGUARD_TEST_RUNTIMES", node.Containerd); err != nil {
		panic(err)
	}
	os.Exit(suite.Main(m))
}

// buildOutside builds testdata/main.go as a module that requires ours.
func buildOutside(t *testing.T) string {
	t.Helper()
	if _, err := exec.LookPath("go"); err != nil {
		suite.Missing(t, "node", "go is not on PATH")
	}
	dir := t.TempDir()
	root, rootErr := filepath.Abs("../../..")
	mod, modErr := os.ReadFile(filepath.Join(root, "go.mod"))
	sums, sumsErr := os.ReadFile(filepath.Join(root, "go.sum"))
	main, mainErr := os.ReadFile("testdata/main.go")
	const module = "github.com/criguard/criguard"
	mod = fmt.Appendf(bytes.Replace(mod, []byte(module), []byte("example.com/outside"), 1), "require %[1]s v0.0.0\nreplace %[1]s => %q\n", module, root)
	suite.Must(t, errors.Join(rootErr, modErr, sumsErr, mainErr,
		os.WriteFile(filepath.Join(dir, "go.mod"), mod, 0o644),
		os.WriteFile(filepath.Join(dir, "go.sum"), sums, 0o644),
		os.WriteFile(filepath.Join(dir, "main.go"), main, 0o644)))
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s -w", "-o", "containerd")
	// The node has no network, and needs none after go mod download.
	build.Dir, build.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOPROXY=off", "GOWORK=off")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return filepath.Join(dir, "containerd")
}

// host is a containerd with the plugin, and a client of the plugin's socket.
type host struct {
	*node.Process
	via *node.Client
}

func start(t *testing.T, program, section string) host {
	t.Helper()
	p, err := suite.Node.RestartRuntime(suite.Context(t, waitTimeout), program, fmt.Sprintf("[plugins.%q]\n%s", node.PluginID, section))
	suite.Must(t, err)
	via, err := node.Connect(defaultSocket)
	suite.Must(t, err)
	t.Cleanup(via.Close)
	return host{p, via}
}

// listed returns the plugin's row, from the call that ctr plugins ls makes.
func listed(t *testing.T) *introspection.Plugin {
	t.Helper()
	reply, err := introspection.NewIntrospectionClient(suite.Node.Direct.Conn).Plugins(t.Context(), &introspection.PluginsRequest{Filters: []string{"id==criguard"}})
	if err != nil || len(reply.GetPlugins()) != 1 {
		t.Fatalf("got %v, %v", reply, err)
	}
	return reply.GetPlugins()[0]
}

func (h host) awaitServing(t *testing.T) {
	t.Helper()
	suite.Eventually(t, waitTimeout, func() error {
		_, err := h.via.Version(t.Context(), &runtimeapi.VersionRequest{})
		return err
	})
}

func criguard(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(suite.Context(t, waitTimeout), suite.Node.Criguard(), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

func TestOneBlankImport(t *testing.T) {
	program, c := buildOutside(t), suite.Pod(t, node.PodOptions{})
	hung := suite.Probe{Script: hang.ChildHoldsStdout.Script}

	t.Run("with the manual's settings", func(t *testing.T) {
		manual, err := os.ReadFile("../../../docs/plugin.md")
		suite.Must(t, err)
		example := regexp.MustCompile("(?s)```toml\n[^\n]*\n(.*?)```").FindSubmatch(manual)
		h := start(t, program, string(example[1]))
		h.awaitServing(t)
		if row := listed(t); row.GetInitErr() != nil {
			t.Errorf("listed as %v", row)
		}
		if got := criguard(t, "config", "explain", c.ID); !regexp.MustCompile(`mode +audit +containerd's config.toml\n`).MatchString(got) {
			t.Errorf("got %s", got)
		}
		shop := suite.Pod(t, node.PodOptions{Namespace: "shop"})
		// The children get as long as the caller would have waited.
		hung.Run(suite.Context(t, 2*time.Second), h.via, shop).WantTimeout(t, timeouts.RanTooLong)
		suite.AwaitRunning(t, shop, "/bin/sleep 300", 0)
		suite.WantLeft(t, shop, 0)
		suite.WantZombies(t, shop, 0)
	})
	t.Run("with bad settings it forwards", func(t *testing.T) {
		start(t, program, "showArgs = true\nexec = {minTimout = '2s', hookTimeout = 30}").awaitServing(t)
		suite.WantText(t, criguard(t, "status"), "BAD CONFIGURATION", `the nearest is "minTimeout"`, "needs a unit")
	})
	t.Run("with a bad address it forwards", func(t *testing.T) {
		start(t, program, "metricsAddress = '9464'").awaitServing(t)
		suite.WantText(t, criguard(t, "status"), "BAD CONFIGURATION", "HOST:PORT")
	})
	t.Run("containerd crashes under two probes", func(t *testing.T) {
		h, passing := start(t, program, briefGrace), suite.Pod(t, node.PodOptions{})
		h.awaitServing(t)
		ctx, timeout := suite.Context(t, waitTimeout), int64(2*suite.Timeout().Seconds())
		go suite.Exec(ctx, h.via, c.ID, timeout, "sh", "-c", hung.Script)
		go suite.Exec(ctx, h.via, passing.ID, timeout, "sh", "-c", "/bin/sleep 300 >/dev/null 2>&1 & until [ -e /shared/go ]; do :; done")
		suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
		suite.AwaitRunning(t, passing, "/bin/sleep 300", 1)
		time.Sleep(suite.Timeout() / 4)
		suite.Node.KillRuntime()
		suite.Must(t, os.WriteFile(filepath.Join(passing.Shared, "go"), nil, 0o644))
		suite.WantLeft(t, passing, 1)
		start(t, program, briefGrace).awaitServing(t)
		suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
		time.Sleep(suite.Timeout() / 2)
		// What a probe that passed has started is spared.
		suite.WantLeft(t, passing, 1)
	})
	t.Run("an error at the start", func(t *testing.T) {
		for section, cause := range map[string]string{"listen = 5": "listen must be a string", "listen = '/dev/null'": "not a socket"} {
			start(t, program, section)
			suite.WantText(t, listed(t).GetInitErr().GetMessage(), cause)
		}
	})
	t.Run("a panic at the start", func(t *testing.T) {
		t.Setenv("PANIC_AT", "configuration loaded")
		start(t, program, "")
		suite.WantText(t, listed(t).GetInitErr().GetMessage(), "asked for")
		if _, err := os.Lstat(defaultSocket); err == nil {
			t.Error("a socket is left that nothing answers")
		}
	})
	t.Run("a panic in a call", func(t *testing.T) {
		t.Setenv("PANIC_AT", "exec timed out")
		h := start(t, program, briefGrace)
		h.awaitServing(t)
		// That line is logged once the answer has been sent. The kill goes on without it.
		hung.Run(suite.Context(t, waitTimeout), h.via, c).WantTimeout(t, timeouts.RanTooLong)
		suite.WantLeft(t, c, 0)
		if r := (suite.Probe{Script: "true"}).Run(suite.Context(t, waitTimeout), h.via, c); !r.Passed() {
			t.Errorf("the next call: %s", r)
		}
		suite.WantText(t, h.Log(), "recovered from a panic")
		suite.WantText(t, criguard(t, "execs", "-o", "json"), `"execs": []`)
	})
}

func TestCriguardDoesNotLinkTheDaemon(t *testing.T) {
	info, err := buildinfo.ReadFile(suite.Node.Criguard())
	suite.Must(t, err)
	linked := map[string]bool{}
	for _, m := range info.Deps {
		linked[m.Path] = true
	}
	if !linked["github.com/containerd/containerd/api"] || linked["github.com/containerd/containerd/v2"] {
		t.Errorf("want only containerd's API among %v", linked)
	}
}
