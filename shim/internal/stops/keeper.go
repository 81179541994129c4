package stops

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/proxy"
)

const (
	// recordPatience is how long a stop waits for its record to be written.
	recordPatience = 100 * time.Millisecond
	// listPatience is how long the runtime gets to tell what runs in a pod.
	listPatience = 10 * time.Second
	// A stop that broke unrecorded ends in a StopPodSandbox within the pod's
	// grace period and doubtMargin. It is expected for no longer than maxDoubt.
	doubtMargin = 15 * time.Second
	maxDoubt    = 15 * time.Minute
	// callerMargin is how far ahead of the caller's deadline a held call is answered.
	callerMargin = time.Second
)

// KeeperOptions configure a Keeper.
type KeeperOptions struct {
	Runtime runtimeapi.RuntimeServiceClient
	Journal *journal.Journal
	// Seamless is set if this criguard took over from one that broke no call.
	Seamless bool
	Log      *zap.Logger
}

// Keeper keeps a pod's grace period across a restart of criguard. kubelet follows
// a StopContainer that breaks with StopPodSandbox, which kills at once.
type Keeper struct {
	opts    KeeperOptions
	started time.Time
	// background has the stops that were taken up again.
	background *proxy.Background

	mu sync.Mutex
	// resumed holds, by container, a channel that is closed when its stop is over.
	resumed map[string]chan struct{}
	// held and refused are of pods.
	held, refused map[string]bool
}

// NewKeeper returns a keeper. Shutdown frees it.
func NewKeeper(opts KeeperOptions) *Keeper {
	return &Keeper{
		opts: opts, started: time.Now(), background: proxy.NewBackground(),
		resumed: map[string]chan struct{}{}, held: map[string]bool{}, refused: map[string]bool{},
	}
}

// Shutdown waits for the stops that were taken up again, until ctx ends.
func (k *Keeper) Shutdown(ctx context.Context) {
	k.background.Shutdown(ctx)
}

// StopContainer is a [proxy.Handler] that records the call while it is in flight.
func (k *Keeper) StopContainer(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var r runtimeapi.StopContainerRequest
	if proto.Unmarshal(raw, &r) == nil && r.GetTimeout() > 0 && r.GetContainerId() != "" {
		grace := time.Duration(min(r.GetTimeout(), maxGraceSeconds)) * time.Second
		entry := k.opts.Journal.Entry(journal.Stop)
		entry.Set(journal.Content{Time: proc.Now().Add(grace + recordPatience), Container: r.GetContainerId()})
		defer entry.Remove()
		k.opts.Journal.Flush(recordPatience)
	}
	return forward(ctx, raw)
}

// StopPodSandbox is a [proxy.Handler] that keeps the call from cutting a broken stop short.
func (k *Keeper) StopPodSandbox(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var r runtimeapi.StopPodSandboxRequest
	if proto.Unmarshal(raw, &r) == nil && r.GetPodSandboxId() != "" {
		if err := k.hold(ctx, r.GetPodSandboxId()); err != nil {
			return proxy.Reply{Err: err}
		}
	}
	return forward(ctx, raw)
}

// hold returns nil once the call may go on.
func (k *Keeper) hold(ctx context.Context, pod string) error {
	records := slices.DeleteFunc(k.opts.Journal.Others(journal.Stop), func(r journal.Record) bool {
		over := r.Time.Until() <= 0
		if over {
			k.opts.Journal.Drop(r)
		}
		return over
	})
	if len(records) == 0 && (k.opts.Seamless || time.Since(k.started) > maxDoubt) {
		return nil
	}
	listing, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	reply, err := k.opts.Runtime.ListContainers(listing, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		PodSandboxId: pod, State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil && len(records) > 0 {
		return status.Errorf(codes.Unavailable, "criguard: cannot tell whether the pod is in its grace period: %s", status.Convert(err).Message())
	}
	if len(reply.GetContainers()) == 0 {
		return nil
	}
	// kubelet sends one call at a time. A second is somebody's who means it.
	if pod = reply.GetContainers()[0].GetPodSandboxId(); k.mark(k.held, pod) {
		return nil
	}
	defer k.release(pod)

	var (
		stops      []chan struct{}
		unrecorded bool
	)
	for _, c := range reply.GetContainers() {
		if i := slices.IndexFunc(records, func(r journal.Record) bool { return strings.HasPrefix(c.GetId(), r.Container) }); i >= 0 {
			stops = append(stops, k.resume(ctx, c.GetId(), records[i]))
		} else {
			unrecorded = unrecorded || k.mayHaveBroken(c)
		}
	}
	if unrecorded && !k.mark(k.refused, pod) {
		k.opts.Log.Warn("refused a StopPodSandbox once, so that kubelet stops the pod gracefully again", zap.String("podID", pod))
		return status.Error(codes.Aborted, "criguard has just restarted, and may have broken this pod's graceful stop; stop its containers first, or try again")
	}
	return await(ctx, stops)
}

// mayHaveBroken reports whether kubelet may have been stopping a container with
// no record of it: in a hook, in a call that never arrived, or on a disk that failed.
func (k *Keeper) mayHaveBroken(c *runtimeapi.Container) bool {
	grace := index.Grace(c.GetAnnotations())
	return !k.opts.Seamless && grace > 0 && c.GetCreatedAt() < k.started.UnixNano() && time.Since(k.started) < min(grace+doubtMargin, maxDoubt)
}

// mark reports whether the pod was in the set already.
func (k *Keeper) mark(set map[string]bool, pod string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	was := set[pod]
	set[pod] = true
	return was
}

func (k *Keeper) release(pod string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.held, pod)
}

// resume sends the broken call again with what is left of its timeout, as
// containerd has dropped its timer. Neither runtime signals the container twice.
func (k *Keeper) resume(ctx context.Context, id string, record journal.Record) chan struct{} {
	k.mu.Lock()
	defer k.mu.Unlock()
	if over := k.resumed[id]; over != nil {
		return over
	}
	over := make(chan struct{})
	k.resumed[id] = over
	k.opts.Log.Warn("holding a StopPodSandbox for a container whose stop an earlier criguard broke",
		zap.String("containerID", id), zap.Duration("graceLeft", record.Time.Until()))
	k.background.Go(ctx, func(ctx context.Context) {
		defer func() {
			k.mu.Lock()
			defer k.mu.Unlock()
			delete(k.resumed, id)
			close(over)
		}()
		ctx, cancel := context.WithTimeout(ctx, record.Time.Until()+stopTimeout)
		defer cancel()
		for left := record.Time.Until(); left > 0 && ctx.Err() == nil; left = record.Time.Until() {
			_, err := k.opts.Runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: int64((left + time.Second - 1) / time.Second)})
			if err == nil || status.Code(err) == codes.NotFound {
				k.opts.Journal.Drop(record)
				return
			}
			select {
			case <-ctx.Done():
			case <-time.After(tick):
			}
		}
	})
	return over
}

// await fails just before the caller's deadline. kubelet then begins the stop again.
func await(ctx context.Context, stops []chan struct{}) error {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(callerMargin, time.Until(deadline)/10)))
		defer cancel()
	}
	for _, over := range stops {
		select {
		case <-over:
		case <-ctx.Done():
			return status.Error(codes.Aborted, "criguard: a container of the pod is still in its grace period; to end that, stop it with timeout 0")
		}
	}
	return nil
}
