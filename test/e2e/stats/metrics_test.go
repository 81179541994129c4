//go:build e2e

package stats_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// series are the containers' metrics, by container id and then by name.
type series map[string]map[string]*runtimeapi.Metric

func (s series) add(pods []*runtimeapi.PodSandboxMetrics) {
	for _, p := range pods {
		for _, c := range p.GetContainerMetrics() {
			s[c.GetContainerId()] = map[string]*runtimeapi.Metric{}
			for _, m := range c.GetMetrics() {
				s[c.GetContainerId()][m.GetName()] = m
			}
		}
	}
}

func listMetrics(ctx context.Context, via *node.Client) (series, error) {
	s := series{}
	reply, err := via.ListPodSandboxMetrics(ctx, &runtimeapi.ListPodSandboxMetricsRequest{})
	s.add(reply.GetPodMetrics())
	return s, err
}

func streamMetrics(ctx context.Context, via *node.Client) (series, error) {
	s := series{}
	stream, err := via.StreamPodSandboxMetrics(ctx, &runtimeapi.StreamPodSandboxMetricsRequest{})
	return s, drain(stream, err, func(r *runtimeapi.StreamPodSandboxMetricsResponse) { s.add(r.GetPodSandboxMetrics()) })
}

func TestMetricsBesideAStuckShim(t *testing.T) {
	stuck, healthy := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
	earlier := suite.Operate(t, budget())
	theirs, theirErr := listMetrics(suite.Context(t, waitTimeout), suite.Node.Direct)
	if ours, err := listMetrics(suite.Context(t, waitTimeout), earlier.Client); status.Code(err) != status.Code(theirErr) || len(ours[stuck.ID]) != len(theirs[stuck.ID]) {
		t.Fatalf("want the runtime's answer, %v, %v, got %v, %v", theirs, theirErr, ours, err)
	} else if status.Code(err) == codes.Unimplemented {
		return
	}
	// containerd 2.2 has the list, but not the stream.
	_, streamErr := streamMetrics(suite.Context(t, waitTimeout), suite.Node.Direct)
	stopShim(t, stuck)

	want := func(what string, got series, err error, sent time.Time, whole bool) {
		t.Helper()
		suite.Must(t, err)
		for _, c := range []*node.Container{stuck, healthy} {
			if m := got[c.ID]["container_memory_working_set_bytes"]; m.GetTimestamp() < sent.UnixNano() || m.GetValue().GetValue() == 0 {
				t.Errorf("%s: want a fresh working set, got %v", what, m)
			}
			if whole && len(got[c.ID]) != len(theirs[c.ID]) {
				t.Errorf("%s: got %d series of the runtime's %d", what, len(got[c.ID]), len(theirs[c.ID]))
			}
			for name, m := range got[c.ID] {
				if own := theirs[c.ID][name]; own == nil || !slices.Equal(m.GetLabelValues(), own.GetLabelValues()) || m.GetMetricType() != own.GetMetricType() {
					t.Errorf("%s: %v is no series of the runtime's, which has %v", what, m, own)
				}
			}
		}
	}
	sent := time.Now()
	got, err := listMetrics(suite.Context(t, time.Second), earlier.Client)
	want("the list", got, err, sent, true)
	later := suite.Operate(t, budget())
	got, err = streamMetrics(suite.Context(t, time.Second), later.Client)
	if status.Code(streamErr) != codes.Unimplemented {
		want("the stream, with no last answer", got, err, sent, false)
	} else if status.Code(err) != codes.Unimplemented {
		t.Errorf("want the runtime's answer to the stream, %v, got %v", streamErr, err)
	}

	if got, _ = listMetrics(suite.Context(t, time.Second), suite.Node.Direct); got[stuck.ID] != nil {
		t.Errorf("the control: want no metrics of the stuck container, got %v", got[stuck.ID])
	}
}
