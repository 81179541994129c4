package proc

import (
	"errors"
	"fmt"
	"io"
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
		file, linkErr := os.Readlink(link)
		if errors.Is(linkErr, os.ErrPermission) {
			return nil, fmt.Errorf("process %d: %w", pid, linkErr)
		}
		if strings.HasPrefix(file, "pipe:") {
			// The link's own mode tells how the file was opened.
			if info, err := os.Lstat(link); err == nil {
				ends = append(ends, PipeEnd{Pipe: file, FD: int(fd), Reads: info.Mode()&0o400 != 0})
			}
		}
	}
	return ends, err
}

// Pipes returns the unnamed pipes among a process's lowest limit descriptors,
// by descriptor, as "pipe:[inode]". A limit of 0 reads them all.
func Pipes(pid, limit int) (map[string]string, error) {
	return read(pid, func(procfs.Proc) (map[string]string, error) {
		dir, err := os.Open(fmt.Sprintf("/proc/%d/fd", pid))
		if err != nil {
			return nil, err
		}
		defer dir.Close()
		fds, err := dir.Readdirnames(limit)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		pipes := map[string]string{}
		for _, fd := range fds {
			// A descriptor may be closed at any time.
			if file, _ := os.Readlink(dir.Name() + "/" + fd); strings.HasPrefix(file, "pipe:") {
				pipes[fd] = file
			}
		}
		return pipes, nil
	})
}
