package crio

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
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
)

// call is an [execwatch.Call].
type call struct {
	watcher   *Watcher
	target    *index.Container
	timeout   int64
	notBefore proc.Ticks
	// notAfter is the latest that its conmon can have been born, or zero for any time.
	notAfter proc.Ticks
	admitted time.Time

	mu sync.Mutex
	// sampler is nil once the call is done.
	sampler *time.Timer
	// unstarted is when the command was last found not to have started.
	unstarted time.Time
	// last is the latest sighting of a started command.
	last execwatch.Sighting
	// starts holds each conmon's start as first read, so that it never moves.
	starts map[proc.ID]time.Time
}

func (c *call) Timeout() int64 {
	return c.timeout
}

func (c *call) Look(context.Context) execwatch.Sighting {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.look()
}

func (c *call) startSampling() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.admitted = time.Now()
	c.unstarted = c.admitted
	c.sampler = time.AfterFunc(sampleInterval, rescue.Func(c.sample))
}

func (c *call) sample() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sampler == nil || !c.last.Started.IsZero() || c.look().Phase != execwatch.Starting {
		return
	}
	// A command that ran wholly between two samples is found by neither.
	interval := max(time.Since(c.admitted)/10, sampleInterval)
	c.unstarted = time.Now().Add(-interval)
	c.sampler.Reset(interval)
}

func (c *call) Times() execwatch.Times {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.last.Started.IsZero() {
		return execwatch.Times{Started: c.unstarted}
	}
	return execwatch.Times{Started: c.last.Started, Seen: true}
}

// look finds more than one conmon only if another call has the same timeout,
// which is never so of two guarded ones. Then the exec cannot be proved.
func (c *call) look() execwatch.Sighting {
	conmons := c.conmons()
	if len(conmons) == 0 {
		if c.last.Started.IsZero() {
			return execwatch.Sighting{Phase: execwatch.Starting}
		}
		return execwatch.Sighting{Phase: execwatch.Exited, Started: c.last.Started}
	}

	s := execwatch.Sighting{Phase: execwatch.Running}
	for _, m := range conmons {
		if m.Start.Time().Sub(conmons[0].Start.Time()) > twinWindow {
			break
		}
		exec, started, err := c.read(m)
		if err != nil {
			return execwatch.Sighting{Phase: execwatch.Starting}
		}
		if started.After(s.Started) {
			s.Started = started
		}
		if runs, err := exec.LeaderRuns(); err == nil && !runs {
			s.Phase = execwatch.Exited
		}
		if len(conmons) == 1 {
			s.Exec = exec
		}
	}
	c.last = s
	return s
}

func (c *call) read(m conmon) (*proctree.Exec, time.Time, error) {
	pid, started, err := m.leader()
	if err != nil {
		return nil, started, err
	}
	if c.starts == nil {
		c.starts = map[proc.ID]time.Time{}
	}
	if _, ok := c.starts[m.ID]; !ok {
		c.starts[m.ID] = started
	}
	// While conmon runs, the pid is its leader's: it exits once it has reaped that.
	exec := &proctree.Exec{Host: *c.target.Host, Leader: pid, NotBefore: m.Start, NotAfter: proc.Now(), Monitor: m.PID}
	return exec, c.starts[m.ID], nil
}

// conmons returns those that may be the call's, oldest first. It goes up from
// the container's processes, so it finds none before the command starts.
func (c *call) conmons() []conmon {
	table, err := proctree.ReadTable(c.target.Host.Cgroup)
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
		if table.Has(pid) && !proc.SameMounts(pid, c.target.Host.Monitor) {
			return
		}
		if m, ok := c.recognize(pid); ok {
			found = append(found, m)
		}
	}
	for _, p := range table.Processes {
		if p.Start >= c.notBefore {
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

func (c *call) recognize(pid int) (conmon, bool) {
	p, err := proc.Read(pid)
	if err != nil || p.Start < c.notBefore || c.notAfter != 0 && p.Start > c.notAfter {
		return conmon{}, false
	}
	args, err := proc.Args(pid)
	a := parseArgs(args)
	ours := err == nil && a.exec && a.container == c.target.ID && cmp.Or(a.timeout, "0") == strconv.FormatInt(c.timeout, 10)
	return conmon{Process: p, pidFile: a.pidFile}, ours
}

// Trail is of no use to this process, as conmon keeps its timer without CRI-O.
func (c *call) Trail() execwatch.Trail {
	return execwatch.Trail{NotBefore: c.notBefore}
}

// Attended cannot be told, as CRI-O lets every exec run on.
func (c *call) Attended(context.Context) bool {
	return false
}

// Identify has no use for cancel, which CRI-O ignores.
func (c *call) Identify(context.Context, func() bool) *proctree.Exec {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last.Exec
}

func (c *call) Done(bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sampler.Stop()
	c.sampler = nil
	c.watcher.release(c.target.ID, c.timeout)
}
