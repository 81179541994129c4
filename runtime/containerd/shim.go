package containerd

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

const (
	// shimProgram serves a whole pod, and shimName is the part of it that the kernel keeps.
	shimProgram = "containerd-shim-runc-v2"
	shimName    = "containerd-shim"

	// promptly is how soon containerd must answer a call that needs no shim.
	promptly = 500 * time.Millisecond
	// stateTimeout is longer than the 2 s that containerd gives a shim for its state by default.
	stateTimeout = 3 * time.Second
	// spinning is more CPU time than a starved shim gets between two looks, a second apart.
	spinning = 100 * time.Millisecond
)

// Shim is the runc shim of one pod. Only Ping may be called beside another method.
type Shim struct {
	inspector *Inspector
	podID     string
	process   proc.Process
	// activity is that of the last call of CouldAnswer.
	activity proc.Activity
}

// Shim finds that of a pod, by way of one of its containers if that has a main process. It
// fails for any other kind of shim, and blocks while a shim's memory map is locked.
func (i *Inspector) Shim(podID string, c *index.Container) (*Shim, error) {
	candidates, err := shimCandidates(c)
	if err != nil {
		return nil, err
	}
	candidates = slices.DeleteFunc(candidates, func(p proc.Process) bool {
		if p.Exited || p.Name != shimName || !proc.IsPeer(p.PID) {
			return true
		}
		args, _ := proc.Args(p.PID)
		return !servesPod(args, podID)
	})
	if len(candidates) != 1 {
		return nil, fmt.Errorf("%d processes look like the pod's %s", len(candidates), shimProgram)
	}
	s := &Shim{inspector: i, podID: podID, process: candidates[0]}
	s.activity, err = proc.ReadActivity(s.process.PID)
	return s, err
}

func shimCandidates(c *index.Container) ([]proc.Process, error) {
	first, err := proc.Read(c.PID)
	if errors.Is(err, proc.ErrGone) {
		return proc.Named(shimName)
	} else if err != nil {
		return nil, err
	}
	return proc.ReadAll([]int{first.Parent})
}

func servesPod(args []string, podID string) bool {
	has := func(flag, value string) bool {
		i := slices.Index(args, flag)
		return i > 0 && i+1 < len(args) && args[i+1] == value
	}
	// containerd runs the same program to start a shim, and to clean up after one.
	return has("-namespace", namespace) && has("-id", podID) && strings.HasPrefix(filepath.Base(args[0]), shimProgram) &&
		!slices.Contains(args, "start") && !slices.Contains(args, "delete")
}

// PID returns the shim's process id.
func (s *Shim) PID() int {
	return s.process.PID
}

// Ping returns when the shim answers, however late, or when the call fails. It
// asks for the pause container's metrics, for which containerd has no timeout
// and the shim runs no program.
func (s *Shim) Ping(ctx context.Context) {
	_ = s.inspector.metrics(ctx, s.podID)
}

func (i *Inspector) metrics(ctx context.Context, id string) error {
	_, err := i.tasks.Metrics(inNamespace(ctx), &tasksapi.MetricsRequest{Filters: []string{"id==" + id}})
	return err
}

// CouldAnswer reports whether a silence since the last call is the shim's own:
// containerd promptly answers the same call about no task, and the shim does not
// lack CPU time or memory.
func (s *Shim) CouldAnswer(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, promptly)
	defer cancel()
	before := s.activity
	now, err := proc.ReadActivity(s.process.PID)
	if err != nil {
		return false
	}
	s.activity = now
	return !starved(before, now) && s.inspector.metrics(ctx, "criguard-no-such-task") == nil
}

// starved is false of a process that spins, or that sleeps, is stopped or is frozen.
func starved(before, now proc.Activity) bool {
	return now.Runnable && now.CPU-before.CPU < spinning || now.MajorFaults > before.MajorFaults
}

// IgnoresState reports whether the shim also leaves a request of another kind
// unanswered. It takes a few seconds if so.
func (s *Shim) IgnoresState(ctx context.Context) bool {
	asking, cancel := context.WithTimeout(inNamespace(ctx), stateTimeout)
	defer cancel()
	sent := time.Now()
	// When the shim is silent, containerd 1.6 says that the status is unknown, and later releases fail.
	reply, _ := s.inspector.tasks.Get(asking, &tasksapi.GetRequest{ContainerID: s.podID})
	return reply.GetProcess().GetStatus() == task.Status_UNKNOWN && time.Since(sent) > promptly && ctx.Err() == nil
}

// AnswersFor reports whether the shim promptly tells a container's state. That takes
// the lock which is held for as long as a signal for the container is on its way.
func (s *Shim) AnswersFor(ctx context.Context, c *index.Container) bool {
	ctx, cancel := context.WithTimeout(inNamespace(ctx), promptly)
	defer cancel()
	reply, _ := s.inspector.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.ID})
	return reply.GetProcess().GetStatus() != task.Status_UNKNOWN
}

// Exited reports whether a container's main process is known to have exited, which
// containerd cannot learn without the shim. A later process with that pid is no child
// of a shim that is stuck. It needs no Host, which a container lacks that died unseen.
func (s *Shim) Exited(c *index.Container) bool {
	p, err := proc.Read(c.PID)
	if err != nil {
		return errors.Is(err, proc.ErrGone)
	}
	return p.Exited || p.Parent != s.process.PID || proc.Exiting(p.PID)
}
