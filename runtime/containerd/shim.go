package containerd

import (
	"path"
	"slices"

	"github.com/criguard/criguard/runtime/proc"
)

// shim is a [proctree.SharedMonitor]: one shim serves all of a pod's containers
// and execs.
type shim struct {
	call *call
	exec *exec
}

func (s *shim) OtherLeaders() []int {
	s.call.watcher.mu.Lock()
	defer s.call.watcher.mu.Unlock()
	var pids []int
	for _, x := range s.call.container.execs {
		// An exec that has exited may have had the same pid as ours.
		if x != s.exec && x.pid != 0 && (x.runs() || x.pid != s.exec.pid) {
			pids = append(pids, x.pid)
		}
	}
	return pids
}

// OpenOutputs reads the shim's descriptors. It copies each output pipe to a
// FIFO that is named for the exec, and closes that when the pipe has no writer.
func (s *shim) OpenOutputs() int {
	files, err := proc.Files(s.call.target.Host.Monitor)
	if err != nil {
		return 0
	}
	open := func(x *exec) int {
		n := 0
		for _, name := range []string{x.id + "-stdout", x.id + "-stderr"} {
			if slices.ContainsFunc(files, func(file string) bool { return path.Base(file) == name }) {
				n++
			}
		}
		return n
	}

	s.call.watcher.mu.Lock()
	defer s.call.watcher.mu.Unlock()
	for _, x := range s.call.container.execs {
		// What a later exec has left behind looks just like what ours has.
		if x.added.After(s.exec.added) && !x.runs() && open(x) > 0 {
			return 0
		}
	}
	return open(s.exec)
}
