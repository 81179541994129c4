package doctor

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// failingRuntime lists one container unless listing is set, and fails to describe it.
type failingRuntime struct {
	runtimeapi.RuntimeServiceClient
	listing, describing codes.Code
}

func (f failingRuntime) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	return &runtimeapi.ListContainersResponse{Containers: []*runtimeapi.Container{{Id: "a"}}}, status.Error(f.listing, "")
}

func (f failingRuntime) ContainerStatus(context.Context, *runtimeapi.ContainerStatusRequest, ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	return nil, status.Error(f.describing, "")
}

func TestRuntimeFailsHalfway(t *testing.T) {
	for want, client := range map[Level]failingRuntime{
		Failure: {listing: codes.DeadlineExceeded},
		Warning: {describing: codes.Internal},
		OK:      {describing: codes.NotFound},
	} {
		e := &exam{runtime: func() (*nodeRuntime, error) { return &nodeRuntime{client: client}, nil }}
		e.workloads = func() (*workloads, error) { return e.listWorkloads(t.Context()) }
		wantLevel(t, "containers", e.checkContainers(t.Context()), want)
	}
}
