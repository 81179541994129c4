package containerd

import (
	"context"
	"fmt"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"google.golang.org/grpc"
)

// Inspector asks containerd's own API for what CRI cannot tell while a shim is stuck.
type Inspector struct {
	containers containersapi.ContainersClient
	snapshots  snapshotsapi.SnapshotsClient
	tasks      tasksapi.TasksClient
}

// NewInspector returns an inspector of the containerd behind conn.
func NewInspector(conn grpc.ClientConnInterface) *Inspector {
	return &Inspector{containers: containersapi.NewContainersClient(conn), snapshots: snapshotsapi.NewSnapshotsClient(conn), tasks: tasksapi.NewTasksClient(conn)}
}

// WritableLayer measures that of a container, and asks no shim. The snapshotter
// may walk all of the layer's files, as it does for CRI every 10 s.
func (i *Inspector) WritableLayer(ctx context.Context, id string) (bytes, inodes uint64, err error) {
	ctx = inNamespace(ctx)
	record, err := i.containers.Get(ctx, &containersapi.GetContainerRequest{ID: id})
	if err != nil {
		return 0, 0, fmt.Errorf("get the container: %w", err)
	}
	c := record.GetContainer()
	usage, err := i.snapshots.Usage(ctx, &snapshotsapi.UsageRequest{Snapshotter: c.GetSnapshotter(), Key: c.GetSnapshotKey()})
	if err != nil {
		return 0, 0, fmt.Errorf("get the usage of its snapshot: %w", err)
	}
	return uint64(max(usage.GetSize(), 0)), uint64(max(usage.GetInodes(), 0)), nil
}
