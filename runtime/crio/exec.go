package crio

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/rescue"
)

const (
	// twinWindow is how much later than the first a conmon with the same
	// arguments may be born and still extend the wait.
	twinWindow = 250 * time.Millisecond
	// A command's start can be read only while it runs. It is looked for after
	// a tenth of the call's age, but no sooner than this, which most probes never reach.
	sampleInterval = 200 * time.Millisecond
	// lateStartTimeout is how long after its call broke a command is still looked for.
	lateStartTimeout = 10 * time.Second
)

// exec is a [process.Process] that is found by its conmon.
type exec struct {
	*process.Forwarded
	// runner is nil if an earlier criguard made the call.
	runner    *Runner
	container *index.Container
	timeout   int64
	enforced  bool
	notBefore proc.Ticks
	// notAfter is the latest that its conmon can have been born, or zero for any time.
	notAfter proc.Ticks

	mu sync.Mutex
	// sampler is nil once the call is over, at ended.
	sampler *time.Timer
	ended   time.Time
	// times has the start once it has been seen, and until then its lower bound.
	times process.Times
	// starts holds each conmon's start as first read, so that it never moves.
	starts map[proc.ID]time.Time
}

func (e *exec) Status() process.Status {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.look()
	if s.Phase == process.Starting && !e.ended.IsZero() && time.Since(e.ended) > lateStartTimeout {
		s.Phase = process.Exited
	}
	s.Times, s.Backstop = e.times, true
	return s
}

// Result is detached if CRI-O has gone, as conmon goes on without it.
func (e *exec) Result() process.Result {
	result := e.Forwarded.Result()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopSampling()
	result.Times, result.Detached = e.times, e.enforced && (e.runner == nil || status.Code(result.Err) == codes.Unavailable)
	return result
}

func (e *exec) Release(ctx context.Context) {
	e.Forwarded.Release(ctx)
	if e.runner != nil {
		e.runner.release(e.container.ID, e.timeout)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopSampling()
}

func (e *exec) startSampling() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.times.Started = time.Now()
	e.sampler = time.AfterFunc(sampleInterval, rescue.Func(e.sample))
}

func (e *exec) stopSampling() {
	if e.sampler != nil {
		e.sampler.Stop()
	}
	e.sampler, e.ended = nil, time.Now()
}

func (e *exec) sample() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sampler == nil || e.times.Seen || e.look().Phase != process.Starting {
		return
	}
	// A command that ran wholly between two samples is found by neither.
	interval := max(-e.notBefore.Until()/10, sampleInterval)
	e.times.Started = time.Now().Add(-interval)
	e.sampler.Reset(interval)
}

// look finds more than one conmon only if another call has the same timeout,
// which is never so of two guarded ones. Then the exec cannot be proved.
func (e *exec) look() process.Status {
	conmons := e.conmons()
	if len(conmons) == 0 {
		if e.times.Seen {
			return process.Status{Phase: process.Exited}
		}
		return process.Status{Phase: process.Starting}
	}

	s, times := process.Status{Phase: process.Running}, process.Times{Seen: true}
	for _, m := range conmons {
		if m.Start.Time().Sub(conmons[0].Start.Time()) > twinWindow {
			break
		}
		found, started, err := e.read(m)
		if err != nil {
			return process.Status{Phase: process.Starting}
		}
		if started.After(times.Started) {
			times.Started = started
		}
		if !found.LeaderRuns() {
			s.Phase = process.Exited
		}
		if len(conmons) == 1 {
			s.Exec = found
		}
	}
	e.times = times
	return s
}

func (e *exec) read(m conmon) (*proctree.Exec, time.Time, error) {
	pid, started, err := m.leader()
	if err != nil {
		return nil, started, err
	}
	if e.starts == nil {
		e.starts = map[proc.ID]time.Time{}
	}
	if _, ok := e.starts[m.ID]; !ok {
		e.starts[m.ID] = started
	}
	// While conmon runs, the pid is its leader's: it exits once it has reaped that.
	found := &proctree.Exec{Host: *e.container.Host, Leader: pid, NotBefore: m.Start, NotAfter: proc.Now(), Monitor: m.PID}
	return found, e.starts[m.ID], nil
}

// conmons returns those that may be the call's, oldest first. It goes up from
// the container's processes, so it finds none before the command starts.
func (e *exec) conmons() []conmon {
	table, err := proctree.ReadTable(e.container.Host.Cgroup)
	if err != nil {
		return nil
	}
	var (
		found []conmon
		tried = map[int]bool{}
	)
	try := func(pid int) {
		if tried[pid] {
			return
		}
		tried[pid] = true
		// CRI-O can put conmon in the container's cgroup, but only a process
		// of the container could pose as one from the container's mounts.
		if table.Has(pid) && !proc.SameMounts(pid, e.container.Host.Monitor) {
			return
		}
		if m, ok := e.recognize(pid); ok {
			found = append(found, m)
		}
	}
	for _, p := range table.Processes {
		if p.Start >= e.notBefore {
			try(p.Parent)
		}
	}
	// A twin that has yet to start its command shows only among CRI-O's children.
	if len(found) > 0 {
		for _, pid := range proc.Children(found[0].Parent) {
			try(pid)
		}
	}
	slices.SortFunc(found, func(a, b conmon) int { return cmp.Compare(a.Start, b.Start) })
	return found
}

func (e *exec) recognize(pid int) (conmon, bool) {
	p, err := proc.Read(pid)
	if err != nil || p.Start < e.notBefore || e.notAfter != 0 && p.Start > e.notAfter {
		return conmon{}, false
	}
	args, err := proc.Args(pid)
	a := parseArgs(args)
	ours := err == nil && a.exec && a.container == e.container.ID && cmp.Or(a.timeout, "0") == strconv.FormatInt(e.timeout, 10)
	return conmon{Process: p, pidFile: a.pidFile}, ours
}
