//go:build e2e

package stats_test

import (
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// withoutContainer answers as containerd does when it cannot get one container's metrics.
func withoutContainer(caller grpc.ServerStream, method string, c *node.Container) error {
	switch method {
	case runtimeapi.RuntimeService_ListContainerStats_FullMethodName:
		reply, err := suite.Node.Direct.ListContainerStats(caller.Context(), &runtimeapi.ListContainerStatsRequest{})
		if err != nil {
			return err
		}
		reply.Stats = slices.DeleteFunc(reply.GetStats(), func(s *runtimeapi.ContainerStats) bool { return s.GetAttributes().GetId() == c.ID })
		return caller.SendMsg(reply)
	case runtimeapi.RuntimeService_ListPodSandboxStats_FullMethodName:
		reply, err := suite.Node.Direct.ListPodSandboxStats(caller.Context(), &runtimeapi.ListPodSandboxStatsRequest{})
		if err != nil {
			return err
		}
		reply.Stats = slices.DeleteFunc(reply.GetStats(), func(s *runtimeapi.PodSandboxStats) bool { return s.GetAttributes().GetId() == c.PodID })
		return caller.SendMsg(reply)
	default:
		return status.Error(codes.Unknown, "no metrics")
	}
}

func TestTheRuntimeLeavesOutAContainer(t *testing.T) {
	omitted, other, tap := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{}), startTap(t)
	tap.omitted.Store(omitted)
	guard := suite.Operate(t, "stats: {budget: 1m}", "--runtime-endpoint", tap.socket)
	for name, send := range map[string]call{"containers": listContainers(nil), "pods": listPods(nil)} {
		a := wantWhole(t, guard.Client, name, send, omitted, other)
		if suite.OnContainerd() {
			wantLayers(t, name, a, []*node.Container{omitted})
		}
	}
	guard.WantMetrics(t, map[string]float64{"criguard_stats_gaps_filled_total": 2, `criguard_stats_answers_total{source="cgroups"}`: 0})

	guard.Run(t, "bypass", "on")
	if a, err := listContainers(nil)(suite.Context(t, waitTimeout), guard.Client); err != nil || a.container(omitted.ID) != nil {
		t.Errorf("the control: want a list without the container, got %v, %v", a, err)
	}
}
