package node

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// restartDelay is the unit's RestartSec.
const restartDelay = 100 * time.Millisecond

// Guard is a running criguard, and a client of it.
type Guard struct {
	*Client
	Process  *Process
	StateDir string
	// Wrapper is a command that Start runs criguard under.
	Wrapper []string

	// Program is the binary that Start runs.
	Program string
	// Env is added to its environment.
	Env []string

	args []string
	// activated is the listener that is passed to it, or nil.
	activated *os.File
	// host is nil unless criguard is a plugin of the node's runtime.
	host *Node
}

// StartGuard starts criguard in front of the runtime, on a socket of its own,
// and returns once calls pass. flags are added to `criguard serve`.
func (n *Node) StartGuard(ctx context.Context, flags ...string) (*Guard, error) {
	dir, err := os.MkdirTemp(Dir, "guard-")
	if err != nil {
		return nil, err
	}
	socket := filepath.Join(dir, "cri.sock")
	if n.Runtime() == CRIO {
		socket = filepath.Join(dir, n.RuntimeSocket())
	}
	g := &Guard{StateDir: filepath.Join(dir, "state")}
	if g.Client, err = Connect(socket); err != nil {
		return nil, err
	}
	g.Program = n.Criguard()
	g.args = append([]string{"serve", "--listen", g.Endpoint(), "--runtime-endpoint", n.Direct.Endpoint(), "--state-dir", g.StateDir}, flags...)
	if n.Runtime() == Plugin && n.hosted == nil && !slices.Contains(flags, "--runtime-endpoint") {
		g.host, n.hosted = n, g
	}
	if err := g.Start(ctx); err != nil {
		g.release()
		return nil, err
	}
	return g, nil
}

// Start starts a criguard whose process has exited again, as it was.
func (g *Guard) Start(ctx context.Context) (err error) {
	if g.host != nil {
		g.Process, err = g.host.restartWithPlugin(ctx, g.args[1:])
	} else {
		g.Process, err = start(g.serve())
	}
	if err != nil {
		return err
	}
	if err = g.Process.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := g.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}); err != nil {
		g.Process.Stop(syscall.SIGTERM)
	}
	return err
}

func (g *Guard) serve() *exec.Cmd {
	command := slices.Concat(g.Wrapper, []string{g.Program}, g.args)
	if g.activated != nil {
		command = append([]string{"sh", "-c", `LISTEN_FDS=1 LISTEN_PID=$$ exec "$@"`, "sh"}, command...)
	}
	cmd := exec.CommandContext(context.Background(), command[0], command[1:]...)
	if cmd.Env = append(os.Environ(), g.Env...); g.activated != nil {
		cmd.ExtraFiles = []*os.File{g.activated}
	}
	return cmd
}

// Activate restarts criguard on a socket that outlives it, as under systemd.
func (g *Guard) Activate(ctx context.Context) error {
	g.Process.Stop(syscall.SIGTERM)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: g.Socket, Net: "unix"})
	if err != nil {
		return err
	}
	defer listener.Close()
	listener.SetUnlinkOnClose(false)
	if g.activated, err = listener.File(); err != nil {
		return err
	}
	return g.Start(ctx)
}

// Crash kills criguard, and starts it again as soon as systemd would.
func (g *Guard) Crash(ctx context.Context) error {
	g.Process.Stop(syscall.SIGKILL)
	time.Sleep(restartDelay)
	return g.Start(ctx)
}

// Follow makes Process the successor with the given pid, which is a child of this process.
func (g *Guard) Follow(pid int) error {
	process, err := os.FindProcess(pid)
	if err == nil {
		g.Process = watch(g.Process.name, process, g.Process.logPath)
	}
	return err
}

// Reload has criguard read its settings again. A plugin does so only at its start.
func (g *Guard) Reload(ctx context.Context) error {
	if g.host != nil {
		return g.Start(ctx)
	}
	g.Process.Signal(syscall.SIGHUP)
	return nil
}

// Log returns what criguard has logged.
func (g *Guard) Log() string {
	lines := strings.SplitAfter(g.Process.Log(), "\n")
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return g.host != nil && !strings.Contains(line, "plugin=criguard") }), "")
}

// Command returns a criguard command that talks to this one.
func (g *Guard) Command(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, g.Program, append(args, "--state-dir", g.StateDir)...)
}

// Criguard returns the path of the criguard binary under test.
func (n *Node) Criguard() string {
	return filepath.Join(n.plan.Tools, "criguard")
}

// Stop ends criguard as a service manager would. A plugin idles until the next one replaces it.
func (g *Guard) Stop() {
	if g.release(); g.host == nil {
		g.Process.Stop(syscall.SIGTERM)
	}
}

func (g *Guard) release() {
	g.Close()
	if g.activated != nil {
		_ = g.activated.Close()
	}
	if g.host != nil {
		g.host.hosted = nil
	}
}
