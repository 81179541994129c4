package proc

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Children returns the pids of a process's children. It may miss one that is
// being born, and finds none on a kernel without CONFIG_PROC_CHILDREN.
func Children(pid int) []int {
	// The pattern is well formed, and a thread may exit at any time.
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	var children []int
	for _, file := range files {
		data, _ := os.ReadFile(file)
		for field := range strings.FieldsSeq(string(data)) {
			if child, err := strconv.Atoi(field); err == nil {
				children = append(children, child)
			}
		}
	}
	return children
}

// SameMounts reports whether two processes are known to share a mount namespace.
func SameMounts(a, b int) bool {
	nsA, errA := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", a))
	nsB, errB := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", b))
	return errA == nil && errB == nil && nsA == nsB
}
