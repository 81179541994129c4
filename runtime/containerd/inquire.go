package containerd

import (
	"context"
	"slices"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/rescue"
)

const (
	// inquiryPatience is how long a look waits for answers. A shim gives none
	// about an exec that it is starting.
	inquiryPatience = 75 * time.Millisecond
	// inquiryTimeout is how long an answer is still of use to a later look.
	inquiryTimeout = 5 * time.Second
	// idleAfter is far longer than containerd takes from adding an exec to
	// asking for its start.
	idleAfter = 500 * time.Millisecond
	// maxReplyLag bounds the time from the deletion of an exec to the reply to
	// its call, for as long as containerd answers other calls.
	maxReplyLag = 250 * time.Millisecond
)

// inquire asks containerd about the execs that may be the call's. No event
// tells that an exec failed to start, or that its call is over. It is called
// with the watcher's lock, and gives that up while it waits.
func (c *call) inquire(ctx context.Context) {
	var asked []*exec
	for _, x := range c.entry.pool {
		if x.taken || x.interactive || !x.gone.IsZero() {
			continue
		}
		asked = append(asked, x)
		if !x.asking {
			x.asking = true
			rescue.Go(func() { c.ask(context.WithoutCancel(ctx), x) })
		}
	}
	until := time.Now().Add(inquiryPatience)
	for ctx.Err() == nil && time.Now().Before(until) && slices.ContainsFunc(asked, func(x *exec) bool { return x.asking }) {
		c.watcher.await(ctx, c.container, until)
	}
}

func (c *call) ask(ctx context.Context, x *exec) {
	reply, err := c.get(ctx, x)

	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	defer c.container.notify()
	x.asking = false
	now, p := time.Now(), reply.GetProcess()
	switch {
	case status.Code(err) == codes.NotFound:
		x.gone = now
		time.AfterFunc(min(x.sluggishness(), maxReplyLag), rescue.Func(func() { c.confirmGone(ctx, x) }))
	case p.GetTerminal() || p.GetStdin() != "":
		x.interactive = true
	case p.GetStatus() == task.Status_CREATED:
		x.idle = now.Sub(x.added) > idleAfter
	case p.GetPid() != 0 && x.pools > 0:
		// The events may have been lost.
		c.container.started(now, proc.Now(), x.id, int(p.GetPid()))
		if p.GetStatus() == task.Status_STOPPED {
			c.container.exited(now, x.id, p.GetExitStatus())
		}
	}
}

// confirmGone asks once more. A containerd that has stalled between deleting an
// exec and replying to its call does not answer this either.
func (c *call) confirmGone(ctx context.Context, x *exec) {
	_, err := c.get(ctx, x)
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	if status.Code(err) == codes.NotFound {
		x.answered = time.Now()
	} else {
		x.gone = time.Time{} // the next look starts over
	}
}

func (c *call) get(ctx context.Context, x *exec) (*tasksapi.GetResponse, error) {
	ctx, cancel := context.WithTimeout(inNamespace(ctx), inquiryTimeout)
	defer cancel()
	return c.watcher.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.target.ID, ExecID: x.id})
}
