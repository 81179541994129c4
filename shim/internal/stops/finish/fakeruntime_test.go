package finish

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// This file has the fake node's CRI, which behaves as containerd's does.

func (n *node) ListPodSandbox(context.Context, *runtimeapi.ListPodSandboxRequest, ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	sandbox := &runtimeapi.PodSandbox{Id: "pod", Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "shop", Name: "web"}}
	n.locked(func() {
		if n.hasExited("pod") {
			sandbox.State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		}
	})
	return &runtimeapi.ListPodSandboxResponse{Items: []*runtimeapi.PodSandbox{sandbox}}, nil
}

func (n *node) ListContainers(_ context.Context, r *runtimeapi.ListContainersRequest, _ ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	reply, filter := &runtimeapi.ListContainersResponse{}, r.GetFilter()
	n.locked(func() {
		for _, id := range slices.Sorted(maps.Keys(n.containers)) {
			c := &runtimeapi.Container{
				Id: id, PodSandboxId: "pod", Metadata: &runtimeapi.ContainerMetadata{Name: id}, State: runtimeapi.ContainerState_CONTAINER_RUNNING,
				Annotations: map[string]string{"io.kubernetes.pod.terminationGracePeriod": "200"},
			}
			if n.hasExited(id) {
				c.State = runtimeapi.ContainerState_CONTAINER_EXITED
			}
			if cmp.Or(filter.GetId(), id) == id && (filter.GetState() == nil || filter.GetState().GetState() == c.GetState()) {
				reply.Containers = append(reply.Containers, c)
			}
		}
	})
	return reply, nil
}

func (n *node) ContainerStatus(_ context.Context, r *runtimeapi.ContainerStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	id := r.GetContainerId()
	return &runtimeapi.ContainerStatusResponse{
		Status: &runtimeapi.ContainerStatus{Id: id, Metadata: &runtimeapi.ContainerMetadata{Name: id}, State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		Info:   map[string]string{"info": `{"sandboxID": "pod", "pid": -1}`},
	}, nil
}

// reachShim is how every stop of containerd's begins.
func (n *node) reachShim(ctx context.Context) error {
	timeout := stateTimeout
	if n.blocks {
		timeout = forever
	}
	if !n.until(ctx, timeout, func() bool { return !n.stuck && !n.onlyPings }) {
		return status.Error(codes.DeadlineExceeded, "failed to get task")
	}
	return nil
}

func (n *node) forwardStop(ctx context.Context, raw []byte) proxy.Reply {
	var r runtimeapi.StopContainerRequest
	if err := proto.Unmarshal(raw, &r); err != nil {
		return proxy.Reply{Err: err}
	}
	return proxy.Reply{Err: n.stopContainer(ctx, r.GetContainerId(), cri.Grace(&r))}
}

func (n *node) forwardStopPod(ctx context.Context, _ []byte) proxy.Reply {
	for _, id := range append(slices.Sorted(maps.Keys(n.containers)), "pod") {
		if err := n.stopContainer(ctx, id, 0); err != nil {
			return proxy.Reply{Err: err}
		}
	}
	return proxy.Reply{}
}

func (n *node) stopContainer(ctx context.Context, id string, grace time.Duration) error {
	exited := func() bool { return n.hasExited(id) }
	if err := n.reachShim(ctx); err != nil || n.listLags || n.until(ctx, 0, exited) {
		return err
	}
	killFails := func() (err error) {
		n.locked(func() { err = n.killFails })
		return err
	}
	if status.Code(killFails()) == codes.Unknown {
		if n.triedSignal {
			n.until(ctx, grace+tick/2, exited)
		}
		return killFails()
	}
	if grace > 0 && n.is(&n.killHangs) {
		n.until(ctx, forever, func() bool { return false })
	} else if grace > 0 {
		if killFails() == nil {
			n.locked(func() { n.signal("containerd", id) })
		}
		n.until(ctx, grace, exited)
	}
	if n.until(ctx, forever, n.answers) && ctx.Err() == nil && killFails() == nil {
		n.locked(func() { n.kill("containerd", id) })
	}
	n.until(ctx, forever, exited)
	return status.FromContextError(ctx.Err()).Err()
}
