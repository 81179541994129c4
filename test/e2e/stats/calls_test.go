//go:build e2e

package stats_test

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/node"
)

// answer is the entries of a reply by id. A pod's containers are entries of their own.
type answer map[string]proto.Message

func (a answer) addContainers(all ...*runtimeapi.ContainerStats) {
	for _, c := range all {
		if c != nil {
			a[c.GetAttributes().GetId()] = c
		}
	}
}

func (a answer) addPods(all ...*runtimeapi.PodSandboxStats) {
	for _, p := range all {
		if p != nil {
			a[p.GetAttributes().GetId()] = p
			a.addContainers(p.GetLinux().GetContainers()...)
			p.Linux.Containers = nil
		}
	}
}

func (a answer) container(id string) *runtimeapi.ContainerStats {
	c, _ := a[id].(*runtimeapi.ContainerStats)
	return c
}

// call is one stats request.
type call func(context.Context, *node.Client) (answer, error)

func containerStats(id string) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		reply, err := via.ContainerStats(ctx, &runtimeapi.ContainerStatsRequest{ContainerId: id})
		a.addContainers(reply.GetStats())
		return a, err
	}
}

func podStats(id string) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		reply, err := via.PodSandboxStats(ctx, &runtimeapi.PodSandboxStatsRequest{PodSandboxId: id})
		a.addPods(reply.GetStats())
		return a, err
	}
}

func listContainers(filter *runtimeapi.ContainerStatsFilter) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		reply, err := via.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{Filter: filter})
		a.addContainers(reply.GetStats()...)
		return a, err
	}
}

func listPods(filter *runtimeapi.PodSandboxStatsFilter) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		reply, err := via.ListPodSandboxStats(ctx, &runtimeapi.ListPodSandboxStatsRequest{Filter: filter})
		a.addPods(reply.GetStats()...)
		return a, err
	}
}

func streamContainers(filter *runtimeapi.ContainerStatsFilter) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		stream, err := via.StreamContainerStats(ctx, &runtimeapi.StreamContainerStatsRequest{Filter: filter})
		return a, drain(stream, err, func(r *runtimeapi.StreamContainerStatsResponse) { a.addContainers(r.GetContainerStats()...) })
	}
}

func streamPods(filter *runtimeapi.PodSandboxStatsFilter) call {
	return func(ctx context.Context, via *node.Client) (answer, error) {
		a := answer{}
		stream, err := via.StreamPodSandboxStats(ctx, &runtimeapi.StreamPodSandboxStatsRequest{Filter: filter})
		return a, drain(stream, err, func(r *runtimeapi.StreamPodSandboxStatsResponse) { a.addPods(r.GetPodSandboxStats()...) })
	}
}

func drain[T any](stream grpc.ServerStreamingClient[T], err error, add func(*T)) error {
	for err == nil {
		var reply *T
		if reply, err = stream.Recv(); err == nil {
			add(reply)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
