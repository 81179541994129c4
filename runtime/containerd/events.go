package containerd

import (
	"context"
	"fmt"
	"time"

	"github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/rescue"
)

const (
	// namespace is the containerd namespace of every CRI container.
	namespace = "k8s.io"

	topicAdded   = "/tasks/exec-added"
	topicStarted = "/tasks/exec-started"
	topicExit    = "/tasks/exit"

	// containerd does not acknowledge a subscription. It is taken to be in
	// force this long after a later call has been answered.
	subscribeLag = 20 * time.Millisecond

	retryAfterLoss    = 50 * time.Millisecond
	retryAfterRefusal = 30 * time.Second
)

// Run follows containerd's events until ctx ends, across its restarts.
func (w *Watcher) Run(ctx context.Context) {
	for {
		err := w.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		retry := retryAfterLoss
		if code := status.Code(err); code == codes.Unimplemented || code == codes.PermissionDenied {
			w.log.Error("containerd's events are not served on this socket: execs are forwarded unguarded", zap.Error(err))
			w.resolve(err)
			retry = retryAfterRefusal
		} else {
			w.log.Debug("lost containerd's events", zap.Error(err))
			w.lose()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry):
		}
	}
}

func (w *Watcher) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var request eventsapi.SubscribeRequest
	for _, topic := range []string{topicAdded, topicStarted, topicExit} {
		request.Filters = append(request.Filters, fmt.Sprintf("namespace==%q,topic==%q", namespace, topic))
	}
	stream, err := w.events.Subscribe(ctx, &request, grpc.WaitForReady(true))
	if err != nil {
		return err
	}

	ended := make(chan error, 1)
	go func() {
		for {
			envelope, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			if err := rescue.Call(func() error { return w.record(envelope) }); err != nil {
				ended <- fmt.Errorf("event %s: %w", envelope.GetTopic(), err)
				return
			}
		}
	}()
	// Any answer will do, and there is no such container.
	_, _ = w.tasks.Get(inNamespace(ctx), &tasksapi.GetRequest{ContainerID: "criguard"})
	select {
	case err := <-ended:
		return err
	case <-time.After(subscribeLag):
		w.resolve(nil)
		return <-ended
	}
}

func (w *Watcher) record(envelope *types.Envelope) error {
	payload := envelope.GetEvent().GetValue()
	switch envelope.GetTopic() {
	case topicAdded:
		var e events.TaskExecAdded
		if err := proto.Unmarshal(payload, &e); err != nil {
			return err
		}
		w.update(e.GetContainerID(), func(l *ledger) { l.added(time.Now(), envelope.GetTimestamp().AsTime(), e.GetExecID()) })
	case topicStarted:
		var e events.TaskExecStarted
		if err := proto.Unmarshal(payload, &e); err != nil {
			return err
		}
		w.update(e.GetContainerID(), func(l *ledger) { l.started(time.Now(), proc.Now(), e.GetExecID(), int(e.GetPid())) })
	case topicExit:
		var e events.TaskExit
		if err := proto.Unmarshal(payload, &e); err != nil {
			return err
		}
		w.update(e.GetContainerID(), func(l *ledger) { l.exited(time.Now(), e.GetID(), e.GetExitStatus()) })
	}
	return nil
}

func (w *Watcher) update(containerID string, change func(*ledger)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c := w.containers[containerID]; c != nil {
		change(&c.ledger)
		c.notify()
	}
}

// resolve records the outcome of an attempt to subscribe. Calls that were
// admitted before it may have missed events.
func (w *Watcher) resolve(refusal error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.refusal = refusal
	if !isClosed(w.subscribed) {
		close(w.subscribed)
	}
	w.gap()
}

func (w *Watcher) lose() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if isClosed(w.subscribed) {
		w.subscribed = make(chan struct{})
	}
	w.gap()
}

func (w *Watcher) gap() {
	for _, c := range w.containers {
		c.gap(time.Now())
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func inNamespace(ctx context.Context) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs("containerd-namespace", namespace))
}
