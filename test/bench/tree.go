package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// cgroupRoot is the node's own subtree.
	cgroupRoot = "/sys/fs/cgroup"
	treeName   = "/simulated"
	// joinScript moves to the groups first, so that they are charged for the sleep's start.
	joinScript = `for group; do echo $$ >"$group/cgroup.procs" || exit; done; exec sleep ` + forever
)

// tree stands in for containers: real cgroups, named as a runtime names them,
// each with one sleeping process.
type tree struct {
	ids      []string
	sleepers crowd
	// cpu is in nanoseconds, by id. It stands still while the process sleeps.
	cpu map[string]uint64
	// directories are those that were made, parents first.
	directories []string
}

func unifiedCgroups() bool {
	_, err := os.Stat(filepath.Join(cgroupRoot, "cgroup.controllers"))
	return err == nil
}

// groupsAt returns the directories of a path in the hierarchies that count usage. CPU's is first.
func groupsAt(path string) []string {
	if unifiedCgroups() {
		return []string{filepath.Join(cgroupRoot, path)}
	}
	return []string{filepath.Join(cgroupRoot, "cpuacct", path), filepath.Join(cgroupRoot, "memory", path), filepath.Join(cgroupRoot, "pids", path)}
}

func fakeID(name string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
}

func cgroupPath(id string) string {
	return filepath.Join(treeName, id)
}

func growTree(ctx context.Context, n int) (*tree, error) {
	t := &tree{cpu: map[string]uint64{}}
	if err := t.grow(ctx, n); err != nil {
		return nil, errors.Join(err, t.remove())
	}
	return t, nil
}

func (t *tree) grow(ctx context.Context, n int) (err error) {
	if err := t.makeGroup(treeName); err != nil {
		return err
	}
	if unifiedCgroups() {
		if err := os.WriteFile(filepath.Join(cgroupRoot, treeName, "cgroup.subtree_control"), []byte("+cpu +memory +pids"), 0); err != nil {
			return err
		}
	}
	for i := range n {
		t.ids = append(t.ids, fakeID(podName(i)))
		if err := t.makeGroup(cgroupPath(t.ids[i])); err != nil {
			return err
		}
	}
	if t.sleepers, err = startCrowd(ctx, n, func(i int) []string {
		return append([]string{"sh", "-c", joinScript, "sh"}, groupsAt(cgroupPath(t.ids[i]))...)
	}); err != nil {
		return err
	}
	for _, id := range t.ids {
		if t.cpu[id], err = readCPU(groupsAt(cgroupPath(id))[0]); err != nil {
			return err
		}
	}
	return nil
}

func (t *tree) makeGroup(path string) error {
	for _, directory := range groupsAt(path) {
		if err := os.Mkdir(directory, 0o755); err != nil {
			return err
		}
		t.directories = append(t.directories, directory)
	}
	return nil
}

// readCPU does without criguard's code, which is what it is there to check.
func readCPU(group string) (uint64, error) {
	file, prefix, unit := "cpuacct.usage", "", time.Nanosecond
	if unifiedCgroups() {
		file, prefix, unit = "cpu.stat", "usage_usec ", time.Microsecond
	}
	data, err := os.ReadFile(filepath.Join(group, file))
	if err != nil {
		return 0, err
	}
	first, _, _ := strings.Cut(string(data), "\n")
	n, err := strconv.ParseUint(strings.TrimPrefix(first, prefix), 10, 64)
	return n * uint64(unit), err
}

// check fails unless the stats hold the CPU time of that container's own cgroup.
func (t *tree) check(s *runtimeapi.ContainerStats) error {
	id := s.GetAttributes().GetId()
	if got, want := s.GetCpu().GetUsageCoreNanoSeconds().GetValue(), t.cpu[id]; got != want {
		return fmt.Errorf("container %s has used %d ns by the reply, and %d ns by its cgroup", id, got, want)
	}
	return nil
}

func (t *tree) remove() error {
	t.sleepers.end()
	var err error
	for _, directory := range slices.Backward(t.directories) {
		err = errors.Join(err, os.Remove(directory))
	}
	return err
}
