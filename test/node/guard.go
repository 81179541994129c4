package node

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Guard is a running criguard, and a client of it.
type Guard struct {
	*Client
	Process  *Process
	StateDir string
	// Wrapper is a command that Start runs criguard under.
	Wrapper []string

	program string
	args    []string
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
	g.program = n.Criguard()
	g.args = append([]string{"serve", "--listen", g.Endpoint(), "--runtime-endpoint", n.Direct.Endpoint(), "--state-dir", g.StateDir}, flags...)
	if err := g.Start(ctx); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// Start starts a criguard whose process has exited again, as it was.
func (g *Guard) Start(ctx context.Context) (err error) {
	command := slices.Concat(g.Wrapper, []string{g.program}, g.args)
	if g.Process, err = Start(command[0], command[1:]...); err != nil {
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

// Command returns a criguard command that talks to this one.
func (g *Guard) Command(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, g.program, append(args, "--state-dir", g.StateDir)...)
}

// Criguard returns the path of the criguard binary under test.
func (n *Node) Criguard() string {
	return filepath.Join(n.plan.Tools, "criguard")
}

// Stop ends criguard as a service manager would.
func (g *Guard) Stop() {
	g.Close()
	g.Process.Stop(syscall.SIGTERM)
}
