package proc

import (
	"fmt"
	"os"

	"github.com/prometheus/procfs"
)

// Census returns every process of the node by pid, zombies included.
func Census() (map[int]Process, error) {
	listed, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	pids := make([]int, len(listed))
	for i, p := range listed {
		pids[i] = p.PID
	}
	all, err := ReadAll(pids)
	byPID := make(map[int]Process, len(all))
	for _, p := range all {
		byPID[p.PID] = p
	}
	return byPID, err
}

// SamePIDs reports whether two processes are known to share a PID namespace.
func SamePIDs(a, b int) bool {
	nsA, errA := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", a))
	nsB, errB := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", b))
	return errA == nil && errB == nil && nsA == nsB
}
