// Package shim wires criguard's parts into a running proxy. It is not part of
// the public API.
package shim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/socket"
	"github.com/criguard/criguard/shim/internal/stats"
	"github.com/criguard/criguard/shim/internal/stops"
)

const (
	// drainTimeout is how long calls and kills in flight get to finish at shutdown.
	drainTimeout = 5 * time.Second
	// sweepInterval is how soon a container that the runtime has removed is forgotten.
	sweepInterval = 5 * time.Second
)

// Shim is the proxy.
type Shim struct {
	listener net.Listener
	runtime  *nodeRuntime
	control  *control
	problems *admin.Problems
	index    *index.Index
	execs    *execsync.Handler
	stats    *stats.Handler
	signals  *stats.Signals
	stops    *stops.Handler
	server   *grpc.Server
	admin    *admin.Server
	log      *zap.Logger
}

// New checks opts and creates the sockets. The runtime need not be up.
// Run must follow, and frees what New has made.
func New(ctx context.Context, opts Options) (*Shim, error) {
	own, runtimes, err := opts.sockets()
	if err != nil {
		return nil, err
	}
	s := &Shim{problems: admin.NewProblems(opts.Log), log: opts.Log}
	if s.control, err = newControl(opts, s.problems); err != nil {
		return nil, err
	}
	if s.listener, err = socket.Listen(ctx, own); err != nil {
		return nil, err
	}
	// A link to our socket leads somewhere only now.
	if err := notSelf(runtimes, own); err != nil {
		return nil, errors.Join(err, s.listener.Close())
	}
	if s.runtime, err = newNodeRuntime(cri.NewLocator(runtimes, own), own, opts.Log); err != nil {
		return nil, errors.Join(err, s.listener.Close())
	}
	opts.Log.Info("listening", zap.String("socket", own), zap.String("version", opts.Version))

	client, mounts := runtimeapi.NewRuntimeServiceClient(s.runtime.conn), s.prepare(opts, own)
	s.index = index.New(client, mounts)
	s.stats = stats.New(stats.Options{
		Runtime:     client,
		RuntimeName: func() string { return s.runtime.identity.Load().GetName() },
		Index:       s.index,
		Settings:    s.control.stats,
		Log:         opts.Log,
	})
	s.signals = &stats.Signals{
		Kubelet: &kubelet.Finder{File: opts.KubeletConfig},
		Mounts:  mounts,
		Images:  runtimeapi.NewImageServiceClient(s.runtime.conn),
		Paused:  s.control.bypass.Load,
		Problem: func(err error) { s.problems.Set("kubelet's eviction thresholds are unknown", err) },
		Log:     opts.Log,
	}
	s.stops = stops.New(stops.Options{
		Runtime:  client,
		Index:    s.index,
		Settings: s.control.eviction,
		Node:     s.signals.Node,
		Signals:  s.signals.Read,
		Usage:    s.stats.Usage,
		Problem:  func(err error) { s.problems.Set("kubelet's eviction passes cannot be seen, so no pod is cut", err) },
		Log:      opts.Log,
	})
	s.execs = execsync.New(execsync.Options{
		Index:    s.index,
		Watcher:  s.runtime,
		Settings: s.control.settings,
		Bypassed: s.control.bypass.Load,
		CanTrace: s.control.tracing.Load,
		Tagger:   &s.control.tagger,
		ShowArgs: opts.ShowArgs,
		Log:      opts.Log,
	})
	s.server = proxy.NewServer(s.runtime.conn, s.handler)
	s.admin = admin.Listen(ctx, admin.Options{
		Socket:         opts.StateDir.AdminSocket(),
		MetricsAddress: opts.MetricsAddress,
		Version:        opts.Version,
		CRISocket:      own,
		Control:        s.control,
		Runtime:        s.runtime.status,
		Index:          s.index,
		Execs:          s.execs,
		Stats:          s.stats,
		Signals:        s.signals,
		Stops:          s.stops,
		Problems:       s.problems,
	})
	s.Reload()
	return s, nil
}

// prepare does what calls can be forwarded without, so it only reports failures.
func (s *Shim) prepare(opts Options, own string) cgroup.Mounts {
	s.problems.Set("cannot create the state folder", opts.StateDir.Create())
	if own == DefaultListen {
		s.problems.Set("cannot create the endpoint for kubelet on CRI-O", socket.Link(own, crioLink))
	}
	s.problems.Set("this kernel cannot signal processes safely, so kills are left to the runtime", kill.Supported())
	mounts, err := cgroup.ReadMounts()
	if err == nil && len(mounts) == 0 {
		err = errors.New("none is mounted")
	}
	s.problems.Set("no cgroup hierarchy can be read, so kills are left to the runtime", err)
	return mounts
}

// handler is the table of intercepted methods.
func (s *Shim) handler(method string) proxy.Handler {
	switch {
	case s.control.State() != criguardv1.State_STATE_ACTIVE:
		return nil
	case method == runtimeapi.RuntimeService_ExecSync_FullMethodName:
		return s.stops.Around(method, s.execs.Handle)
	default:
		return s.stops.Around(method, s.stats.For(method))
	}
}

// Reload reads the configuration file again, and logs what came of it.
func (s *Shim) Reload() {
	s.control.followFile()
	s.control.reload()
}

// Run serves until ctx ends, and then lets the calls in flight finish for a
// few seconds.
func (s *Shim) Run(ctx context.Context) error {
	defer s.runtime.conn.Close()
	defer s.control.tagger.Unload()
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
	group.Go(func() error { s.admin.Run(stopping); return nil })
	group.Go(func() error { s.stats.Run(watching); return nil })
	group.Go(func() error { s.signals.Run(stopping); return nil })
	group.Go(func() error { s.stops.Run(stopping); return nil })
	group.Go(func() error { s.sweep(stopping); return nil })
	group.Go(func() error { s.execs.WatchSurvivors(stopping); return nil })

	<-stopping.Done()
	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	defer context.AfterFunc(drain, s.server.Stop)()
	s.server.GracefulStop()
	s.execs.Shutdown(drain)
	stopWatching()
	return group.Wait()
}

// sweep follows the state folder and forgets removed containers, until ctx ends.
func (s *Shim) sweep(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(sweepInterval):
		}
		if s.control.followFile(); s.control.bypass.Load() {
			continue
		}
		listing, cancel := context.WithTimeout(ctx, time.Minute)
		if err := s.index.Sweep(listing); err != nil {
			s.log.Debug("cannot tell which containers have gone", zap.Error(err))
		}
		cancel()
		s.execs.Prune()
	}
}
