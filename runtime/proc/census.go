package proc

import "github.com/prometheus/procfs"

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
