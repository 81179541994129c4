package relist

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/shim/internal/proxy"
)

const forever = 24 * time.Hour

// fakeRuntime has one container in each pod, both with the same id.
type fakeRuntime struct {
	runtimeapi.RuntimeServiceClient
	guard  *Guard
	handle proxy.Handler

	mu sync.Mutex
	// delays holds how long the status of each takes.
	delays map[string]time.Duration
	// open counts the forwarded calls in flight.
	open int
}

func (f *fakeRuntime) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fakeRuntime) await(ctx context.Context, id string) error {
	var delay time.Duration
	f.locked(func() { delay = f.delays[id] })
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (f *fakeRuntime) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	reply := &runtimeapi.ListContainersResponse{}
	f.locked(func() {
		for id := range f.delays {
			reply.Containers = append(reply.Containers, &runtimeapi.Container{Id: id, PodSandboxId: id})
		}
	})
	return reply, nil
}

func (f *fakeRuntime) ListPodSandbox(context.Context, *runtimeapi.ListPodSandboxRequest, ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	reply := &runtimeapi.ListPodSandboxResponse{}
	f.locked(func() {
		for id := range f.delays {
			reply.Items = append(reply.Items, &runtimeapi.PodSandbox{Id: id})
		}
	})
	return reply, nil
}

func (f *fakeRuntime) ContainerStatus(ctx context.Context, r *runtimeapi.ContainerStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	return &runtimeapi.ContainerStatusResponse{}, f.await(ctx, r.GetContainerId())
}

func (f *fakeRuntime) PodSandboxStatus(ctx context.Context, r *runtimeapi.PodSandboxStatusRequest, _ ...grpc.CallOption) (*runtimeapi.PodSandboxStatusResponse, error) {
	return &runtimeapi.PodSandboxStatusResponse{}, f.await(ctx, r.GetPodSandboxId())
}

// want makes a call with kubelet's deadline.
func (f *fakeRuntime) want(t *testing.T, r *runtimeapi.ContainerStatusRequest, code codes.Code, took time.Duration) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), cri.RequestTimeout)
	defer cancel()
	raw, _ := proto.Marshal(r)
	began := time.Now()
	reply := f.handle(ctx, raw, f.forward(r.GetContainerId()))
	if status.Code(reply.Err) != code || time.Since(began) != took || (code == codes.OK) != (string(reply.Body()) == "theirs") {
		t.Errorf("%v: want %s after %s, got %v after %s", r, code, took, reply, time.Since(began))
	}
	synctest.Wait()
}

func (f *fakeRuntime) forward(id string) proxy.Forward {
	return func(ctx context.Context, _ []byte) proxy.Reply {
		f.locked(func() { f.open++ })
		defer f.locked(func() { f.open-- })
		if err := f.await(ctx, id); err != nil {
			return proxy.Reply{Err: err}
		}
		return proxy.Reply{Messages: []proxy.Message{{[]byte("theirs")}}}
	}
}

func (f *fakeRuntime) wantOpen(t *testing.T, n int) {
	t.Helper()
	synctest.Wait()
	f.locked(func() {
		if hung := f.guard.Status().Hung; f.open != n || len(hung) != n {
			t.Errorf("want %d calls open, got %d, and %v", n, f.open, hung)
		}
	})
}

func about(id string) *runtimeapi.ContainerStatusRequest {
	return &runtimeapi.ContainerStatusRequest{ContainerId: id}
}

// forBothMethods runs a test in a bubble, where the status of "a" and "b" takes as long as given.
func forBothMethods(t *testing.T, a, b time.Duration, test func(*testing.T, *fakeRuntime)) {
	t.Helper()
	for _, pod := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			f := &fakeRuntime{delays: map[string]time.Duration{"a": a, "b": b}}
			f.guard = New(f, zap.NewNop())
			if f.handle = f.guard.ContainerStatus; pod {
				f.handle = f.guard.PodSandboxStatus
			}
			go f.guard.Run(t.Context())
			test(t, f)
		})
	}
}

func TestOneStatusHangs(t *testing.T) {
	forBothMethods(t, forever, 0, func(t *testing.T, f *fakeRuntime) {
		t.Helper()
		f.want(t, about("a"), codes.Unavailable, budget)
		f.want(t, about("a"), codes.Unavailable, 0)
		f.want(t, about("b"), codes.OK, 0)
		f.wantOpen(t, 1)

		// The runtime is asked again once kubelet's own call would have ended.
		time.Sleep(cri.RequestTimeout - budget)
		f.wantOpen(t, 0)
		f.want(t, about("a"), codes.Unavailable, budget)
		f.locked(func() { f.delays["a"] = 0 })
		time.Sleep(cri.RequestTimeout)
		f.want(t, about("a"), codes.OK, 0)
		if failed := f.guard.Status().Failed; failed != 3 {
			t.Errorf("%d calls counted as failed", failed)
		}
	})
}

func TestAStatusThatIsAlwaysSlowGetsThrough(t *testing.T) {
	const slow = 20 * time.Second
	forBothMethods(t, slow, 0, func(t *testing.T, f *fakeRuntime) {
		t.Helper()
		f.want(t, about("a"), codes.Unavailable, budget)
		time.Sleep(slow)
		f.want(t, about("a"), codes.OK, slow)
		f.want(t, about("a"), codes.OK, slow)

		f.locked(func() { f.delays["a"] = forever })
		f.want(t, about("a"), codes.Unavailable, 2*slow)
		time.Sleep(cri.RequestTimeout)
		f.want(t, about("a"), codes.Unavailable, budget)
	})
}

func TestARuntimeThatIsSlowForAllIsWaitedFor(t *testing.T) {
	forBothMethods(t, 30500*time.Millisecond, 2*time.Second, func(t *testing.T, f *fakeRuntime) {
		t.Helper()
		f.want(t, about("a"), codes.OK, 30500*time.Millisecond)
	})
}

func TestAVerboseCallIsOnlyForwarded(t *testing.T) {
	forBothMethods(t, forever, 0, func(t *testing.T, f *fakeRuntime) {
		t.Helper()
		f.want(t, &runtimeapi.ContainerStatusRequest{ContainerId: "a", Verbose: true}, codes.DeadlineExceeded, cri.RequestTimeout)
		f.wantOpen(t, 0)
	})
}

func TestACallerThatLeavesEndsItsCall(t *testing.T) {
	forBothMethods(t, forever, 0, func(t *testing.T, f *fakeRuntime) {
		t.Helper()
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		raw, _ := proto.Marshal(about("a"))
		if reply := f.handle(ctx, raw, f.forward("a")); status.Code(reply.Err) != codes.Canceled {
			t.Errorf("got %v", reply)
		}
		f.wantOpen(t, 0)
	})
}
