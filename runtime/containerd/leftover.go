package containerd

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/api/types/runc/options"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/lineage"
	"github.com/criguard/criguard/runtime/proc"
)

// trail is what can be said of e's exec without doubt.
func (e *entry) trail() execwatch.Trail {
	t := execwatch.Trail{NotBefore: e.noted.NotBefore}
	if x := e.claim; x != nil && !x.started.IsZero() && !e.doubted && !e.contended {
		t.Key, t.Leader, t.BornBy, t.Exited = x.id, x.pid, x.bornBy, !x.exited.IsZero() && !x.killed()
	}
	return t
}

// Trail names the exec even before it has a pid.
func (c *call) Trail() execwatch.Trail {
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	t := execwatch.Trail{NotBefore: c.notBefore}
	if e := c.entry; e.claim != nil && !e.doubted && len(e.pool) == 1 {
		t.Key = e.claim.id
	}
	return t
}

// renote passes on the trails that have changed.
func (l *ledger) renote() {
	for _, e := range l.entries {
		if t := e.trail(); e.note != nil && t != e.noted {
			e.noted = t
			e.note(t)
		}
	}
}

// leftover is an [execwatch.Leftover], and its [lineage.SharedMonitor].
type leftover struct {
	watcher *Watcher
	target  *index.Container
	trail   execwatch.Trail
	// notAfter is the latest that the exec can have been born.
	notAfter proc.Ticks
	// cutOff is set if the leader had gone by the time that we came.
	cutOff bool
	// starting is set if the trail had no leader.
	starting bool
}

// Recover implements [execwatch.Watcher].
func (w *Watcher) Recover(_ context.Context, c *index.Container, t execwatch.Trail) execwatch.Leftover {
	l := &leftover{watcher: w, target: c, trail: t, notAfter: proc.Now().Add(gatePatience), starting: t.Leader == 0}
	if !l.starting {
		// containerd kills the leader of a call that breaks, and only that.
		runs, err := l.exec().LeaderRuns()
		l.cutOff = err == nil && !runs
	}
	return l
}

func (l *leftover) exec() *lineage.Exec {
	host := l.target.Host
	return &lineage.Exec{Host: *host, Leader: l.trail.Leader, NotBefore: l.trail.NotBefore, NotAfter: l.trail.BornBy, Monitor: host.Monitor, Shared: l}
}

func (l *leftover) Look(ctx context.Context) execwatch.Sighting {
	if l.starting {
		return l.lookForForgotten(ctx)
	}
	s := execwatch.Sighting{Phase: execwatch.Exited, Started: l.trail.BornBy.Time(), Exec: l.exec()}
	if runs, _ := s.Exec.LeaderRuns(); runs || l.cutOff && !l.trail.Exited {
		s.Phase = execwatch.Running
	}
	return s
}

// lookForForgotten finds the exec of a call that broke in mid-start. It runs as
// a child of the shim, which knows it by the trail's key, or not at all. Then it has no caller.
func (l *leftover) lookForForgotten(ctx context.Context) execwatch.Sighting {
	// In the node's PID namespace the shim adopts the app's orphans too.
	if !proc.OtherPIDs(l.target.Host.Init, l.target.Host.Monitor) {
		return execwatch.Sighting{Phase: execwatch.Unseen}
	}
	young := slices.DeleteFunc(l.leaders(), func(p proc.Process) bool { return p.Start < l.trail.NotBefore || p.Start > l.notAfter })
	if len(young) == 0 {
		return execwatch.Sighting{Phase: execwatch.Starting}
	}
	ctx, cancel := context.WithTimeout(inNamespace(ctx), horizon)
	defer cancel()
	reply, _ := l.watcher.tasks.ListPids(ctx, &tasksapi.ListPidsRequest{ContainerID: l.target.ID}, grpc.WaitForReady(true))
	for _, p := range young {
		if slices.ContainsFunc(reply.GetProcesses(), func(i *task.ProcessInfo) bool { return int(i.GetPid()) == p.PID && l.mayBe(i) }) {
			l.trail.Leader, l.trail.BornBy = p.PID, p.Start
			return execwatch.Sighting{Phase: execwatch.Running, Started: time.Now(), Exec: l.exec()}
		}
	}
	return execwatch.Sighting{Phase: execwatch.Starting}
}

func (l *leftover) mayBe(p *task.ProcessInfo) bool {
	var details options.ProcessDetails
	return p.GetInfo() == nil || l.trail.Key != "" && proto.Unmarshal(p.GetInfo().GetValue(), &details) == nil && details.GetExecID() == l.trail.Key
}

// leaders returns the first processes of the container's running execs.
func (l *leftover) leaders() []proc.Process {
	host := l.target.Host
	table, err := lineage.ReadTable(host.Cgroup)
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(table.Processes, func(p proc.Process) bool { return p.Parent != host.Monitor || p.Session != p.PID || p.PID == host.Init })
}

func (l *leftover) OtherLeaders() []int {
	var pids []int
	for _, p := range l.leaders() {
		if p.PID != l.trail.Leader {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

// OpenOutputs gives up if another exec that has exited has outputs open too.
func (l *leftover) OpenOutputs() int {
	files, _ := proc.Files(l.target.Host.Monitor)
	open := map[string]int{}
	for _, file := range files {
		// containerd keeps an exec's FIFOs in a folder of the container's, and removes them with the call.
		id, stream, _ := strings.Cut(strings.TrimSuffix(path.Base(file), " (deleted)"), "-")
		if strings.Contains(file, l.target.ID) && id != l.target.ID && (stream == "stdout" || stream == "stderr") {
			open[id]++
		}
	}
	if len(open)-1 > len(l.OtherLeaders()) {
		return 0
	}
	// The shim has each FIFO open for reading too.
	return min(open[l.trail.Key], 2)
}
