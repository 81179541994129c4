// Package shim wires criguard's parts into a running proxy. It is not part of
// the public API.
package shim

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/eviction"
	"github.com/criguard/criguard/shim/internal/execsync"
	"github.com/criguard/criguard/shim/internal/gracefulstop"
	"github.com/criguard/criguard/shim/internal/health"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/socket"
	"github.com/criguard/criguard/shim/internal/stats"
)

// pingMethod is the one call that criguard answers without the runtime. Its
// request and reply are empty.
const pingMethod = "/criguard.v1.Proxy/Ping"

// Shim is the proxy.
type Shim struct {
	sockets  *socket.Set
	listener *socket.Callers
	journal  *journal.Journal
	service  service
	pace     *pace
	upgrades chan struct{}
	runtime  *nodeRuntime
	control  *control
	problems *admin.Problems
	index    *index.Index
	execs    *execsync.Handler
	stats    *stats.Handler
	signals  *stats.Signals
	stops    *eviction.Handler
	resumer  *gracefulstop.StopResumer
	health   *health.Handler
	server   *grpc.Server
	// running is the record of this run.
	running                *journal.Entry
	endJournal, endStreams context.CancelFunc
	admin                  *admin.Server
	log                    *zap.Logger
}

// New checks opts and creates the sockets. The runtime need not be up.
// Run must follow, and frees what New has made.
func New(ctx context.Context, opts Options) (_ *Shim, err error) {
	own, runtimes, err := opts.sockets()
	if err != nil {
		return nil, err
	}
	rescue.Observe(func(p *rescue.Panic) {
		opts.Log.Error("recovered from a panic; please report it", zap.String("panic", p.Message), zap.ByteString("stack", p.Stack))
	})
	s := &Shim{
		sockets: &socket.Set{}, listener: &socket.Callers{}, upgrades: make(chan struct{}, 1),
		problems: admin.NewProblems(opts.Log), log: opts.Log,
	}
	if s.control, err = newControl(opts, s.problems); err != nil {
		return nil, err
	}
	if opts.Daemon {
		if s.sockets, err = socket.Inherit(); err != nil {
			return nil, err
		}
		s.pace = newPace()
		s.service = service{program: ownProgram(), socket: own, announced: s.sockets.Succeeds(), log: opts.Log}
	}
	if s.listener.Listener, err = s.sockets.Listen(ctx, "unix", own); err != nil {
		return nil, err
	}
	if err := rescue.Call(func() error { return s.assemble(ctx, opts, own, runtimes) }); err != nil {
		s.free()
		return nil, err
	}
	return s, nil
}

// assemble makes all but the proxy's socket.
func (s *Shim) assemble(ctx context.Context, opts Options, own string, runtimes []string) (err error) {
	// A link to our socket leads somewhere only now.
	if err := notSelf(runtimes, own); err != nil {
		return err
	}
	if s.runtime, err = newNodeRuntime(cri.NewLocator(runtimes, own), own, s.control, opts.Log); err != nil {
		return err
	}
	opts.Log.Info("listening", zap.String("socket", own), zap.String("version", opts.Version))
	s.makeHandlers(opts, own)
	var streams context.Context
	streams, s.endStreams = context.WithCancel(context.WithoutCancel(ctx))
	s.server = proxy.NewServer(streams, s.runtime.conn, s.handler)
	s.admin = admin.Listen(ctx, admin.Options{
		Socket:         opts.StateDir.AdminSocket(),
		MetricsAddress: opts.MetricsAddress,
		Version:        opts.Version,
		CRISocket:      own,
		Sockets:        s.sockets,
		Callers:        s.listener,
		Health:         s.health,
		Control:        s.control,
		Runtime:        s.runtime.status,
		Index:          s.index,
		Execs:          s.execs,
		Stats:          s.stats,
		Signals:        s.signals,
		Stops:          s.stops,
		Problems:       s.problems,
	})
	if unclaimed := s.sockets.Unclaimed(); len(unclaimed) > 0 {
		return fmt.Errorf("criguard was passed the socket %s, but is to listen on %s", unclaimed[0], own)
	}

	// What crashes criguard may be what a setting asks for.
	s.begin(ctx)
	s.Reload()
	if !s.sockets.Succeeds() {
		return nil
	}
	if err := s.control.current.Load().err; err != nil {
		return fmt.Errorf("not taking over with a bad configuration: %w", err)
	}
	if _, err := s.runtime.locator.Locate(ctx); errors.Is(err, cri.ErrAmbiguous) {
		return fmt.Errorf("not taking over: %w", err)
	}
	return nil
}

func (s *Shim) makeHandlers(opts Options, own string) {
	client, mounts := runtimeapi.NewRuntimeServiceClient(s.runtime.conn), s.prepare(opts, own)
	s.journal = journal.New(journal.Options{
		Dir:     opts.StateDir.Journal(),
		Problem: func(err error) { s.problems.Set("cannot record what is in flight, so a crash would cost more", err) },
		Log:     opts.Log,
	})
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
		Paused:  s.control.Bypassed,
		Problem: func(err error) { s.problems.Set("kubelet's eviction thresholds are unknown", err) },
		Log:     opts.Log,
	}
	s.stops = eviction.New(eviction.Options{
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
		Containers: s.index,
		Runtime:    s.runtime,
		Control:    s.control,
		Busy:       s.pace.hurry,
		Journal:    s.journal,
		ShowArgs:   opts.ShowArgs,
		Log:        opts.Log,
	})
	s.resumer = gracefulstop.NewStopResumer(gracefulstop.Options{Runtime: client, Journal: s.journal, Seamless: s.sockets.Succeeds(), Log: opts.Log})
	s.health = health.New(health.Options{
		Runtime:      client,
		Settings:     s.control.health,
		Kubelet:      func() *kubelet.Settings { return s.signals.Node().Kubelet },
		Socket:       own,
		Callers:      s.listener.List,
		StatsStalled: s.stats.Stalled,
		Unstarted:    s.execs.Unstarted,
		Unkillable:   s.execs.Unkillable,
		Circuit:      s.execs.Circuit,
		Problem:      func(err error) { s.problems.Set("health.renewInterval is refused, and its default is in force", err) },
		Log:          opts.Log,
	})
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
	case method == pingMethod:
		return s.ping
	case s.control.State() != criguardv1.State_STATE_ACTIVE:
		return nil
	case method == runtimeapi.RuntimeService_ExecSync_FullMethodName:
		return s.stops.Around(method, s.execs.Handle)
	case method == runtimeapi.RuntimeService_StopContainer_FullMethodName:
		return s.stops.Around(method, s.resumer.StopContainer)
	case method == runtimeapi.RuntimeService_StopPodSandbox_FullMethodName:
		return s.resumer.StopPodSandbox
	default:
		return s.stops.Around(method, s.stats.For(method))
	}
}

// ping takes the locks that every probe needs, so that a deadlock shows.
func (s *Shim) ping(context.Context, []byte, proxy.Forward) proxy.Reply {
	s.index.Cached("")
	s.execs.Totals()
	return proxy.Reply{Messages: []proxy.Message{nil}}
}

// Reload reads the configuration file again, and logs what came of it.
func (s *Shim) Reload() {
	s.control.followFile()
	s.control.reload()
}
