// Package containerd follows execs through containerd's task events.
package containerd

import (
	"context"
	"fmt"
	"sync"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	introspectionapi "github.com/containerd/containerd/api/services/introspection/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/proc"
)

// RuntimeName is how containerd names itself in a CRI Version reply.
const RuntimeName = "containerd"

// Watcher is an [execwatch.Watcher] for as long as Run runs.
type Watcher struct {
	events        eventsapi.EventsClient
	tasks         tasksapi.TasksClient
	introspection introspectionapi.IntrospectionClient
	log           *zap.Logger

	mu sync.Mutex
	// subscribed is closed once the attempt to subscribe has an outcome, and
	// refusal is that outcome.
	subscribed chan struct{}
	refusal    error
	// containers holds those with a call in flight or at the gate.
	containers map[string]*container
}

// container is a ledger and the means to wait on it, under the Watcher's lock.
type container struct {
	ledger
	users int
	// changed is closed and replaced at every change of the ledger.
	changed chan struct{}
	// cancelling admits one call at a time to be identified by its cancel.
	cancelling chan struct{}
}

// NewWatcher returns a watcher of the containerd behind conn.
func NewWatcher(conn grpc.ClientConnInterface, log *zap.Logger) *Watcher {
	return &Watcher{
		events:        eventsapi.NewEventsClient(conn),
		tasks:         tasksapi.NewTasksClient(conn),
		introspection: introspectionapi.NewIntrospectionClient(conn),
		log:           log,
		subscribed:    make(chan struct{}),
		containers:    map[string]*container{},
	}
}

// Admit waits for the container's gate.
func (w *Watcher) Admit(ctx context.Context, r execwatch.Request) (execwatch.Call, error) {
	arrived := time.Now()
	if err := w.awaitSubscription(ctx); err != nil {
		return nil, err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.acquire(r.Container.ID)
	for ctx.Err() == nil && time.Now().Before(c.gateOpens(arrived)) {
		w.await(ctx, c, c.gateOpens(arrived))
	}
	if err := ctx.Err(); err != nil {
		w.release(r.Container.ID, c)
		return nil, err
	}
	e := c.enter(time.Now(), r.Forwarded(c.hasTimeout))
	if e.note, e.noted.NotBefore = r.Note, proc.Now(); e.note != nil {
		e.note(e.noted)
	}
	return &call{watcher: w, target: r.Container, container: c, notBefore: e.noted.NotBefore, entry: e}, nil
}

func (w *Watcher) awaitSubscription(ctx context.Context) error {
	w.mu.Lock()
	subscribed := w.subscribed
	w.mu.Unlock()
	timer := time.NewTimer(gatePatience)
	defer timer.Stop()
	select {
	case <-subscribed:
	case <-timer.C:
		return fmt.Errorf("%w: not subscribed to containerd's events yet", execwatch.ErrUnwatchable)
	case <-ctx.Done():
		return ctx.Err()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.refusal != nil {
		return fmt.Errorf("%w: %w", execwatch.ErrUnwatchable, w.refusal)
	}
	return nil
}

func (w *Watcher) acquire(id string) *container {
	c := w.containers[id]
	if c == nil {
		c = &container{changed: make(chan struct{}), cancelling: make(chan struct{}, 1)}
		w.containers[id] = c
	}
	c.users++
	return c
}

func (w *Watcher) release(id string, c *container) {
	if c.users--; c.users == 0 {
		delete(w.containers, id)
	}
}

// await gives up the lock until c changes, until comes or ctx ends.
func (w *Watcher) await(ctx context.Context, c *container, until time.Time) {
	changed := c.changed
	w.mu.Unlock()
	defer w.mu.Lock()
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	select {
	case <-changed:
	case <-timer.C:
	case <-ctx.Done():
	}
}

func (c *container) notify() {
	c.renote()
	close(c.changed)
	c.changed = make(chan struct{})
}
