package proctree

import (
	"errors"
	"strings"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/proc"
)

// Table is the live processes of a container at one moment.
type Table struct {
	Processes []proc.Process

	byPID  map[int]proc.Process
	kernel kernel
	pipes  map[int][]string
}

// kernel is what a Table reads only when it must: an app may hold very many
// descriptors.
type kernel interface {
	Read(pid int) (proc.Process, error)
	Files(pid int) ([]string, error)
	Outputs(pid int) []string
}

type procFS struct{}

func (procFS) Read(pid int) (proc.Process, error) { return proc.Read(pid) }
func (procFS) Files(pid int) ([]string, error)    { return proc.Files(pid) }
func (procFS) Outputs(pid int) []string           { return proc.Outputs(pid) }

// ReadTable costs in proportion to the group's processes, not the node's.
func ReadTable(group cgroup.Group) (*Table, error) {
	pids, err := group.PIDs()
	if err != nil {
		return nil, err
	}
	processes, err := proc.ReadAll(pids)
	if err != nil {
		return nil, err
	}
	return newTable(processes, procFS{}), nil
}

func newTable(processes []proc.Process, k kernel) *Table {
	t := &Table{byPID: make(map[int]proc.Process, len(processes)), kernel: k, pipes: map[int][]string{}}
	for _, p := range processes {
		if !p.Exited {
			t.Processes = append(t.Processes, p)
			t.byPID[p.PID] = p
		}
	}
	return t
}

// Has reports whether pid is one of the table's processes.
func (t *Table) Has(pid int) bool {
	_, ok := t.byPID[pid]
	return ok
}

// pipesOf returns the pipes that a process holds, at either end.
func (t *Table) pipesOf(pid int) ([]string, error) {
	if pipes, ok := t.pipes[pid]; ok {
		return pipes, nil
	}
	files, err := t.kernel.Files(pid)
	if unlessGone(err) != nil {
		return nil, err
	}
	var pipes []string
	for _, f := range files {
		if strings.HasPrefix(f, "pipe:[") {
			pipes = append(pipes, f)
		}
	}
	t.pipes[pid] = pipes
	return pipes, nil
}

func unlessGone(err error) error {
	if errors.Is(err, proc.ErrGone) {
		return nil
	}
	return err
}
