package containerd

import (
	"context"
	"io"
	"os"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"

	"github.com/criguard/criguard/runtime/process"
)

// attached is a [process.Attached].
type attached struct {
	*exec
	pid int
}

// Attach starts a command that has no deadline, and returns once it runs. Its standard error is
// discarded, and its input ends with this process at the latest.
// Ending ctx leaves the exec to the next criguard.
func (r *Runner) Attach(ctx context.Context, request process.Request) (process.Attached, error) {
	if request.Container.Host == nil {
		return nil, process.ErrUnseen
	}
	e := r.newExec(newState(request))
	e.host = request.Container.Host
	stop := context.AfterFunc(ctx, e.leave)
	context.AfterFunc(e.ctx, func() { stop() })

	var pid int
	err := e.create(e.ctx, request)
	if err == nil {
		pid, err = e.start(e.ctx, request.MaxQueueing)
	}
	if err == nil {
		closeAll(append(e.fifos.readers[1:], e.fifos.writers...))
		// The shim holds the input open too, until it is told not to.
		_, err = r.tasks.CloseIO(e.ctx, &tasksapi.CloseIORequest{ContainerID: e.containerID, ExecID: e.id, Stdin: true})
	}
	if err != nil {
		go func() {
			_ = e.Kill(ctx) // it may have started all the same
			e.Release(ctx)
		}()
		return nil, err
	}
	return attached{e, pid}, nil
}

func (a attached) PID() int          { return a.pid }
func (a attached) Stdin() *os.File   { return a.fifos.input }
func (a attached) Stdout() io.Reader { return a.fifos.readers[0] }
