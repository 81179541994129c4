package containerd

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
)

// trail is what can be said of e's exec without doubt.
func (e *entry) trail() execwatch.Trail {
	t := execwatch.Trail{NotBefore: e.noted.NotBefore}
	switch x := e.claim; {
	case e.doubted || e.contended:
		// One that has exited unnamed is not looked for.
		t.Exited = true
	case x != nil && !x.started.IsZero():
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

// leftover is an [execwatch.Leftover], and its [proctree.SharedMonitor].
type leftover struct {
	watcher *Watcher
	target  *index.Container
	trail   execwatch.Trail
	// notAfter is the latest that an exec with no name is taken for the call's.
	notAfter proc.Ticks
	// starting is set if the trail had no leader.
	starting bool
	// killed is set once the leader is known to have been cut off.
	killed bool
}

// Recover implements [execwatch.Watcher].
func (w *Watcher) Recover(_ context.Context, c *index.Container, t execwatch.Trail) execwatch.Leftover {
	return &leftover{watcher: w, target: c, trail: t, notAfter: proc.Now().Add(gatePatience), starting: t.Leader == 0}
}

func (l *leftover) exec() *proctree.Exec {
	host := l.target.Host
	return &proctree.Exec{Host: *host, Leader: l.trail.Leader, NotBefore: l.trail.NotBefore, NotAfter: l.trail.BornBy, Monitor: host.Monitor, Shared: l}
}

func (l *leftover) Look(ctx context.Context) execwatch.Sighting {
	// containerd may be away too.
	ctx, cancel := context.WithTimeout(inNamespace(ctx), horizon)
	defer cancel()
	if l.starting {
		return l.lookForForgotten(ctx)
	}
	s := execwatch.Sighting{Phase: execwatch.Exited, Started: l.trail.BornBy.Time(), Exec: l.exec()}
	runs, _ := s.Exec.LeaderRuns()
	if l.killed = l.killed || !runs && !l.trail.Exited && l.cutOff(ctx); runs || l.killed {
		s.Phase = execwatch.Running
	}
	return s
}

// Attended covers a call that claimed a kubectl exec, and broke before its own
// exec raised the doubt. A containerd that outlives a call kills its exec, so
// one that it lets run is not ours.
func (l *leftover) Attended(ctx context.Context) bool {
	if runs, _ := l.exec().LeaderRuns(); !runs || l.starting {
		return false
	}
	ctx, cancel := context.WithTimeout(inNamespace(ctx), cancelPatience+inquiryTimeout)
	defer cancel()
	// Before 1.7 containerd does not tell its pid.
	server, _ := l.watcher.introspection.Server(ctx, &emptypb.Empty{})
	if daemon, err := proc.Read(int(server.GetPid())); err != nil || daemon.Start > l.trail.NotBefore {
		return false
	}
	for since := time.Now(); time.Since(since) < cancelPatience; time.Sleep(inquiryPatience) {
		reply, _ := l.watcher.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: l.target.ID, ExecID: l.trail.Key})
		if reply.GetProcess().GetStatus() != task.Status_RUNNING {
			return false
		}
	}
	return true
}

// cutOff reports whether containerd has killed the leader, as it does when a
// call breaks. It then deletes the exec. If it died with us, it has done neither.
func (l *leftover) cutOff(ctx context.Context) bool {
	asked := time.Now()
	if _, err := l.watcher.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: l.target.ID}, grpc.WaitForReady(true)); err != nil {
		return false
	}
	// A shim that answers about the container is silent about an exec only while it deletes that.
	ctx, cancel := context.WithTimeout(ctx, min(idleAfter+10*time.Since(asked), inquiryTimeout))
	defer cancel()
	reply, err := l.watcher.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: l.target.ID, ExecID: l.trail.Key})
	code := status.Code(err)
	return code == codes.NotFound || code == codes.DeadlineExceeded || reply.GetProcess().GetExitStatus() == killedStatus
}

// lookForForgotten finds the exec of a call that broke in mid-start. It runs as
// a child of the shim, which knows it by the trail's key, or else not at all.
// Such an exec has no caller, and is ours if there is no other like it.
func (l *leftover) lookForForgotten(ctx context.Context) execwatch.Sighting {
	// In the node's PID namespace the shim adopts the app's orphans too.
	if l.trail.Exited || !proc.OtherPIDs(l.target.Host.Init, l.target.Host.Monitor) {
		return execwatch.Sighting{Phase: execwatch.Unseen}
	}
	young := slices.DeleteFunc(l.leaders(), func(p proc.Process) bool { return p.Start < l.trail.NotBefore })
	if len(young) == 0 {
		return execwatch.Sighting{Phase: execwatch.Starting}
	}
	reply, _ := l.watcher.tasks.ListPids(ctx, &tasksapi.ListPidsRequest{ContainerID: l.target.ID}, grpc.WaitForReady(true))
	young = slices.DeleteFunc(young, func(p proc.Process) bool {
		return !slices.ContainsFunc(reply.GetProcesses(), func(info *task.ProcessInfo) bool { return l.mayBe(p, info) })
	})
	if len(young) != 1 {
		return execwatch.Sighting{Phase: execwatch.Starting}
	}
	l.trail.Leader, l.trail.BornBy = young[0].PID, young[0].Start
	return execwatch.Sighting{Phase: execwatch.Running, Started: time.Now(), Exec: l.exec()}
}

func (l *leftover) mayBe(p proc.Process, info *task.ProcessInfo) bool {
	var details options.ProcessDetails
	switch {
	case int(info.GetPid()) != p.PID:
		return false
	case info.GetInfo() == nil:
		return p.Start <= l.notAfter
	default:
		return l.trail.Key != "" && proto.Unmarshal(info.GetInfo().GetValue(), &details) == nil && details.GetExecID() == l.trail.Key
	}
}

// leaders returns the first processes of the container's running execs.
func (l *leftover) leaders() []proc.Process {
	host := l.target.Host
	table, err := proctree.ReadTable(host.Cgroup)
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
