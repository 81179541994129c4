// Package shim wires criguard's parts into a running proxy. It is not part of
// the public API.
package shim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/socket"
)

// drainTimeout is how long calls and kills in flight get to finish at shutdown.
const drainTimeout = 5 * time.Second

// Shim is the proxy.
type Shim struct {
	listener net.Listener
	runtime  *nodeRuntime
	execs    *execsync.Handler
	server   *grpc.Server
}

// New checks opts and creates the socket. The runtime need not be up.
// Run must follow, and frees what New has made.
func New(ctx context.Context, opts Options) (*Shim, error) {
	own, runtimes, err := opts.sockets()
	if err != nil {
		return nil, err
	}
	listener, err := socket.Listen(ctx, own)
	if err != nil {
		return nil, err
	}
	// A link to our socket leads somewhere only now.
	if err := notSelf(runtimes, own); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	runtime, err := newNodeRuntime(cri.NewLocator(runtimes, own), own, opts.Log)
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	opts.Log.Info("listening", zap.String("socket", own))

	s := &Shim{listener: listener, runtime: runtime}
	s.execs = execsync.New(execsync.Options{
		Index:          index.New(runtimeapi.NewRuntimeServiceClient(runtime.conn), prepare(opts, own)),
		Watcher:        runtime,
		StartAllowance: opts.StartAllowance,
		ShowArgs:       opts.ShowArgs,
		Log:            opts.Log,
	})
	s.server = proxy.NewServer(runtime.conn, map[string]proxy.Handler{
		runtimeapi.RuntimeService_ExecSync_FullMethodName: s.execs.Handle,
	})
	return s, nil
}

// prepare does what calls can be forwarded without, so it only logs failures.
func prepare(opts Options, own string) cgroup.Mounts {
	if err := os.MkdirAll(opts.StateDir, 0o700); err != nil {
		opts.Log.Error("cannot create the state folder", zap.Error(err))
	}
	if own == DefaultListen {
		if err := socket.Link(own, crioLink); err != nil {
			opts.Log.Error("cannot create the endpoint for kubelet on CRI-O", zap.Error(err))
		}
	}
	if err := kill.Supported(); err != nil {
		opts.Log.Error("this kernel cannot signal processes safely: kills are left to the runtime", zap.Error(err))
	}
	mounts, err := cgroup.ReadMounts()
	if err != nil || len(mounts) == 0 {
		opts.Log.Error("no cgroup hierarchy can be read: kills are left to the runtime", zap.Error(err))
	}
	return mounts
}

// Run serves until ctx ends, and then lets the calls in flight finish for a
// few seconds.
func (s *Shim) Run(ctx context.Context) error {
	defer s.runtime.conn.Close()
	group, stopping := errgroup.WithContext(ctx)
	// The execs that are draining still need their watcher.
	watching, stopWatching := context.WithCancel(context.WithoutCancel(ctx))
	group.Go(func() error { return s.runtime.run(watching) })
	group.Go(func() error {
		if err := s.server.Serve(s.listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			return fmt.Errorf("serve: %w", err)
		}
		return nil
	})

	<-stopping.Done()
	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	defer context.AfterFunc(drain, s.server.Stop)()
	s.server.GracefulStop()
	s.execs.Shutdown(drain)
	stopWatching()
	return group.Wait()
}
