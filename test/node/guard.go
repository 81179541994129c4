package node

import (
	"context"
	"os"
	"path/filepath"
	"syscall"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Guard is a running criguard, and a client of it.
type Guard struct {
	*Client
	Process  *Process
	StateDir string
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
	args := []string{"serve", "--listen", g.Endpoint(), "--runtime-endpoint", n.Direct.Endpoint(), "--state-dir", g.StateDir}
	if g.Process, err = Start(n.Criguard(), append(args, flags...)...); err != nil {
		g.Close()
		return nil, err
	}
	if err := g.Process.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := g.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}); err != nil {
		g.Stop()
		return nil, err
	}
	return g, nil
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
