package execsync

import (
	"context"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/breaker"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/proxy"
)

const (
	ms    = time.Millisecond
	never = time.Duration(math.MaxInt64 / 2)
	// kubeletWaits is kubelet's deadline for a probe with a timeout of one second.
	kubeletWaits = 121 * time.Second
)

// script is the course of a fake command. Its times count from the call to the runner.
type script struct {
	starts, exits, done time.Duration
	code                int32
	stdout              string
	// err is the result at done, in place of the exit status.
	err      error
	detached bool
	// silent is a shim that tells of no exit.
	silent   bool
	backstop bool
}

var (
	passes = script{starts: 30 * ms, exits: 40 * ms, done: 40 * ms, stdout: "ok"}
	hangs  = script{starts: 500 * ms, exits: never, done: never}
	stuck  = script{starts: never, exits: never, done: never}
)

// fakeProcess follows a script. It has no processes, so its kill is the runtime's.
type fakeProcess struct {
	script
	// starting is the context that can prevent the start.
	starting context.Context
	began    time.Time
	done     chan struct{}
	finish   func()
	// killed is how long after began Kill was called, or zero.
	killed   atomic.Int64
	released atomic.Bool
}

func newFakeProcess(starting context.Context, s script) *fakeProcess {
	p := &fakeProcess{script: s, starting: starting, began: time.Now(), done: make(chan struct{})}
	p.finish = sync.OnceFunc(func() { close(p.done) })
	if s.done != never {
		time.AfterFunc(s.done, p.finish)
	}
	return p
}

func (p *fakeProcess) Status() process.Status {
	s, age := process.Status{Phase: process.Starting, Times: process.Times{Started: p.began}, Backstop: p.backstop}, time.Since(p.began)
	if age >= p.starts {
		s.Phase, s.Started, s.Seen = process.Running, p.began.Add(p.starts), true
	}
	if age >= p.exits {
		if s.Phase = process.Exited; !p.silent {
			s.ExitedAt, s.ExitCode = p.began.Add(p.exits), p.code
		}
	}
	return s
}

func (p *fakeProcess) Done() <-chan struct{} { return p.done }

func (p *fakeProcess) Result() process.Result {
	return process.Result{Times: p.Status().Times, Stdout: process.Output{[]byte(p.stdout)}, Err: p.err, Detached: p.detached}
}

func (p *fakeProcess) Kill(context.Context) error {
	p.killed.CompareAndSwap(0, int64(time.Since(p.began)))
	p.finish()
	return nil
}

func (p *fakeProcess) Release(ctx context.Context) {
	select {
	case <-p.done:
		p.released.Store(true)
	case <-ctx.Done():
	}
}

// world is all that a handler works with: containers, a runtime, CRI and an operator.
type world struct {
	*Handler
	t         *testing.T
	log       *zap.Logger
	logs      *observer.ObservedLogs
	journal   *journal.Journal
	circuit   *breaker.Circuit
	leftovers *leftovers.Keeper
	probes    *probes.Recorder
	// realTime is set outside a bubble.
	realTime bool
	// journalDir is where the handler looks for the records of others.
	journalDir string

	// A test sets these between calls.
	settings      config.Settings
	shortCircuit  config.Circuit
	script        script
	host          *index.Host
	lookup        func(context.Context) error
	dead, removed bool
	noPtrace      bool
	// eventsBlock holds up every event until it is closed, if it is set.
	eventsBlock chan struct{}
	orphans     []process.OrphanedExec
	// run replaces the fake process, if it is set.
	run func(process.Request) (process.Process, error)
	// cri is the runtime's own ExecSync.
	cri           func(context.Context) proxy.Reply
	bypass        atomic.Bool
	checkpointing bool
	// pod is that of every container, or nil.
	pod atomic.Pointer[pods.Pod]

	mu        sync.Mutex
	processes []*fakeProcess
	// forwarded has the timeout of each call that reached CRI.
	forwarded []int64
	events    []string
}

func newWorld(t *testing.T) *world {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	w := &world{t: t, logs: logs, journalDir: t.TempDir(), settings: config.Default().Exec.Base(), script: passes}
	w.cri = criAnswers(10*ms, &runtimeapi.ExecSyncResponse{Stdout: []byte("cri")}, nil)
	w.log = zap.New(core)
	w.boot(false)
	t.Cleanup(w.shutDown)
	return w
}

// boot gives the world a handler that knows nothing yet.
func (w *world) boot(showArgs bool) {
	w.journal = journal.New(journal.Options{Dir: w.journalDir, Problem: func(error) {}, Log: zap.NewNop()})
	w.circuit = breaker.NewCircuit(control{w}, w, w.log)
	w.leftovers = leftovers.New(control{w}, w.journal)
	w.probes = probes.New(probes.Options{Containers: w, Events: w, Circuit: w.circuit, ShowArgs: showArgs, Log: w.log})
	w.Handler = New(Options{
		Containers: w, Pods: w, Runtime: w, Control: control{w}, Leftovers: w.leftovers, Probes: w.probes, Circuit: w.circuit,
		Journal: w.journal, Load: w, ShowArgs: showArgs, Log: w.log,
	})
}

func (w *world) Raise() {}

// inBubble runs a subtest on a fake clock.
func inBubble(t *testing.T, name string, test func(*world)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			t.Helper()
			before := rescue.Count()
			if test(newWorld(t)); rescue.Count() > before && !strings.Contains(t.Name(), "Panic") {
				t.Error("a panic was recovered")
			}
		})
	})
}

func (w *world) shutDown() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	w.Shutdown(ctx)
}

func (w *world) Lookup(ctx context.Context, id string) (*index.Container, error) {
	if w.lookup != nil {
		if err := w.lookup(ctx); err != nil {
			return nil, err
		}
	}
	return w.container(id), nil
}

func (w *world) container(id string) *index.Container {
	return &index.Container{ID: id, Name: "app", Pod: index.Pod{Namespace: "shop", Name: "pod-" + id, UID: id}, Host: w.host, OfKubelet: w.pod.Load() != nil}
}

func (w *world) Pod(index.Pod) *pods.Pod { return w.pod.Load() }

func (w *world) Event(_ index.Pod, _, reason, message string) { w.NodeEvent(reason, message) }

func (w *world) NodeEvent(reason, message string) {
	if w.eventsBlock != nil {
		<-w.eventsBlock
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, reason+": "+message)
}

func (w *world) Remember(string)                     {}
func (w *world) Has(string) bool                     { return !w.removed }
func (w *world) Runs(string) bool                    { return !w.removed }
func (w *world) Listed(context.Context, string) bool { return !w.removed }
func (w *world) Dead(context.Context, string) bool   { return w.dead }

func (w *world) Start(ctx context.Context, r process.Request) (process.Process, error) {
	if w.run != nil {
		return w.run(r)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.processes = append(w.processes, newFakeProcess(ctx, w.script))
	return w.processes[len(w.processes)-1], nil
}

// observedProcess has CRI's reply, and a script's status.
type observedProcess struct {
	*process.Forwarded
	seen *fakeProcess
}

func (o observedProcess) Status() process.Status { return o.seen.Status() }

func (o observedProcess) Result() process.Result {
	return process.Result{Times: o.seen.Status().Times, Err: o.Forwarded.Result().Err}
}

func (w *world) Observe(ctx context.Context, r process.Request) (process.Process, error) {
	if w.run != nil {
		return w.run(r)
	}
	return observedProcess{process.Forward(ctx, r, r.Seconds), &fakeProcess{script: w.script, began: time.Now()}}, nil
}

func (w *world) Resume(*index.Container, process.Checkpoint) (process.Process, error) {
	return w.Start(context.Background(), process.Request{})
}

func (w *world) Orphans() (orphans []process.OrphanedExec) {
	orphans, w.orphans = w.orphans, nil
	return orphans
}

type control struct{ *world }

func (c control) Settings(*index.Container) config.Settings { return c.settings }
func (c control) Circuit() config.Circuit                   { return c.shortCircuit }
func (c control) Checkpointing() bool                       { return c.checkpointing }
func (c control) Bypassed() bool                            { return c.bypass.Load() }
func (c control) CanTrace() bool                            { return !c.noPtrace }
func (c control) ForkTags(*index.Host) proctree.ForkTags    { return nil }

func criAnswers(after time.Duration, response *runtimeapi.ExecSyncResponse, err error) func(context.Context) proxy.Reply {
	return func(ctx context.Context) proxy.Reply {
		if !clock.Sleep(ctx, after) {
			return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
		} else if err != nil {
			return proxy.Reply{Err: err}
		}
		body, err := proto.Marshal(response)
		return proxy.Reply{Messages: []proxy.Message{{body}}, Err: err}
	}
}

func (w *world) forward(ctx context.Context, raw []byte) proxy.Reply {
	var request runtimeapi.ExecSyncRequest
	_ = proto.Unmarshal(raw, &request) // one test sends junk
	w.mu.Lock()
	w.forwarded = append(w.forwarded, request.GetTimeout())
	w.mu.Unlock()
	return w.cri(ctx)
}

// started returns the processes so far.
func (w *world) started() []*fakeProcess {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.processes
}
