//go:build e2e

package serve_test

import (
	"context"
	"encoding/json"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	defaultSocket = "/run/criguard/cri.sock"
	crioLink      = "/run/criguard/run/crio/crio.sock"
	k3sSocket     = "/run/k3s/containerd/containerd.sock"
	waitTimeout   = 10 * time.Second
)

func serve(t *testing.T, flags ...string) *node.Process {
	t.Helper()
	p, err := node.Start(suite.Node.Criguard(), append([]string{"serve"}, flags...)...)
	suite.Must(t, err)
	t.Cleanup(func() {
		p.Stop(syscall.SIGTERM)
		if t.Failed() {
			t.Logf("criguard's log:\n%s", p.Tail())
		}
	})
	return p
}

func connect(t *testing.T, socket string) *node.Client {
	t.Helper()
	c, err := node.Connect(socket)
	suite.Must(t, err)
	t.Cleanup(c.Close)
	return c
}

func version(ctx context.Context, c *node.Client) error {
	_, err := c.Version(ctx, &runtimeapi.VersionRequest{})
	return err
}

func awaitServing(t *testing.T, socket string) {
	t.Helper()
	c := connect(t, socket)
	suite.Eventually(t, waitTimeout, func() error { return version(t.Context(), c) })
}

func wantRefusal(t *testing.T, p *node.Process, cause string) {
	t.Helper()
	select {
	case <-p.Exited():
	case <-suite.Context(t, waitTimeout).Done():
		t.Fatal("criguard did not refuse")
	}
	if p.ExitCode() != 1 || !strings.Contains(p.Log(), cause) {
		t.Errorf("want exit 1 and %q, got exit %d", cause, p.ExitCode())
	}
}

func TestNoFlags(t *testing.T) {
	suite.NeedDaemon(t)
	p := serve(t)
	awaitServing(t, defaultSocket)
	awaitServing(t, crioLink)
	if info, err := os.Stat(defaultSocket); err != nil || info.Mode() != fs.ModeSocket|0o600 {
		t.Errorf("want a socket with mode 0600, got %v, %v", info, err)
	}
	endpoint := defaultSocket
	if !suite.OnContainerd() {
		endpoint = crioLink
	}
	suite.AwaitLog(t, waitTimeout, p, "--container-runtime-endpoint=unix://"+endpoint)

	p.Stop(syscall.SIGTERM)
	if _, err := os.Lstat(defaultSocket); p.ExitCode() != 0 || err == nil {
		t.Errorf("after SIGTERM: exit %d, socket: %v", p.ExitCode(), err)
	}
}

func TestFindsK3sBesideASocketWithoutCRI(t *testing.T) {
	suite.NeedDaemon(t)
	suite.MoveRuntime(t, k3sSocket)
	// Docker's containerd is like this.
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", suite.Node.RuntimeSocket())
	suite.Must(t, err)
	server := grpc.NewServer()
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	suite.AwaitLog(t, waitTimeout, serve(t), k3sSocket)
	awaitServing(t, defaultSocket)
}

func TestRefusesToChooseBetweenRuntimes(t *testing.T) {
	suite.NeedDaemon(t)
	serve(t, "--listen", k3sSocket, "--runtime-endpoint", suite.Node.RuntimeSocket(), "--state-dir", t.TempDir())
	awaitServing(t, k3sSocket)
	wantRefusal(t, serve(t), "choose one with --runtime-endpoint")
}

func TestRefusesALiveSocket(t *testing.T) {
	guard := suite.Guard(t)
	for _, live := range []*node.Client{guard.Client, suite.Node.Direct} {
		wantRefusal(t, serve(t, "--listen", live.Socket, "--runtime-endpoint", "/run/none.sock"), "another process is serving it")
		awaitServing(t, live.Socket)
	}
}

func TestReplacesAStaleSocket(t *testing.T) {
	suite.NeedDaemon(t)
	guard := suite.Guard(t)
	guard.Process.Stop(syscall.SIGKILL)
	_, err := os.Stat(guard.Socket)
	suite.Must(t, err)
	serve(t, "--listen", guard.Socket, "--runtime-endpoint", suite.Node.RuntimeSocket(), "--state-dir", guard.StateDir)
	awaitServing(t, guard.Socket)
}

func TestRefusesBadFlags(t *testing.T) {
	dir := t.TempDir()
	socket, link, file := filepath.Join(dir, "a.sock"), filepath.Join(dir, "link.sock"), filepath.Join(dir, "file")
	suite.Must(t, os.Symlink(socket, link))
	suite.Must(t, os.WriteFile(file, []byte("precious"), 0o600))
	for _, test := range []struct {
		cause string
		flags []string
	}{
		{"refusing to proxy to itself", []string{"--listen", socket, "--runtime-endpoint", "unix://" + socket}},
		{"refusing to proxy to itself", []string{"--listen", socket, "--runtime-endpoint", link}},
		{"refusing to proxy to itself", []string{"--listen", k3sSocket}},
		{"is not a socket", []string{"--listen", file}},
		{"only unix sockets", []string{"--listen", "tcp://localhost:1"}},
		{"want an absolute path", []string{"--runtime-endpoint", "unix://run/x.sock"}},
		{"at most 107 bytes", []string{"--listen", filepath.Join(dir, strings.Repeat("x", 108))}},
		{"start allowance -1s", []string{"--start-allowance", "-1s"}},
		{"missing unit", []string{"--start-allowance", "5"}},
		{"want console or json", []string{"--log-format", "xml"}},
	} {
		t.Run(test.cause, func(t *testing.T) { wantRefusal(t, serve(t, test.flags...), test.cause) })
	}
	if data, err := os.ReadFile(file); err != nil || string(data) != "precious" {
		t.Errorf("the file was harmed: %q, %v", data, err)
	}
}

func TestServesWithoutAStateDirectory(t *testing.T) {
	suite.NeedDaemon(t)
	p := serve(t, "--state-dir", "/dev/null/state")
	awaitServing(t, defaultSocket)
	suite.AwaitLog(t, waitTimeout, p, "cannot create the state directory")
}

func TestJSONLog(t *testing.T) {
	suite.NeedDaemon(t)
	guard := suite.Guard(t, "--log-format", "json")
	suite.AwaitLog(t, waitTimeout, guard.Process, "ready")
	for line := range strings.Lines(guard.Process.Log()) {
		var entry struct {
			Level string `json:"level"`
			Msg   string `json:"msg"`
		}
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Level == "" || entry.Msg == "" {
			t.Errorf("%q: %v", line, err)
		}
	}
}
