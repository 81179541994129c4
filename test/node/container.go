package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ContainerName is the name of the container in a pod that RunPod makes.
const ContainerName = "app"

// Container is a running container, alone in its pod.
type Container struct {
	ID, PodID, PodName string
	// Shared is a directory of the node that the container has as /shared.
	Shared string
	// Init is the pid of the container's main process on the node.
	Init int

	node *Node
}

func (c *Container) start(ctx context.Context, pod *runtimeapi.PodSandboxConfig, opts PodOptions) error {
	command := []string{"sleep", forever}
	if opts.Script != "" {
		command = []string{"sh", "-c", opts.Script}
	}
	mounts := []*runtimeapi.Mount{{HostPath: c.Shared, ContainerPath: "/shared"}}
	for _, path := range opts.Mounts {
		mounts = append(mounts, &runtimeapi.Mount{HostPath: path, ContainerPath: path, Readonly: true})
	}
	request := &runtimeapi.CreateContainerRequest{
		PodSandboxId:  c.PodID,
		SandboxConfig: pod,
		Config: &runtimeapi.ContainerConfig{
			Metadata:    &runtimeapi.ContainerMetadata{Name: cmp.Or(opts.Container, ContainerName)},
			Labels:      opts.Labels,
			Annotations: opts.Annotations,
			Image:       &runtimeapi.ImageSpec{Image: Image, UserSpecifiedImage: Image},
			Command:     command,
			Tty:         opts.TTY,
			LogPath:     "container.log",
			Mounts:      mounts,
			Linux: &runtimeapi.LinuxContainerConfig{
				Resources: opts.Resources,
				SecurityContext: &runtimeapi.LinuxContainerSecurityContext{
					NamespaceOptions: opts.PIDs.option(),
					RunAsUser:        &runtimeapi.Int64Value{Value: opts.User},
				},
			},
		},
	}
	if opts.Adjust != nil {
		opts.Adjust(request.GetConfig())
	}
	via := c.node.Direct
	created, err := via.CreateContainer(ctx, request)
	if err != nil {
		return fmt.Errorf("create a container: %w", err)
	}
	c.ID = created.GetContainerId()
	if _, err := via.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: c.ID}); err != nil {
		return fmt.Errorf("start a container: %w", err)
	}
	status, err := c.node.Direct.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
	if err != nil {
		return err
	}
	var info struct {
		PID int `json:"pid"`
	}
	err = json.Unmarshal([]byte(status.GetInfo()["info"]), &info)
	c.Init = info.PID
	return err
}

// Remove removes the container's pod.
func (c *Container) Remove(ctx context.Context) error {
	return c.node.removePod(ctx, c.PodID)
}

// DelayExecs makes every later exec in a Slow pod take d longer to start.
func (c *Container) DelayExecs(d time.Duration) error {
	return os.WriteFile(filepath.Join(Dir, "delays", c.ID), []byte(strconv.FormatFloat(d.Seconds(), 'f', 3, 64)), 0o644)
}

// Freeze freezes or thaws the container's cgroup behind the runtime's back.
func (c *Container) Freeze(frozen bool) error {
	dir, v1, err := c.Cgroup("freezer")
	if err != nil {
		return err
	}
	return FreezeGroup(dir, v1, frozen)
}

// PodFreezer returns the directory in which the cgroup of the container's pod is frozen.
func (c *Container) PodFreezer() (dir string, v1 bool, err error) {
	dir, v1, err = c.Cgroup("freezer")
	return filepath.Dir(strings.TrimSuffix(dir, "/container")), v1, err
}

// FreezeGroup freezes or thaws the cgroup at dir.
func FreezeGroup(dir string, v1, frozen bool) error {
	if !v1 {
		return writeExisting(filepath.Join(dir, "cgroup.freeze"), map[bool]string{true: "1", false: "0"}[frozen])
	}
	// A process that is caught in execve keeps the group FREEZING for good, and runc waits for that to end.
	file := filepath.Join(dir, "freezer.state")
	for tries := 0; tries < 100; tries++ {
		if err := writeExisting(file, "THAWED"); err != nil || !frozen {
			return err
		}
		time.Sleep(time.Duration(tries) * time.Millisecond)
		err := writeExisting(file, "FROZEN")
		time.Sleep(10 * time.Millisecond)
		if state, _ := os.ReadFile(file); err != nil || string(state) == "FROZEN\n" {
			return err
		}
	}
	return errors.New("the container does not freeze")
}

// LimitPIDs limits the container's processes and threads, zombies included.
func (c *Container) LimitPIDs(n int) error {
	dir, _, err := c.Cgroup("pids")
	if err != nil {
		return err
	}
	// Under systemd, crun runs the processes in a subgroup of the scope, and gives the scope the limit.
	return writeExisting(filepath.Join(strings.TrimSuffix(dir, "/container"), "pids.max"), strconv.Itoa(n))
}

// Cgroup returns the container's directory for a controller.
func (c *Container) Cgroup(controller string) (dir string, v1 bool, err error) {
	cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", c.Init))
	for line := range strings.Lines(string(cgroups)) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case fields[1] == controller:
			return filepath.Join("/sys/fs/cgroup", controller, fields[2]), true, nil
		case fields[0] == "0":
			dir = filepath.Join("/sys/fs/cgroup", fields[2])
		}
	}
	return dir, false, err
}
