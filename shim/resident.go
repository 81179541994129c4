package shim

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/containerd"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/resident"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/stops"
)

const (
	// runnerSuffix makes the directory of the runner's copies of criguard's socket.
	runnerSuffix = ".runner"
	// dismissTimeout is how long a checkpoint or a shutdown waits for runners to exit.
	dismissTimeout = 2 * time.Second

	noRunner = "no container gets a resident runner"
)

// residents keeps the resident runners to what the settings ask for.
type residents struct {
	runtime  *nodeRuntime
	control  *control
	index    *index.Index
	problems *admin.Problems
}

// newJoiner returns what starts runners through tasks, from the program that is beside criguard's own.
func newJoiner(own string, tasks resident.Launcher) resident.Joiner {
	self, _ := os.Executable() // without it the copy fails, and says so
	program := filepath.Join(filepath.Dir(self), resident.ProgramName)
	return resident.Joiner{Copy: resident.NewCopy(program, own+runnerSuffix), Runtime: tasks}
}

func (r *residents) asked() bool {
	return r.control.inForce(func(s config.Settings) bool { return s.Runner == config.Resident })
}

func (r *residents) wanted(c *index.Container) bool {
	s := r.control.Settings(c)
	return r.control.State() == criguardv1.State_STATE_ACTIVE && s.Mode == config.Enforce && s.Runner == config.Resident
}

// check returns why no container can have a runner, or nil.
func (r *residents) check() error {
	if r.runtime.Name() != containerd.RuntimeName {
		return errors.New("it needs containerd")
	}
	err := cmp.Or(kill.Supported(), resident.CanMount())
	if err == nil {
		_, err = r.runtime.joiner.Copy.Path()
	}
	r.problems.Set(noRunner, err)
	return err
}

// leave is a [stops.Reader] that has a container's runner go as its stop begins.
func (r *residents) leave(ctx context.Context, stop *stops.Stop, forward proxy.Forward) proxy.Reply {
	// A container with a runner has been looked up.
	if c := r.index.Cached(stop.ID); c != nil && r.wanted(c) {
		r.runtime.resident.Leave(c)
	}
	return forward(ctx, stop.Request)
}

func (r *residents) sweep(ctx context.Context) {
	if r.asked() {
		_ = r.check() // it reports the problem
	} else {
		r.problems.Set(noRunner, nil)
	}
	r.runtime.resident.Sweep(r.index.Has, r.wanted)
	ctx, cancel := context.WithTimeout(ctx, dismissTimeout)
	defer cancel()
	r.runtime.joiner.CleanUp(ctx, r.index)
}

func (r *residents) shutdown(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, dismissTimeout)
	defer cancel()
	r.runtime.resident.Shutdown(ctx)
	r.runtime.joiner.Copy.Close()
}

// Status implements [admin.Residents].
func (r *residents) Status() *criguardv1.ResidentRunner {
	totals := r.runtime.resident.Totals()
	s := &criguardv1.ResidentRunner{Runners: uint32(totals.Runners), Asked: totals.Asked, Ran: totals.Ran}
	if !r.asked() {
		s.NotInUse = "no setting in force asks for it"
	} else if err := r.check(); err != nil {
		s.NotInUse = err.Error()
	}
	return s
}

// Refusal implements [admin.Residents].
func (r *residents) Refusal(c *index.Container) resident.Refusal {
	if !r.wanted(c) {
		return ""
	}
	return r.runtime.resident.Refusal(c.ID)
}
