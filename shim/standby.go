package shim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/logqueue"
	"github.com/criguard/criguard/shim/internal/socket"
	"github.com/criguard/criguard/shim/state"
)

const (
	// standbySuffix makes the standby's socket of criguard's.
	standbySuffix = ".standby"

	// The standby asks criguard every checkInterval, and gives it checkTimeout to answer.
	checkInterval = 250 * time.Millisecond
	checkTimeout  = time.Second
	// downTimeout is how long criguard may be away, as for a restart, before the standby serves.
	downTimeout = 2 * time.Second
	// upPeriod is how long calls must pass through criguard before it gets its callers back.
	upPeriod = 2 * time.Second
)

// standby serves criguard's callers while criguard cannot. A link to the runtime's
// socket would too, but only the server of a connection can tell kubelet to
// finish its calls and connect again, and only a proxy can hold a StopPodSandbox.
type standby struct {
	own      string
	dir      state.Dir
	runtime  *cri.Locator
	conn     *grpc.ClientConn
	journal  *journal.Journal
	problems *admin.Problems
	log      *zap.Logger

	// serving is nil unless the standby takes new callers.
	serving *standbyServer
	// draining has the servers that have been relieved, and still have calls.
	draining sync.WaitGroup
	busy     atomic.Int32
}

// Standby forwards the calls to opts.Listen for as long as no criguard answers
// there. It returns once one does, and the standby's own calls have finished, or
// when ctx ends. It reads no configuration, as that may be what is wrong.
func Standby(ctx context.Context, opts Options) error {
	log, logs := logqueue.Wrap(opts.Log)
	defer logs.Flush()
	logPanics(log)
	if saved, err := os.Readlink(opts.StateDir.StandbyRuntime()); err == nil {
		opts.RuntimeEndpoint = saved
	}
	own, runtimes, err := opts.sockets()
	if err != nil {
		return err
	}
	s := &standby{own: own, dir: opts.StateDir, runtime: cri.NewLocator(runtimes, own+standbySuffix), problems: admin.NewProblems(log), log: log}
	if s.conn, err = cri.NewConn(s.runtime.Locate); err != nil {
		return err
	}
	defer s.conn.Close()

	s.journal = journal.New(journal.Options{
		Dir: s.dir.Journal(), Problem: func(err error) { s.problems.Set("cannot record the stops in flight", err) }, Log: log,
	})
	writing, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	go rescue.Keep(writing, s.journal.Run)
	defer s.journal.Flush(flushTimeout)

	defer s.draining.Wait()
	defer s.relieve(ctx)
	return s.watch(ctx)
}

// watch goes on while calls drain: systemd cannot start a second standby if criguard fails again.
func (s *standby) watch(ctx context.Context) error {
	answered, failed := time.Now(), time.Now()
	for ctx.Err() == nil {
		pingErr, callErr := s.check(ctx)
		if pingErr == nil {
			answered = time.Now()
		}
		if callErr != nil {
			failed = time.Now()
		}
		switch {
		case ctx.Err() != nil:
		case pingErr != nil && time.Since(answered) >= downTimeout:
			if err := s.serve(ctx, pingErr); err != nil {
				return fmt.Errorf("stand in for criguard: %w", err)
			}
		case time.Since(failed) >= upPeriod:
			if err := socket.Reclaim(s.own); err != nil {
				return fmt.Errorf("give criguard its socket back: %w", err)
			}
			if s.serving != nil {
				s.log.Info("criguard is back: new calls go to it, and those in flight finish here")
			}
			if s.relieve(ctx); s.busy.Load() == 0 {
				return nil
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(checkInterval):
		}
	}
	return nil
}

// check returns why criguard does not answer, and why a call does not pass through it.
func (s *standby) check(ctx context.Context) (pingErr, callErr error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	conn, err := cri.Dial(socket.Original(s.own))
	if err != nil {
		return err, err
	}
	defer conn.Close()
	if err := ping(ctx, conn); err != nil {
		return err, err
	}
	_, err = runtimeapi.NewRuntimeServiceClient(conn).Version(ctx, &runtimeapi.VersionRequest{})
	return nil, err
}

// serve is repeated while criguard is away, as systemd replaces or removes the
// links whenever the socket unit starts or stops.
func (s *standby) serve(ctx context.Context, cause error) (err error) {
	if s.serving == nil {
		if s.serving, err = s.newServer(ctx); err != nil {
			return err
		}
		s.log.Error("CRIGUARD IS DOWN: NO TIMEOUT IS ENFORCED, calls are only forwarded; see 'journalctl -u criguard'", zap.Error(cause))
	}
	s.serving.holdOrphans()
	if s.own == DefaultListen {
		s.problems.Set("cannot create the endpoint for kubelet on CRI-O", socket.Link(s.own, crioLink))
	}
	// The path exists if systemd has just made it. The next round takes it.
	if err := socket.Divert(s.own, s.own+standbySuffix); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// relieve stops taking callers, and lets the calls in flight finish in the background.
func (s *standby) relieve(ctx context.Context) {
	server := s.serving
	if server == nil {
		return
	}
	s.serving = nil
	_ = server.listener.Close()
	s.busy.Add(1)
	s.draining.Go(func() {
		defer s.busy.Add(-1)
		server.drain(ctx)
	})
}

// reclaim takes criguard's path back from the link that fails open. If systemd
// holds the socket, a link to the standby stays until this process has proved
// itself, as one that keeps failing would take the path away again and again.
func reclaim(own string, sockets *socket.Set) error {
	if own != DefaultListen || socket.Diversion(own) == own+standbySuffix && len(sockets.Unclaimed()) > 0 {
		return nil
	}
	return socket.Reclaim(own)
}

// equipStandby saves this program and the runtime's socket for the standby, once they have worked together.
func (s *Shim) equipStandby(ctx context.Context) {
	if s.service.socket != DefaultListen || os.Getenv("NOTIFY_SOCKET") == "" {
		return
	}
	select {
	case <-ctx.Done():
		return
	case <-s.runtime.identified:
	}
	// The standby's unit cannot know of another state directory.
	const dir = state.DefaultDir
	s.problems.Set("cannot save a copy of criguard for the standby", errors.Join(
		dir.Create(), socket.Link(s.runtime.identity.Load().GetSocket(), dir.StandbyRuntime()), dir.SaveProgram("/proc/self/exe"),
	))
}
