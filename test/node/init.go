package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// Name is the node's host name.
	Name = "node1"
	// Address is the node's address, on its own loopback device. kubelet
	// refuses 127.0.0.0/8.
	Address = "10.87.0.1"
	// Dir holds the node's configuration files and logs.
	Dir = "/run/node"
)

var privateDirectories = []string{"/run", "/var/lib", "/var/log"}

// machineSysctls are those that kubelet sets and that no namespace covers.
var machineSysctls = []string{
	"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops",
	"kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
}

func runInit(opts Options, p plan) (int, error) {
	// A cgroup namespace belongs to a thread, which must also start the payload.
	runtime.LockOSThread()
	all, err := hierarchies()
	if err != nil {
		return 1, err
	}
	tree := &cgroupTree{name: p.Cgroup, hierarchies: all}
	steps := []func() error{mountPrivate, tree.join, shieldMachine, configureNetwork}
	if !Systemd() {
		steps = append(steps, tree.becomeRoot)
	}
	// kubelet's mounts must reach containers. They were all made private
	// first, so none is shared with the machine.
	steps = append(steps, func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") })
	if opts.WholeGuest {
		steps = []func() error{clearDir, tree.join, configureNetwork}
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return 1, fmt.Errorf("set up the node: %w", err)
		}
	}

	cmd, err := stageCommand(context.Background(), stagePayload, p)
	if err != nil {
		return 1, err
	}
	if err := cmd.Start(); err != nil {
		return 1, err
	}
	if !Systemd() {
		// A frozen process would keep this one from exiting. The node's tree
		// is now the root of every hierarchy.
		defer (&cgroupTree{hierarchies: all}).thaw()
	}
	return reapUntil(cmd.Process.Pid)
}

func reapUntil(pid int) (int, error) {
	for {
		var status unix.WaitStatus
		reaped, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 1, err
		case reaped == pid && status.Signaled():
			return 128 + int(status.Signal()), nil
		case reaped == pid:
			return status.ExitStatus(), nil
		}
	}
}

func mountPrivate() error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if target, err := filepath.EvalSymlinks("/var/run"); err == nil && target != "/run" {
		return errors.New("/var/run is not a link to /run, so the runtime would use the machine's")
	}
	machineRun, err := os.Open("/run")
	if err != nil {
		return err
	}
	defer machineRun.Close()
	for _, directory := range privateDirectories {
		if err := mount("tmpfs", directory, "tmpfs", 0, "mode=755,size=2g"); err != nil {
			return err
		}
	}
	if !Systemd() {
		return mount("proc", "/proc", "proc", 0, "")
	}
	for _, name := range []string{"systemd", "dbus"} {
		target := filepath.Join("/run", name)
		source := fmt.Sprintf("/proc/self/fd/%d/%s", machineRun.Fd(), name)
		if err := errors.Join(os.Mkdir(target, 0o755), mount(source, target, "", unix.MS_BIND, "")); err != nil {
			return err
		}
	}
	return nil
}

// clearDir removes what an earlier node has left in a /run that is not private.
func clearDir() error {
	return errors.Join(os.RemoveAll(Dir), os.MkdirAll(filepath.Join(Dir, "tmp"), 0o755))
}

// shieldMachine puts stand-ins over what kubelet would change or read of the machine.
func shieldMachine() error {
	if err := os.MkdirAll(filepath.Join(Dir, "tmp"), 0o755); err != nil {
		return err
	}
	covers := map[string]string{"/dev/kmsg": "/dev/null"}
	for _, name := range machineSysctls {
		path := filepath.Join("/proc/sys", name)
		value, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		covers[path] = filepath.Join(Dir, strings.ReplaceAll(name, "/", "."))
		if err := errors.Join(err, os.WriteFile(covers[path], value, 0o644)); err != nil {
			return err
		}
	}
	for target, source := range covers {
		if err := mount(source, target, "", unix.MS_BIND, ""); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// Without a hugetlb cgroup, CRI-O fails on the limits that kubelet sends for huge pages.
	if err := mount("tmpfs", "/sys/kernel/mm/hugepages", "tmpfs", 0, ""); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func configureNetwork() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	set := func(device string, request uint, fill func(*unix.Ifreq) error) error {
		ifreq, err := unix.NewIfreq(device)
		if err != nil {
			return err
		}
		return errors.Join(fill(ifreq), unix.IoctlIfreq(fd, request, ifreq))
	}
	address := func(a string) func(*unix.Ifreq) error {
		return func(r *unix.Ifreq) error { return r.SetInet4Addr(netip.MustParseAddr(a).AsSlice()) }
	}
	return errors.Join(
		unix.Sethostname([]byte(Name)),
		set("lo", unix.SIOCSIFFLAGS, func(r *unix.Ifreq) error { r.SetUint16(unix.IFF_UP); return nil }),
		set("lo:node", unix.SIOCSIFADDR, address(Address)),
		set("lo:node", unix.SIOCSIFNETMASK, address("255.255.255.255")),
	)
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}
