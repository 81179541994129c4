//go:build e2e

// Package harness_test checks that the throwaway node leaves nothing behind.
package harness_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// envStay makes this binary run a node for that long, instead of the tests.
const envStay = "HARNESS_TEST_STAY"

func TestMain(m *testing.M) {
	stay, err := time.ParseDuration(os.Getenv(envStay))
	if err != nil {
		os.Exit(m.Run())
	}
	status, err := node.Main(node.Options{FirstRuntimeOnly: true}, func(n *node.Node) int {
		// A frozen container is the hardest thing to be rid of.
		c, err := n.RunPod(context.Background(), node.PodOptions{})
		if err == nil {
			err = c.Freeze(true)
		}
		if err != nil {
			fmt.Println(err)
			return 1
		}
		fmt.Println("up", c.ID)
		time.Sleep(stay)
		return 0
	})
	if err != nil {
		fmt.Println(err)
	}
	os.Exit(status)
}

// start returns a run whose node is up, and its container's id.
func start(t *testing.T, stay string) (*exec.Cmd, string) {
	t.Helper()
	cmd := exec.CommandContext(suite.Context(t, 5*time.Minute), "/proc/self/exe")
	cmd.Env = append(os.Environ(), envStay+"="+stay)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdout, err := cmd.StdoutPipe()
	suite.Must(t, err)
	suite.Must(t, cmd.Start())
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	id, ok := strings.CutPrefix(strings.TrimSpace(line), "up ")
	if !ok {
		_ = cmd.Wait()
		if strings.Contains(line, node.ErrUnavailable.Error()) {
			suite.Missing(t, "node", line)
		}
		t.Fatalf("the node did not come up: %s", line)
	}
	return cmd, id
}

// cgroupsOf returns the node's cgroups, found by way of its container.
func cgroupsOf(t *testing.T, id string) []string {
	t.Helper()
	processes := node.Processes(id)
	if len(processes) == 0 {
		t.Fatal("the container cannot be seen")
	}
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", processes[0].PID))
	suite.Must(t, err)
	_, rest, _ := strings.Cut(string(data), node.CgroupPrefix)
	suffix, _, _ := strings.Cut(rest, "/")
	v1, _ := filepath.Glob("/sys/fs/cgroup/*/" + node.CgroupPrefix + suffix)
	v2, _ := filepath.Glob("/sys/fs/cgroup/" + node.CgroupPrefix + suffix)
	if len(v1)+len(v2) == 0 {
		t.Fatalf("the container is outside the node's cgroups:\n%s", data)
	}
	return slices.Concat(v1, v2)
}

// machine describes what a node could leave changed.
func machine(t *testing.T) string {
	t.Helper()
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	suite.Must(t, err)
	state := string(mounts)
	for _, pattern := range []string{"/run/containerd*", "/var/lib/containerd*", "/opt/containerd*", node.Dir, "/sys/fs/cgroup/pods", "/sys/fs/cgroup/*/pods"} {
		paths, _ := filepath.Glob(pattern)
		state += strings.Join(paths, "\n")
	}
	return state
}

func wantGone(t *testing.T, id string, cgroups []string) {
	t.Helper()
	if left := node.Processes(id); len(left) > 0 {
		t.Errorf("processes left: %v", left)
	}
	// A cgroup can be removed only when it is empty, so this covers every process.
	for _, group := range cgroups {
		if _, err := os.Stat(group); err == nil {
			t.Errorf("cgroup left: %s", group)
		}
	}
}

func TestCtrlC(t *testing.T) {
	before := machine(t)
	cmd, id := start(t, "1m")
	cgroups := cgroupsOf(t, id)
	suite.Must(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGINT))
	_ = cmd.Wait()
	if code := cmd.ProcessState.ExitCode(); code != 130 {
		t.Errorf("want exit 130, got %d", code)
	}
	wantGone(t, id, cgroups)
	if after := machine(t); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
}

func TestNextRunSweepsAfterAHardKill(t *testing.T) {
	killed, id := start(t, "1m")
	cgroups := cgroupsOf(t, id)
	suite.Must(t, killed.Process.Kill())
	_ = killed.Wait()

	next, nextID := start(t, "2s")
	nextCgroups := cgroupsOf(t, nextID)
	suite.Must(t, next.Wait())
	wantGone(t, id, cgroups)
	wantGone(t, nextID, nextCgroups)
}
