package stuckshim

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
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
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// stateTimeout is how long containerd waits for a shim's state.
const stateTimeout = 2 * time.Second

// node is a containerd with one pod, and that pod's shim. A container's id is its name.
type node struct {
	runtimeapi.RuntimeServiceClient
	h     *Handler
	began time.Time

	mu         sync.Mutex
	containers map[string]*container
	// stuck is set while the shim answers nothing. With answersState it still answers that one request.
	stuck, answersState bool
	// onlyPings is set if it answers nothing else, even while it is not stuck.
	onlyPings bool
	// blamed is set if the containers fail their probes only because of the shim. killHangs is set if runc kill does.
	blamed, killHangs bool
	// starved is set while its silence is not its own.
	starved bool
	// blocks has a stop wait for the shim, as on containerd 1.6, where later releases fail it.
	blocks                      bool
	findErr, signalErr, killErr error
	// events are what has happened to the containers and the shim.
	events []string
	pings  int
}

type container struct {
	mode config.Mode
	// obeys is set if it exits on its stop signal.
	obeys bool
	// dead is set once its processes are, and exited once the runtime knows.
	dead, exited bool
}

// onNode runs a test in a bubble, with a stuck shim and containers in mode enforce that ignore their signal.
func onNode(t *testing.T, names string, test func(*node)) {
	t.Helper()
	n := &node{began: time.Now(), stuck: true, containers: map[string]*container{}}
	for name := range strings.FieldsSeq(names) {
		n.containers[name] = &container{mode: config.Enforce}
	}
	n.h = New(Options{
		Runtime: n, Index: index.New(n, nil), BlamedForShim: func(*index.Container) bool { return n.is(&n.blamed) },
		Event: func(index.Pod, string, string, string) {}, Log: zap.NewNop(),
		FindShim: func(string, *index.Container) (Shim, error) { return n, n.findErr },
		Mode: func(c *index.Container) (mode config.Mode) {
			n.locked(func() { mode = n.containers[c.Name].mode })
			return mode
		},
	})
	var running sync.WaitGroup
	running.Go(func() { n.h.Run(t.Context()) })
	t.Cleanup(running.Wait)
	test(n)
}

func (n *node) locked(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

func (n *node) is(flag *bool) (value bool) {
	n.locked(func() { value = *flag })
	return value
}

// after changes the node that much later.
func (n *node) after(d time.Duration, change func()) {
	time.AfterFunc(d, func() { n.locked(change) })
}

func (n *node) note(event string) {
	n.events = append(n.events, fmt.Sprintf("%s at %d", event, int(time.Since(n.began).Seconds())))
}

// until reports false if ctx ends, or timeout passes, before the condition holds.
func (n *node) until(ctx context.Context, timeout time.Duration, condition func() bool) (holds bool) {
	for began := time.Now(); ; {
		if n.locked(func() { holds = condition() }); holds || ctx.Err() != nil || time.Since(began) >= timeout {
			return holds
		}
		select {
		case <-ctx.Done():
		case <-time.After(50 * time.Millisecond):
		}
	}
}

const forever = 1000 * time.Hour

func (n *node) answers() bool { return !n.stuck }

func (n *node) PID() int { return 7 }

func (n *node) Ping(ctx context.Context) {
	n.locked(func() { n.pings++ })
	n.until(ctx, forever, n.answers)
}

func (n *node) CouldAnswer(context.Context) bool { return !n.is(&n.starved) }

func (n *node) IgnoresState(ctx context.Context) bool {
	return !n.until(ctx, stateTimeout, func() bool { return !n.stuck && !n.onlyPings || n.answersState })
}

func (n *node) AnswersFor(context.Context, *index.Container) bool { return !n.is(&n.killHangs) }

func (n *node) Exited(c *index.Container) bool { return n.is(&n.containers[c.ID].dead) }

func (n *node) Signal(_ context.Context, c *index.Container) error {
	if n.signalErr == nil {
		n.locked(func() { n.signal("criguard", c.ID) })
	}
	return n.signalErr
}

func (n *node) signal(who, id string) {
	n.note(who + " signals " + id)
	n.containers[id].dead = n.containers[id].dead || n.containers[id].obeys
}

func (n *node) KillContainer(_ context.Context, c *index.Container) error {
	n.locked(func() { n.kill("criguard", c.ID) })
	return nil
}

func (n *node) kill(who, id string) {
	if c := n.containers[id]; !c.dead {
		n.note(who + " kills " + id)
		c.dead = true
	}
}

func (n *node) Kill(context.Context, []string) error {
	n.locked(func() {
		if n.note("criguard kills the shim"); n.killErr != nil {
			return
		}
		n.stuck = false
		for id, c := range n.containers {
			n.kill("the shim's end", id)
			c.exited = true
		}
	})
	return n.killErr
}

func (n *node) ListPodSandbox(context.Context, *runtimeapi.ListPodSandboxRequest, ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	return &runtimeapi.ListPodSandboxResponse{Items: []*runtimeapi.PodSandbox{{Id: "pod", Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "shop", Name: "web"}}}}, nil
}

func (n *node) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	reply := &runtimeapi.ListContainersResponse{}
	n.locked(func() {
		for _, id := range slices.Sorted(maps.Keys(n.containers)) {
			c := &runtimeapi.Container{Id: id, Metadata: &runtimeapi.ContainerMetadata{Name: id}, State: runtimeapi.ContainerState_CONTAINER_RUNNING}
			if n.containers[id].exited {
				c.State = runtimeapi.ContainerState_CONTAINER_EXITED
			}
			reply.Containers = append(reply.Containers, c)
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
	err := proto.Unmarshal(raw, &r)
	id := r.GetContainerId()
	c := n.containers[id]
	if err == nil {
		err = n.reachShim(ctx)
	}
	if err != nil || n.is(&c.exited) {
		return proxy.Reply{Err: err}
	}
	if r.GetTimeout() > 0 && n.is(&n.killHangs) {
		n.until(ctx, forever, func() bool { return false })
	} else if r.GetTimeout() > 0 {
		n.locked(func() { n.signal("containerd", id) })
		n.until(ctx, cri.Grace(&r), func() bool { return c.dead && !n.stuck })
	}
	if !n.until(ctx, forever, n.answers) || ctx.Err() != nil {
		return proxy.Reply{Err: status.FromContextError(ctx.Err()).Err()}
	}
	n.locked(func() { n.kill("containerd", id); c.exited = true })
	return proxy.Reply{}
}

// stop sends a StopContainer as kubelet does, and notes its reply.
func (n *node) stop(ctx context.Context, id string, seconds int64) {
	r := &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: seconds}
	ctx, cancel := context.WithTimeout(ctx, cri.Grace(r)+cri.RequestTimeout)
	defer cancel()
	raw, _ := proto.Marshal(r)
	reply := n.h.StopContainer(ctx, raw, n.forwardStop)
	n.locked(func() { n.note(id + " gets " + status.Code(reply.Err).String()) })
}

func (n *node) stopPod(ctx context.Context) {
	raw, _ := proto.Marshal(&runtimeapi.StopPodSandboxRequest{PodSandboxId: "pod"})
	reply := n.h.StopPodSandbox(ctx, raw, func(ctx context.Context, _ []byte) proxy.Reply { return proxy.Reply{Err: n.reachShim(ctx)} })
	n.locked(func() { n.note("the pod gets " + status.Code(reply.Err).String()) })
}

// want lets a minute pass, in which nothing more must happen. Events of one second may come in any order.
func (n *node) want(t *testing.T, events string) {
	t.Helper()
	time.Sleep(time.Minute)
	synctest.Wait()
	n.locked(func() {
		if !slices.Equal(slices.Sorted(slices.Values(n.events)), slices.Sorted(strings.SplitSeq(events, ", "))) {
			t.Errorf("want %s\n got %s", events, strings.Join(n.events, ", "))
		}
		n.events = nil
	})
}

// wantReport checks why the shim is reported as spared, and the acts in the status.
func (n *node) wantReport(t *testing.T, spared, acts string) {
	t.Helper()
	s := n.h.Status()
	var got []string
	for _, a := range s.Latest {
		got = append(got, fmt.Sprint(a.Mode, ":", a.Action))
	}
	if strings.Join(got, " ") != acts || (spared != "") != (len(s.Unresponsive) == 1) || spared != "" && !strings.Contains(s.Unresponsive[0].Spared, spared) {
		t.Errorf("want %q and the acts %q, got %+v and %q", spared, acts, s.Unresponsive, got)
	}
}
