package resume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/shim/internal/stops"
)

// runtime has one pod, whose container "app" ignores its stop signal.
type runtime struct {
	runtimeapi.RuntimeServiceClient
	created time.Time
	listErr error

	mu sync.Mutex
	// stops has the timeout of each StopContainer. The first fails if failsOnce is set.
	stops     []int64
	failsOnce bool
	exited    bool
}

func (r *runtime) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listErr != nil || r.exited {
		return nil, r.listErr
	}
	return &runtimeapi.ListContainersResponse{Containers: []*runtimeapi.Container{{
		Id: "app", PodSandboxId: "pod", CreatedAt: r.created.UnixNano(), Annotations: map[string]string{"io.kubernetes.pod.terminationGracePeriod": "30"},
	}}}, nil
}

func (r *runtime) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest, _ ...grpc.CallOption) (*runtimeapi.StopContainerResponse, error) {
	r.mu.Lock()
	r.stops = append(r.stops, request.GetTimeout())
	fails := r.failsOnce && len(r.stops) == 1
	r.mu.Unlock()
	if fails || !clock.Sleep(ctx, cri.Grace(request)) {
		return nil, status.Error(codes.Unavailable, "the runtime is away")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.exited = true
	return &runtimeapi.StopContainerResponse{}, nil
}

// start returns the resumer of a new criguard. If left is not zero, the last one had a stop in flight with that much grace left.
func start(t *testing.T, r *runtime, left time.Duration, seamless bool) *Resumer {
	t.Helper()
	dir := t.TempDir()
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if left > 0 {
		name := fmt.Sprintf("stop,_%.8s,1,1,1,%d,_app,0,_,0,0,false", boot, proc.Now().Add(left))
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	if err != nil {
		t.Fatal(err)
	}
	records := journal.New(journal.Options{Dir: dir, Problem: func(error) {}, Log: zap.NewNop()})
	records.FollowStops(t.Context())
	r.created = time.Now().Add(-time.Hour)
	resumer := New(Options{Runtime: r, Journal: records, Seamless: seamless, Log: zap.NewNop()})
	t.Cleanup(func() { resumer.Shutdown(t.Context()) })
	return resumer
}

// stopPod returns the answer to kubelet's StopPodSandbox, and how many seconds that took.
func stopPod(t *testing.T, resumer *Resumer) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), cri.RequestTimeout)
	defer cancel()
	began := time.Now()
	reply := resumer.StopPodSandbox(ctx, &stops.Stop{ID: "pod"}, func(context.Context, []byte) proxy.Reply { return proxy.Reply{} })
	return fmt.Sprint(status.Code(reply.Err), " after ", int(time.Since(began).Seconds()))
}

func TestEndingsOfAStopPodSandbox(t *testing.T) {
	for name, test := range map[string]struct {
		runtime  *runtime
		left     time.Duration
		seamless bool
		// later is how long after criguard's start the call comes.
		later   time.Duration
		answers []string
		stops   []int64
	}{
		"a stop broke":                {runtime: &runtime{}, left: 20 * time.Second, answers: []string{"OK after 20"}, stops: []int64{20}},
		"its grace outlasts the call": {runtime: &runtime{}, left: 200 * time.Second, answers: []string{"Aborted after 119", "OK after 81"}, stops: []int64{200}},
		"the runtime fails once":      {runtime: &runtime{failsOnce: true}, left: 20 * time.Second, answers: []string{"OK after 21"}, stops: []int64{20, 20}},
		"the runtime does not list":   {runtime: &runtime{listErr: errors.New("away")}, left: time.Minute, answers: []string{"Unavailable after 0"}},
		"the container has exited":    {runtime: &runtime{exited: true}, left: time.Minute, answers: []string{"OK after 0"}},
		"a stop may have broken":      {runtime: &runtime{}, answers: []string{"Aborted after 0", "OK after 0"}},
		"that would be over by now":   {runtime: &runtime{}, later: time.Minute, answers: []string{"OK after 0"}},
		"an upgrade broke nothing":    {runtime: &runtime{}, seamless: true, answers: []string{"OK after 0"}},
	} {
		t.Run(name, func(t *testing.T) {
			// A record's time is by the machine's clock, which hardly moves in a bubble.
			synctest.Test(t, func(t *testing.T) {
				resumer := start(t, test.runtime, test.left, test.seamless)
				time.Sleep(test.later)
				for _, want := range test.answers {
					if got := stopPod(t, resumer); got != want {
						t.Errorf("want %s, got %s", want, got)
					}
				}
				if !slices.Equal(test.runtime.stops, test.stops) {
					t.Errorf("want stops with the timeouts %v, got %v", test.stops, test.runtime.stops)
				}
			})
		})
	}
}

func TestAnOperatorsCallIsNotHeld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		resumer := start(t, &runtime{}, time.Minute, false)
		kubelet := make(chan string)
		go func() { kubelet <- stopPod(t, resumer) }()
		time.Sleep(time.Second)
		if got := stopPod(t, resumer) + ", " + <-kubelet; got != "OK after 0, OK after 60" {
			t.Error(got)
		}
	})
}

func TestAStopDoesNotWaitForItsRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// Nothing runs this journal, so its disk never takes the record.
		resumer, began := start(t, &runtime{}, 0, true), time.Now()
		raw, err := proto.Marshal(&runtimeapi.StopContainerRequest{ContainerId: "app", Timeout: 30})
		reply := stops.NewTable(nil).Handler(stops.OfContainer, resumer.StopContainer)(t.Context(), raw, func(context.Context, []byte) proxy.Reply { return proxy.Reply{} })
		if err := errors.Join(err, reply.Err); err != nil || time.Since(began) > 0 {
			t.Errorf("got %v after %s", err, time.Since(began))
		}
	})
}
