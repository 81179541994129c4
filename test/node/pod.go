package node

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Namespace is the Kubernetes namespace of the pods that RunPod makes.
const Namespace = "test"

// PIDMode says which PID namespace a container is in.
type PIDMode int

const (
	// OwnPIDs is Kubernetes' default.
	OwnPIDs PIDMode = iota
	// PodPIDs is shareProcessNamespace.
	PodPIDs
	// HostPIDs is hostPID.
	HostPIDs
)

func (m PIDMode) option() *runtimeapi.NamespaceOption {
	modes := map[PIDMode]runtimeapi.NamespaceMode{
		OwnPIDs:  runtimeapi.NamespaceMode_CONTAINER,
		PodPIDs:  runtimeapi.NamespaceMode_POD,
		HostPIDs: runtimeapi.NamespaceMode_NODE,
	}
	// The node's network is private already, and using it spares the CNI calls.
	return &runtimeapi.NamespaceOption{Pid: modes[m], Network: runtimeapi.NamespaceMode_NODE}
}

// PodOptions describe a pod with one container. The zero value is a container
// whose PID 1 sleeps and never reaps.
type PodOptions struct {
	// Script is what the container runs, with sh -c.
	Script string
	PIDs   PIDMode
	TTY    bool
	// Slow allows [Container.DelayExecs].
	Slow      bool
	Resources *runtimeapi.LinuxContainerResources
	// Namespace and Container are [Namespace] and [ContainerName] unless set.
	Namespace, Container string
	// Labels are the pod's and the container's, and Annotations the container's.
	Labels, Annotations map[string]string
	// Mounts are paths of the node that the container has too, read-only.
	Mounts []string
	// User is the container's user id.
	User int64
	// Adjust changes the container's config last, if it is set.
	Adjust func(*runtimeapi.ContainerConfig)
	// AdjustPod does so for the sandbox's.
	AdjustPod func(*runtimeapi.PodSandboxConfig)
	// Handler is the pod's runtime handler, as a RuntimeClass names it.
	Handler string
}

// RunPod starts a pod and its container on the runtime's own socket.
func (n *Node) RunPod(ctx context.Context, opts PodOptions) (*Container, error) {
	uid := strings.ToLower(rand.Text()[:10])
	c := &Container{node: n, PodName: "pod-" + uid, Shared: filepath.Join(Dir, "shared", uid)}
	if err := os.MkdirAll(c.Shared, 0o777); err != nil {
		return nil, err
	}
	pod := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: c.PodName, Namespace: cmp.Or(opts.Namespace, Namespace), Uid: uid},
		Labels:       opts.Labels,
		LogDirectory: c.Shared,
		Linux: &runtimeapi.LinuxPodSandboxConfig{
			CgroupParent:    "/pods/" + uid,
			SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: opts.PIDs.option()},
		},
	}
	if Systemd() {
		pod.Linux.CgroupParent = "/pods.slice/pods-" + uid + ".slice"
	}
	if opts.AdjustPod != nil {
		opts.AdjustPod(pod)
	}
	request := &runtimeapi.RunPodSandboxRequest{Config: pod, RuntimeHandler: opts.Handler}
	if opts.Slow {
		request.RuntimeHandler = slowHandler
	}
	sandbox, err := n.Direct.RunPodSandbox(ctx, request)
	if err != nil {
		return nil, fmt.Errorf("run a pod: %w", err)
	}
	c.PodID = sandbox.GetPodSandboxId()
	if err := c.start(ctx, pod, opts); err != nil {
		return nil, errors.Join(err, c.Remove(ctx))
	}
	return c, nil
}

// RemovePods removes every pod on the node.
func (n *Node) RemovePods(ctx context.Context) error {
	pods, err := n.Direct.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	for _, pod := range pods.GetItems() {
		err = errors.Join(err, n.removePod(ctx, pod.GetId()))
	}
	return err
}

func (n *Node) removePod(ctx context.Context, id string) error {
	// Stopping a pod under CRI-O gives its containers a grace period first.
	containers, err := n.Direct.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{PodSandboxId: id}})
	for _, c := range containers.GetContainers() {
		_, stopErr := n.Direct.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: c.GetId()})
		err = errors.Join(err, stopErr)
	}
	_, stopErr := n.Direct.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	if status.Code(stopErr) == codes.NotFound {
		return err
	}
	_, removeErr := n.Direct.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id})
	return errors.Join(err, stopErr, removeErr)
}
