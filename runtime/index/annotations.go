package index

import (
	"encoding/json"
	"slices"
	"strconv"
	"time"
)

// kubelet saves these with each container, to stop it even if it has forgotten the pod.
const (
	preStopAnnotation = "io.kubernetes.container.preStopHandler"
	graceAnnotation   = "io.kubernetes.pod.terminationGracePeriod"
)

// IsPreStop reports whether command is that of the container's preStop hook.
func (c *Container) IsPreStop(command []string) bool {
	return len(c.preStop) > 0 && slices.Equal(c.preStop, command)
}

// HasSilentHook reports whether a container with the given annotations has a
// preStop hook that makes no CRI call: a sleep or an HTTP request.
func HasSilentHook(annotations map[string]string) bool {
	return annotations[preStopAnnotation] != "" && len(preStopCommand(annotations)) == 0
}

func preStopCommand(annotations map[string]string) []string {
	var handler struct {
		Exec struct {
			Command []string `json:"command"`
		} `json:"exec"`
	}
	if json.Unmarshal([]byte(annotations[preStopAnnotation]), &handler) != nil {
		return nil
	}
	return handler.Exec.Command
}

func grace(annotations map[string]string) time.Duration {
	// One that is missing comes out as zero, and one that is too long as the longest.
	seconds, _ := strconv.ParseInt(annotations[graceAnnotation], 10, 32)
	return time.Duration(seconds) * time.Second
}
