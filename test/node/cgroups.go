package node

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// CgroupPrefix begins the name of a node's cgroup, at the top of each hierarchy.
const CgroupPrefix = "criguard-node-"

// cgroupTree is a node's cgroup in every hierarchy.
type cgroupTree struct {
	name        string
	hierarchies []*mountinfo.Info
	// lock tells other runs that the tree is in use.
	lock *os.File
}

func hierarchies() ([]*mountinfo.Info, error) {
	all, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	all = slices.DeleteFunc(all, func(m *mountinfo.Info) bool { return !strings.HasPrefix(m.Mountpoint, "/sys/fs/cgroup") })
	if err == nil && len(all) == 0 {
		err = fmt.Errorf("%w: no cgroups under /sys/fs/cgroup", ErrUnavailable)
	}
	return all, err
}

func newCgroupTree() (*cgroupTree, error) {
	all, err := hierarchies()
	if err != nil {
		return nil, err
	}
	// No other run may sweep while this tree is made but not yet locked.
	top, err := lockDirectory(all[0].Mountpoint, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	sweep(all)

	t := &cgroupTree{name: CgroupPrefix + strings.ToLower(rand.Text()[:8]), hierarchies: all}
	for _, h := range all {
		if err := t.create(h); err != nil {
			return nil, errors.Join(fmt.Errorf("%w: create its cgroup: %w", ErrUnavailable, err), t.remove())
		}
	}
	if t.lock, err = lockDirectory(t.directory(all[0]), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, t.remove())
	}
	return t, nil
}

// sweep removes the trees of runs that were killed too hard to do so.
func sweep(all []*mountinfo.Info) {
	directories, _ := filepath.Glob(filepath.Join(all[0].Mountpoint, CgroupPrefix+"*"))
	for _, directory := range directories {
		if lock, err := lockDirectory(directory, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			stale := cgroupTree{name: filepath.Base(directory), hierarchies: all, lock: lock}
			_ = stale.remove()
		}
	}
}

func lockDirectory(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), how); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (t *cgroupTree) directory(h *mountinfo.Info) string {
	return filepath.Join(h.Mountpoint, t.name)
}

func (t *cgroupTree) create(h *mountinfo.Info) error {
	if err := os.Mkdir(t.directory(h), 0o755); err != nil {
		return err
	}
	if !slices.Contains(strings.Split(h.VFSOptions, ","), "cpuset") {
		return nil
	}
	// A v1 cpuset takes no process until it has CPUs and memory.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(h.Mountpoint, file))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(t.directory(h), file), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// groups returns every cgroup of the tree, children first.
func (t *cgroupTree) groups() []string {
	var groups []string
	for _, h := range t.hierarchies {
		_ = filepath.WalkDir(t.directory(h), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				groups = append(groups, path)
			}
			return nil
		})
	}
	slices.Reverse(groups)
	return groups
}

// thaw lets frozen processes die, which under cgroup v1 they otherwise cannot.
func (t *cgroupTree) thaw() {
	for _, group := range t.groups() {
		_ = writeExisting(filepath.Join(group, "freezer.state"), "THAWED")
	}
}

func (t *cgroupTree) remove() error {
	if t.lock != nil {
		defer t.lock.Close()
	}
	var err error
	for deadline := time.Now().Add(Scale(20 * time.Second)); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		t.thaw()
		err = nil
		for _, group := range t.groups() {
			// Without a PID namespace nothing else has ended the node's processes.
			_ = writeExisting(filepath.Join(group, "cgroup.kill"), "1")
			err = errors.Join(err, os.Remove(group))
		}
		if err == nil {
			return nil
		}
	}
	return fmt.Errorf("remove the node's cgroups: %w", err)
}

func (t *cgroupTree) join() error {
	for _, h := range t.hierarchies {
		if err := moveSelf(t.directory(h)); err != nil {
			return err
		}
	}
	return nil
}

// becomeRoot makes the tree the calling thread's whole cgroup namespace, as
// kind does, so that no path that a runtime or kubelet chooses lies outside it.
func (t *cgroupTree) becomeRoot() error {
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("create a cgroup namespace: %w", err)
	}
	for _, h := range t.hierarchies {
		var options []string
		if h.FSType == "cgroup" {
			options = slices.DeleteFunc(strings.Split(h.VFSOptions, ","), func(o string) bool {
				return o == "rw" || strings.HasPrefix(o, "release_agent=")
			})
		}
		if err := unix.Unmount(h.Mountpoint, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", h.Mountpoint, err)
		}
		if err := mount(h.FSType, h.Mountpoint, h.FSType, 0, strings.Join(options, ",")); err != nil {
			return err
		}
		if h.FSType == "cgroup2" {
			if err := delegate(h.Mountpoint); err != nil {
				return err
			}
		}
	}
	return nil
}

// delegate hands a v2 group's controllers to its children, which it may do
// only once it has no process of its own.
func delegate(root string) error {
	leaf := filepath.Join(root, "init")
	if err := errors.Join(os.Mkdir(leaf, 0o755), moveSelf(leaf)); err != nil {
		return err
	}
	controllers, err := os.ReadFile(filepath.Join(root, "cgroup.controllers"))
	for controller := range strings.FieldsSeq(string(controllers)) {
		err = errors.Join(err, writeExisting(filepath.Join(root, "cgroup.subtree_control"), "+"+controller))
	}
	return err
}

func moveSelf(group string) error {
	return writeExisting(filepath.Join(group, "cgroup.procs"), strconv.Itoa(os.Getpid()))
}

func writeExisting(path, value string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
