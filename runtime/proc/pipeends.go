package proc

import (
	"fmt"
	"os"
	"strings"

	"github.com/prometheus/procfs"
)

// PipeEnd is a descriptor of an unnamed pipe.
type PipeEnd struct {
	// Pipe is "pipe:[inode]", the same for both ends.
	Pipe  string
	FD    int
	Reads bool
}

// PipeEnds returns those that a process holds.
func PipeEnds(pid int) ([]PipeEnd, error) {
	fds, err := read(pid, procfs.Proc.FileDescriptors)
	var ends []PipeEnd
	for _, fd := range fds {
		// A descriptor may be closed at any time.
		link := fmt.Sprintf("/proc/%d/fd/%d", pid, fd)
		if file, _ := os.Readlink(link); strings.HasPrefix(file, "pipe:") {
			// The link's own mode tells how the file was opened.
			if info, err := os.Lstat(link); err == nil {
				ends = append(ends, PipeEnd{Pipe: file, FD: int(fd), Reads: info.Mode()&0o400 != 0})
			}
		}
	}
	return ends, err
}
