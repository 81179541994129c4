package health

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/shim/config"
)

// stuckRuntime has the pods "fine" and "stuck", each with a container of its name.
type stuckRuntime struct {
	runtimeapi.RuntimeServiceClient
	release    chan struct{}
	stuckCalls atomic.Int32
}

func (*stuckRuntime) ListPodSandbox(context.Context, *runtimeapi.ListPodSandboxRequest, ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	return &runtimeapi.ListPodSandboxResponse{Items: []*runtimeapi.PodSandbox{
		{Id: "fine", Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "shop", Name: "fine"}},
		{Id: "stuck", Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "shop", Name: "stuck"}},
	}}, nil
}

func (*stuckRuntime) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	return &runtimeapi.ListContainersResponse{Containers: []*runtimeapi.Container{{Id: "stuck", PodSandboxId: "stuck"}, {Id: "fine", PodSandboxId: "fine"}}}, nil
}

func (r *stuckRuntime) ContainerStats(ctx context.Context, request *runtimeapi.ContainerStatsRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatsResponse, error) {
	if request.GetContainerId() == "stuck" {
		r.stuckCalls.Add(1)
		select {
		case <-r.release:
		case <-ctx.Done():
		}
	}
	return &runtimeapi.ContainerStatsResponse{}, nil
}

func TestStuckNamesThePodWithoutStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lease = 40 * time.Second
		runtime, stall := &stuckRuntime{release: make(chan struct{})}, time.Now().Add(time.Hour)
		h := New(Options{
			Runtime:      runtime,
			Settings:     func() config.Health { return config.Health{LeaseDuration: lease} },
			Kubelet:      func() *kubelet.Settings { return &kubelet.Settings{} },
			StatsStalled: func() time.Duration { return max(time.Since(stall), 0) },
			Probes:       troubles{},
			Stops:        troubles{},
			Problem:      func(error) {},
		})
		go h.FindSilentPods(t.Context())
		after := func(d time.Duration, want string, calls int32) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if _, got := h.stuck(LeaseStatus{Terms: h.terms()}); !strings.Contains(got, want) || runtime.stuckCalls.Load() != calls {
				t.Errorf("got %q after %d calls, want %q after %d", got, runtime.stuckCalls.Load(), want, calls)
			}
		}
		after(time.Hour, "no shim", 0)
		after(lease, "no stats come from shop/stuck (1 of 1)", 1)
		after(time.Hour, "no stats come from shop/stuck (1 of 1)", 1)
		close(runtime.release)
		after(0, "the runtime gives no stats", 1)
	})
}

func TestALongNameKeepsBothEnds(t *testing.T) {
	line := naming("no stats come from ", []string{"shop/" + strings.Repeat("web", 80) + "-x7k2p"}, "")[:maxLine]
	if !strings.HasPrefix(line, "no stats come from shop/web") || !strings.HasSuffix(line, "web-x7k2p") {
		t.Errorf("got %q", line)
	}
}

// troubles are what the probes and the stops have to report.
type troubles struct {
	unprobed, stalled []string
}

func (troubles) Unstarted(time.Duration) []string  { return nil }
func (t troubles) Unprobed(time.Duration) []string { return t.unprobed }
func (troubles) Spared() []string                  { return nil }
func (t troubles) Stalled() []string               { return t.stalled }

func TestStuckBlamesTheNodeForThreePodsWithoutProbes(t *testing.T) {
	for want, found := range map[string]troubles{
		"no shim or exec start is known to be stuck": {unprobed: []string{"a/1", "a/2"}},
		"every probe errors in a/1 (1 of 3)":         {unprobed: []string{"a/1", "a/2", "a/3"}},
		"nothing can stop a/1 (1 of 1)":              {stalled: []string{"a/1"}},
	} {
		h := New(Options{Probes: found, Stops: found, StatsStalled: func() time.Duration { return 0 }})
		if _, got := h.stuck(LeaseStatus{Terms: config.Health{LeaseDuration: time.Minute}}); got != want {
			t.Errorf("want %q, got %q", want, got)
		}
	}
}
