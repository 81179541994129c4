// Package shim wires criguard's parts into a running proxy. It is not part of
// the public API.
package shim

import (
	"context"
	"errors"
	"fmt"

	"github.com/criguard/criguard/shim/internal/control"
	"github.com/criguard/criguard/shim/internal/problems"
	"github.com/criguard/criguard/shim/internal/record"
	"github.com/criguard/criguard/shim/internal/runner"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/logqueue"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/socket"
)

// Shim is the proxy.
type Shim struct {
	sockets  *socket.Set
	listener *socket.Callers
	journal  *journal.Journal
	record   *record.File
	service  service
	procs    *procLimiter
	upgrades chan struct{}
	runtime  *runner.Runtime
	control  *control.Control
	problems *problems.List
	handlers
	server *grpc.Server
	// running is the record of this run.
	running                *journal.Entry
	endJournal, endStreams context.CancelFunc
	admin                  *admin.Server
	log                    *zap.Logger
	logs                   *logqueue.Queue
}

// New checks opts and creates the sockets. The runtime need not be up.
// Run must follow, and frees what New has made.
func New(ctx context.Context, opts Options) (_ *Shim, err error) {
	own, runtimes, err := opts.sockets()
	if err != nil {
		return nil, err
	}
	var logs *logqueue.Queue
	opts.Log, logs = logqueue.Wrap(opts.Log)
	logPanics(opts.Log)
	s := &Shim{
		sockets: &socket.Set{}, listener: &socket.Callers{}, upgrades: make(chan struct{}, 1),
		problems: problems.New(opts.Log), log: opts.Log, logs: logs,
	}
	s.control, err = control.New(control.Options{
		File:           opts.ConfigFile,
		Load:           opts.Config,
		StartAllowance: opts.StartAllowance,
		StateDir:       opts.StateDir,
		Kubeconfig:     opts.Kubeconfig,
		NodeName:       opts.NodeName,
		Log:            opts.Log,
	}, s.problems)
	if err != nil {
		return nil, err
	}
	if opts.Daemon {
		if s.sockets, err = socket.Inherit(); err != nil {
			return nil, err
		}
		s.procs = newProcLimiter()
		keepHeapSmall()
		s.service = service{program: ownProgram(), socket: own, announced: s.sockets.Succeeds(), log: opts.Log}
	}
	s.problems.Set("cannot take the socket back from the standby", reclaim(own, s.sockets))
	if err := notSelf(runtimes, own); err != nil {
		return nil, err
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

func logPanics(log *zap.Logger) {
	rescue.Observe(func(p *rescue.Panic) {
		log.Error("recovered from a panic; please report it", zap.String("panic", p.Message), zap.ByteString("stack", p.Stack))
	})
}

// assemble makes all but the proxy's socket.
func (s *Shim) assemble(ctx context.Context, opts Options, own string, runtimes []string) (err error) {
	// A link to our socket leads somewhere only now.
	if err := notSelf(runtimes, own); err != nil {
		return err
	}
	locator := cri.NewLocator(runtimes, own)
	if s.runtime, err = runner.Connect(locator, own, s.control, opts.Log); err != nil {
		return err
	}
	s.service.runtimeFound = s.runtime.Identified()
	opts.Log.Info("listening", zap.String("socket", own), zap.String("version", opts.Version))
	s.makeHandlers(opts, own)
	s.control.Node = func() (string, *kubelet.Settings) {
		return s.runtime.Name(), s.signals.Node().Kubelet
	}
	var streams context.Context
	streams, s.endStreams = context.WithCancel(context.WithoutCancel(ctx))
	s.server = proxy.ToRuntime(streams, s.runtime.Conn(), locator, s.handler)
	s.admin = s.listenAdmin(ctx, opts, own)
	if unclaimed := s.sockets.Unclaimed(); len(unclaimed) > 0 {
		return fmt.Errorf("criguard was passed the socket %s, but is to listen on %s", unclaimed[0], own)
	}

	// What crashes criguard may be what a setting asks for, or what it has stored.
	s.begin(ctx)
	s.record = record.NewFile(opts.StateDir.Record(), s.probes, s.problems, opts.Log)
	s.record.Load(s.sockets.Succeeds())
	s.Reload()
	if !s.sockets.Succeeds() {
		return nil
	}
	if err := s.control.ConfigError(); err != nil {
		return fmt.Errorf("not taking over with a bad configuration: %w", err)
	}
	if _, err := locator.Locate(ctx); errors.Is(err, cri.ErrAmbiguous) {
		return fmt.Errorf("not taking over: %w", err)
	}
	return nil
}

// prepare does what calls can be forwarded without, so it only reports failures.
func (s *Shim) prepare(opts Options, own string) cgroup.Mounts {
	s.problems.Set("cannot create the state directory", opts.StateDir.Create())
	if own == DefaultListen {
		s.problems.Set("cannot create the endpoint for kubelet on CRI-O", socket.Link(own, socket.CRIOLink))
	}
	s.problems.Set("this kernel cannot signal processes safely, so kills are left to the runtime", kill.Supported())
	mounts, err := cgroup.ReadMounts()
	if err == nil && len(mounts) == 0 {
		err = errors.New("none is mounted")
	}
	s.problems.Set("no cgroup hierarchy can be read, so kills are left to the runtime", err)
	return mounts
}

// Reload reads the configuration file again, and logs what came of it.
func (s *Shim) Reload() {
	s.control.FollowFile()
	s.control.Reload()
}
