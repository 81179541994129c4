package shim

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/containerd"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/resident"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/proxy"
)

const (
	// runnerSuffix makes the directory of the runner's copies of criguard's socket.
	runnerSuffix = ".runner"
	// dismissTimeout is how long a checkpoint or a shutdown waits for runners to exit.
	dismissTimeout = 2 * time.Second
	// startMemory is how long a start that is due, or has failed, is remembered. kubelet tries again within 5 minutes.
	startMemory = time.Hour

	noRunner = "new containers get no resident runner"
)

// residents gives new containers their runners, and takes those out of the way.
type residents struct {
	runtime  *nodeRuntime
	control  *control
	problems *admin.Problems
	file     *resident.Copy

	mu sync.Mutex
	// created has the containers with the mount that have yet to start, and failed the pods in which one did not.
	created map[string]creation
	failed  map[string]time.Time
}

type creation struct {
	podID string
	time  time.Time
}

func newResidents(runtime *nodeRuntime, control *control, problems *admin.Problems) *residents {
	program, _ := os.Executable() // without it the copy fails, and says so
	return &residents{
		runtime: runtime, control: control, problems: problems, created: map[string]creation{}, failed: map[string]time.Time{},
		file: resident.NewCopy(filepath.Join(filepath.Dir(program), resident.ProgramName), runtime.own+runnerSuffix),
	}
}

func (r *residents) asked() bool {
	return r.control.inForce(func(s config.Settings) bool { return s.Runner == config.Resident })
}

func (r *residents) wanted(c *index.Container) bool {
	s := r.control.Settings(c)
	return r.control.State() == criguardv1.State_STATE_ACTIVE && s.Mode == config.Enforce && s.Runner == config.Resident
}

// handler returns nil unless a setting asks for runners, and the method bears on them.
func (r *residents) handler(method string) proxy.Handler {
	var handler proxy.Handler
	switch method {
	case runtimeapi.RuntimeService_CreateContainer_FullMethodName:
		handler = r.createContainer
	case runtimeapi.RuntimeService_StartContainer_FullMethodName:
		handler = r.startContainer
	}
	if handler == nil || !r.asked() {
		return nil
	}
	return handler
}

// prepare returns the file to mount, or why there is none.
func (r *residents) prepare() (file string, err error) {
	if name := r.runtime.Name(); name != containerd.RuntimeName {
		return "", errors.New("it needs containerd")
	}
	if err = kill.Supported(); err == nil {
		file, err = r.file.Path()
	}
	r.problems.Set(noRunner, err)
	return file, err
}

func (r *residents) createContainer(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var request runtimeapi.CreateContainerRequest
	if proto.Unmarshal(raw, &request) != nil || !resident.Suits(request.GetConfig()) || r.hasFailed(request.GetPodSandboxId()) {
		return forward(ctx, raw)
	}
	pod := request.GetSandboxConfig().GetMetadata()
	if !r.wanted(&index.Container{
		Name: request.GetConfig().GetMetadata().GetName(),
		Pod:  index.Pod{Namespace: pod.GetNamespace(), Name: pod.GetName(), UID: pod.GetUid(), Labels: request.GetSandboxConfig().GetLabels()},
	}) {
		return forward(ctx, raw)
	}
	file, err := r.prepare()
	if err != nil || !r.runtime.tasks.Unsandboxed(ctx, request.GetPodSandboxId()) {
		return forward(ctx, raw)
	}
	mounted, err := resident.WithMount(raw, file)
	if err != nil {
		return forward(ctx, raw)
	}
	reply := forward(ctx, mounted)
	// After these the container may exist. Any other error may be that of a policy which forbids the mount.
	if reply.Err != nil && status.Code(reply.Err) != codes.Unavailable && ctx.Err() == nil {
		return forward(ctx, raw)
	}
	var created runtimeapi.CreateContainerResponse
	if reply.Err == nil && proto.Unmarshal(reply.Body(), &created) == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.created[created.GetContainerId()] = creation{request.GetPodSandboxId(), time.Now()}
	}
	return reply
}

// startContainer has kubelet's next try go without the mount, in case that is why this one fails.
func (r *residents) startContainer(ctx context.Context, raw []byte, forward proxy.Forward) proxy.Reply {
	var request runtimeapi.StartContainerRequest
	_ = proto.Unmarshal(raw, &request) // the runtime refuses one that is malformed
	reply := forward(ctx, raw)
	r.mu.Lock()
	defer r.mu.Unlock()
	if c, mounted := r.created[request.GetContainerId()]; mounted && reply.Err != nil {
		r.failed[c.podID] = time.Now()
	}
	delete(r.created, request.GetContainerId())
	return reply
}

func (r *residents) hasFailed(podID string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.failed[podID].IsZero()
}

func (r *residents) sweep(exists func(id string) bool) {
	if r.asked() {
		r.file.Hold()
	} else {
		r.problems.Set(noRunner, nil)
	}
	r.runtime.resident.Sweep(exists, r.wanted)
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.created, func(_ string, c creation) bool { return time.Since(c.time) > startMemory })
	maps.DeleteFunc(r.failed, func(_ string, failed time.Time) bool { return time.Since(failed) > startMemory })
}

func (r *residents) shutdown(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, dismissTimeout)
	defer cancel()
	r.runtime.resident.Shutdown(ctx)
	r.file.Close()
}

func (r *residents) status() *criguardv1.ResidentRunner {
	totals := r.runtime.resident.Totals()
	s := &criguardv1.ResidentRunner{Runners: uint32(totals.Runners), Asked: totals.Asked, Ran: totals.Ran}
	if !r.asked() {
		s.NotInUse = "no setting in force asks for it"
	} else if _, err := r.prepare(); err != nil {
		s.NotInUse = err.Error()
	}
	return s
}
