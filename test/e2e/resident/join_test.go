//go:build e2e

package resident_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/node"
)

// dev returns the container's /dev, as the node sees it.
func (p pod) dev() string {
	return fmt.Sprintf("/proc/%d/root/dev", p.Init)
}

// ground describes the container's mounts and its /dev.
func (p pod) ground(t *testing.T) string {
	t.Helper()
	mounts, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", p.Init))
	files, dirErr := os.ReadDir(p.dev())
	suite.Must(t, errors.Join(err, dirErr))
	return fmt.Sprint(string(mounts), files)
}

func TestItJoinsAndLeavesWithAReload(t *testing.T) {
	guard := operate(t, "")
	p := newPod(t, guard, node.PodOptions{User: 65534, Adjust: func(c *runtimeapi.ContainerConfig) {
		security := c.GetLinux().GetSecurityContext()
		security.ReadonlyRootfs = true
		security.Capabilities = &runtimeapi.Capability{DropCapabilities: []string{"ALL"}}
	}})
	nodeMounts, err := os.ReadFile("/proc/self/mountinfo")
	suite.Must(t, err)
	before := p.ground(t)
	p.want(t, false, "true")
	for range 2 {
		guard.Reload(t, resident)
		p.runner(t)
		if after := p.ground(t); after != before {
			t.Errorf("the container had\n%s\nand has\n%s", before, after)
		}
		guard.Reload(t, "")
		p.want(t, false, "true")
		p.wantNoRunner(t)
	}
	if now, _ := os.ReadFile("/proc/self/mountinfo"); !bytes.Equal(now, nodeMounts) {
		t.Error("the node's mounts have changed")
	}
}

func TestItsProgram(t *testing.T) {
	guard := operate(t, resident)
	// Most nodes have /run so.
	copies := guard.Socket + ".runner"
	suite.Must(t, errors.Join(os.MkdirAll(copies, 0o700), syscall.Mount("tmpfs", copies, "tmpfs", syscall.MS_NOEXEC|syscall.MS_NOSUID|syscall.MS_NODEV, "size=16m")))
	p := newPod(t, guard, node.PodOptions{Adjust: func(c *runtimeapi.ContainerConfig) {
		c.GetLinux().GetSecurityContext().Capabilities = &runtimeapi.Capability{AddCapabilities: []string{"SYS_PTRACE"}}
	}})
	p.want(t, true, "f=/proc/$PPID/exe; [ -e $f ] && ! (: >>$f) && ! chmod 777 $f && ! touch $f")
	// A probe may look for an app by a word in its name.
	if seen := p.want(t, true, "cat /proc/$PPID/cmdline /proc/$PPID/comm"); seen != "criguard\x00criguard\n" {
		t.Errorf("it shows as %q", seen)
	}
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.runner(t)))
	for _, fd := range fds {
		if file, _ := os.Readlink(fd); !strings.HasPrefix(file, "pipe:") && file != "/dev/null" && file != "" {
			t.Errorf("the runner holds %s", file)
		}
	}

	// Somebody tidies /run.
	suite.Must(t, errors.Join(syscall.Unmount(copies, syscall.MNT_DETACH), os.RemoveAll(copies)))
	newPod(t, guard, node.PodOptions{}).runner(t)
	p.runner(t)
}

func TestAPodsOwnFilesAreLeftAlone(t *testing.T) {
	guard := operate(t, resident)
	tests := map[string]func(*testing.T){}
	for name, script := range map[string]string{
		"a link":      "ln -s /shared/target /dev/criguard",
		"a FIFO":      "mkfifo /dev/criguard",
		"a file":      "echo mine >/dev/criguard",
		"a directory": "mkdir /dev/criguard",
	} {
		tests[name] = func(t *testing.T) {
			t.Helper()
			p := newPod(t, guard, node.PodOptions{})
			if r := suite.Exec(t.Context(), suite.Node.Direct, p.ID, 0, "sh", "-c", script); !r.Passed() {
				t.Fatal(r)
			}
			before := p.ground(t)
			p.want(t, false, "[ ! -e /shared/target ]")
			if after := p.ground(t); after != before {
				t.Errorf("the container had\n%s\nand has\n%s", before, after)
			}
		}
	}
	tests["a full /dev"] = func(t *testing.T) {
		t.Helper()
		p := newPod(t, guard, node.PodOptions{})
		if err := os.WriteFile(p.dev()+"/full", make([]byte, 65<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("got %v", err)
		}
		p.runner(t)
	}
	suite.Together(t, tests)
}

func TestACrashDuringTheStartIsCleanedUp(t *testing.T) {
	suite.NeedDaemon(t)
	guard := operate(t, resident)
	p := newPod(t, guard, node.PodOptions{Slow: true})
	before := p.ground(t)
	suite.Must(t, p.DelayExecs(suite.Timeout()))
	go p.exec(t, "true")
	awaitGround := func(changed bool) {
		t.Helper()
		suite.Eventually(t, waitTimeout, func() error {
			if now := p.ground(t); strings.Contains(now, " /dev/criguard ro,") != changed || !changed && now != before {
				return fmt.Errorf("the container has\n%s", now)
			}
			return nil
		})
	}
	awaitGround(true)
	guard.Reload(t, "")
	guard.Process.Stop(syscall.SIGKILL)
	awaitGround(true)
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	awaitGround(false)
}

// The last release created containers with the runner of its day mounted.
func TestAContainerWithTheOldMount(t *testing.T) {
	guard := operate(t, resident)
	old := filepath.Join(guard.Socket+".runner", "v1-0123456789abcdef")
	suite.Must(t, errors.Join(os.MkdirAll(filepath.Dir(old), 0o700), os.WriteFile(old, []byte("#!/bin/sh\n: >/shared/ran"), 0o111)))
	opts := node.PodOptions{Adjust: func(c *runtimeapi.ContainerConfig) {
		c.Mounts = append(c.Mounts, &runtimeapi.Mount{HostPath: old, ContainerPath: "/dev/criguard-runner", Readonly: true})
	}}
	for range 2 {
		newPod(t, guard, opts).want(t, true, "[ -f /dev/criguard-runner ] && [ ! -e /shared/ran ]")
	}
}

func TestItLeavesWhenAStopBegins(t *testing.T) {
	// On SIGTERM, PID 1 waits for all other processes.
	const app = `trap 'while set -- /proc/[0-9]*; [ $# -gt 1 ]; do :; done; exit' TERM; while :; do /bin/sleep 0.1; done`
	p := newPod(t, operate(t, resident), node.PodOptions{Script: app})
	p.runner(t)
	_, err := p.guard.StopContainer(suite.Context(t, 5*time.Second), &runtimeapi.StopContainerRequest{ContainerId: p.ID, Timeout: 300})
	suite.Must(t, err)
}

func TestAHungProbeIsSeenThroughAfterACrash(t *testing.T) {
	suite.NeedDaemon(t)
	guard := operate(t, resident)
	p := newPod(t, guard, node.PodOptions{})
	go suite.Exec(t.Context(), guard.Client, p.ID, int64(2*suite.Timeout().Seconds()), "sh", "-c", "/bin/sleep 300 | cat; : >/shared/next")
	suite.AwaitRunning(t, p.Container, "/bin/sleep 300", 1)
	time.Sleep(suite.Timeout() / 2)
	guard.Process.Stop(syscall.SIGKILL)
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	p.wantNoRunner(t)
	suite.WantLeft(t, p.Container, 0)
	suite.WantZombies(t, p.Container, 0)
	if _, err := os.Stat(p.Shared + "/next"); err == nil {
		t.Error("the probe has run its next statement")
	}
}
