package containerd

import (
	"context"
	"encoding/json"
	"fmt"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"

	"github.com/criguard/criguard/runtime/index"
)

// CgroupsPath returns that of a container's OCI spec, whether or not the container
// runs. A sandbox's id stands for its pause container. It asks no shim, and fails
// unless the shim is runc's: under another, the cgroup holds a VM or a sandbox.
func (i *Inspector) CgroupsPath(ctx context.Context, id string) (string, error) {
	record, err := i.containers.Get(inNamespace(ctx), &containersapi.GetContainerRequest{ID: id})
	if err != nil {
		return "", fmt.Errorf("get the container: %w", err)
	}
	if name := record.GetContainer().GetRuntime().GetName(); !index.IsRuncShim(name) {
		return "", fmt.Errorf("the container's shim is %s", name)
	}
	var spec struct {
		Linux struct {
			CgroupsPath string `json:"cgroupsPath"`
		} `json:"linux"`
	}
	err = json.Unmarshal(record.GetContainer().GetSpec().GetValue(), &spec)
	return spec.Linux.CgroupsPath, err
}

// CheckSignal has the OCI runtime send a container the signal 0, which does nothing.
// It fails as a stop signal would: with NotFound if runc has lost the container.
func (i *Inspector) CheckSignal(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(inNamespace(ctx), stateTimeout)
	defer cancel()
	_, err := i.tasks.Kill(ctx, &tasksapi.KillRequest{ContainerID: id})
	return err
}
