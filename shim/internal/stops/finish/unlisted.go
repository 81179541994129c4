package finish

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/stops"
)

// When a shim dies, containerd 2.0 to 2.3.4 list its containers as exited and leave them
// running. kubelet would start a second copy of the app beside the first. This file ends
// such a container when it is stopped or replaced. If the runtime cannot be asked about
// one, the call goes on as it would without criguard.

const (
	podUIDLabel = "io.kubernetes.pod.uid"
	// exitPoll is how often an unlisted container is looked at during its grace period.
	exitPoll = 100 * time.Millisecond
)

// unlisted is a container that has processes, though the runtime lists it as exited.
type unlisted struct {
	*index.Container
	grace time.Duration
}

// CreateContainer is a [proxy.Handler] that holds a container back until the one that it replaces has ended.
func (f *Finisher) CreateContainer(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var request runtimeapi.CreateContainerRequest
	if proto.Unmarshal(raw, &request) != nil || request.GetConfig().GetMetadata().GetAttempt() == 0 {
		return forward(ctx, raw)
	}
	// The old one may be in an earlier sandbox of the pod.
	filter := &runtimeapi.ContainerFilter{PodSandboxId: request.GetPodSandboxId()}
	if uid := request.GetConfig().GetLabels()[podUIDLabel]; uid != "" {
		filter = &runtimeapi.ContainerFilter{LabelSelector: map[string]string{podUIDLabel: uid}}
	}
	name := request.GetConfig().GetMetadata().GetName()
	replaced := slices.DeleteFunc(f.findUnlisted(ctx, filter), func(u unlisted) bool { return u.Name != name })
	if err := f.end(ctx, replaced); err != nil {
		return proxy.Reply{Err: err}
	}
	return forward(ctx, raw)
}

// endUnlistedContainer follows a StopContainer that the runtime says is done.
func (f *Finisher) endUnlistedContainer(ctx context.Context, stop *stops.Stop) error {
	found := f.findUnlisted(ctx, &runtimeapi.ContainerFilter{Id: stop.ID})
	for i := range found {
		found[i].grace = stop.Grace()
	}
	return f.end(ctx, found)
}

// endUnlistedPod ends the pause container last, as the others may be in its PID namespace.
func (f *Finisher) endUnlistedPod(ctx context.Context, podID string) error {
	if !f.opts.Node.IsContainerd() {
		return nil
	}
	found := f.findUnlisted(ctx, &runtimeapi.ContainerFilter{PodSandboxId: podID})
	if err := f.end(ctx, found); err != nil {
		return err
	}
	pause, ready, err := f.sandbox(ctx, podID)
	if ready || err != nil {
		return nil //nolint:nilerr // the runtime will say what is wrong
	}
	remains := f.opts.Node.Remains(ctx, pause)
	spared := slices.ContainsFunc(found, func(u unlisted) bool { return f.opts.Control.Mode(u.Container) != config.Enforce })
	if remains == nil || spared {
		return nil
	}
	return f.end(ctx, []unlisted{{Container: remains}})
}

func (f *Finisher) findUnlisted(ctx context.Context, filter *runtimeapi.ContainerFilter) []unlisted {
	if !f.opts.Node.IsContainerd() {
		return nil
	}
	filter.State = &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_EXITED}
	exited, _ := f.containers(ctx, filter)
	var found []unlisted
	for _, listed := range exited {
		c := f.opts.Node.Remains(ctx, *memberOf(index.Pod{}, listed.GetPodSandboxId(), listed))
		if c == nil {
			continue
		}
		if pause, _, err := f.sandbox(ctx, c.PodID); err == nil {
			c.Pod = pause.Pod
			found = append(found, unlisted{Container: c, grace: index.Grace(listed.GetAnnotations())})
		}
	}
	return found
}

// end returns once the containers have ended, or nothing more can be done about them.
func (f *Finisher) end(ctx context.Context, containers []unlisted) error {
	var ends []<-chan struct{}
	for _, u := range containers {
		switch f.opts.Control.Mode(u.Container) {
		case config.Enforce:
			ends = append(ends, f.beginEnd(ctx, u))
		case config.Audit:
			f.record(Kind{config.Audit, u.firstAction(), Unlisted}, u.Pod, u.Container, 0)
		case config.Off:
		}
	}
	return stops.AwaitGrace(ctx, ends, "a container that the runtime lists as exited still runs, and is in its grace period")
}

func (u unlisted) firstAction() Action {
	if u.grace > 0 {
		return Signal
	}
	return KillContainer
}

// beginEnd ends a container in the background, once however many calls wait for that.
func (f *Finisher) beginEnd(ctx context.Context, u unlisted) <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	if ended := f.ending[u.ID]; ended != nil {
		return ended
	}
	ended := make(chan struct{})
	if _, killed := f.stalls[u.ID]; killed {
		close(ended)
		return ended
	}
	f.ending[u.ID] = ended
	f.background.Go(ctx, func(ctx context.Context) {
		defer func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			delete(f.ending, u.ID)
			close(ended)
		}()
		if err := f.stopUnlisted(ctx, u); err != nil {
			f.opts.Log.Error("cannot end a container that the runtime lists as exited", zap.String("containerID", u.ID), zap.Error(err))
		}
	})
	return ended
}

func (f *Finisher) stopUnlisted(ctx context.Context, u unlisted) error {
	goesOn := func() bool {
		return f.opts.Node.Alive(u.Container) && f.opts.Control.Mode(u.Container) == config.Enforce
	}
	if u.grace > 0 && goesOn() {
		if err := f.act(ctx, Kind{config.Enforce, Signal, Unlisted}, u.Container, 0); err != nil {
			return err
		}
		for began := time.Now(); time.Since(began) < u.grace && goesOn(); {
			if !clock.Sleep(ctx, exitPoll) {
				return ctx.Err()
			}
		}
	}
	if !goesOn() {
		return nil
	}
	if err := f.act(ctx, Kind{config.Enforce, KillContainer, Unlisted}, u.Container, 0); err != nil {
		return err
	}
	// What outlives SIGKILL runs none of its own code again, so its successor may start.
	if f.opts.Node.Alive(u.Container) {
		f.reportStall(u.Container, f.opts.Node.Obstacle(u.Container))
	}
	return nil
}
