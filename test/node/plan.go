package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// The runtimes that a node can run.
const (
	// Containerd is the pinned containerd that make builds.
	Containerd = "containerd"
	// Containerd22 is the pinned containerd 2.2. It runs only when asked for.
	Containerd22 = "containerd-2.2"
	// SystemContainerd is the containerd on PATH.
	SystemContainerd = "system-containerd"
	// Plugin is containerd-criguard. It runs only when asked for.
	Plugin = "plugin"
	// CRIO is the crio on PATH.
	CRIO = "crio"
)

// ErrUnavailable means that this machine lacks something that a node needs.
var ErrUnavailable = errors.New("no node can run here")

// plan is what the host stage passes to the later ones.
type plan struct {
	Runtime string
	// Daemon is the runtime's binary and OCI the OCI runtime's.
	Daemon, OCI string
	Tools       string
	Cgroup      string
}

// findTools returns the directory with the pinned programs, and builds criguard
// into it unless the environment names one that is complete.
func findTools(ctx context.Context) (string, error) {
	if dir := os.Getenv(envTools); dir != "" {
		return filepath.Abs(dir)
	}
	out, err := exec.CommandContext(ctx, "go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("find the repository: %w", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(out)))
	dir := filepath.Join(root, ".tools", "bin")
	for _, name := range []string{"containerd", "containerd-shim-runc-v2", "runc", "crictl", "bridge"} {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return "", fmt.Errorf("%w: %s is not built; run make tools", ErrUnavailable, name)
		}
	}
	race, cgo := "-race=false", "CGO_ENABLED=0"
	if os.Getenv(envRace) != "" {
		race, cgo = "-race", "CGO_ENABLED=1"
	}
	build := exec.CommandContext(ctx, "go", "build", race, "-o", dir, "./cmd/criguard")
	build.Dir, build.Env = root, append(os.Environ(), cgo)
	if strings.Contains(os.Getenv(envRuntimes), Plugin) {
		build.Args = append(build.Args, "./cmd/containerd-criguard")
	}
	// The runner must be static, so it never has the race detector.
	runner := exec.CommandContext(ctx, "go", "build", "-o", dir, "./cmd/criguard-runner")
	runner.Dir, runner.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	for _, cmd := range []*exec.Cmd{build, runner} {
		if out, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("build criguard: %w\n%s", err, out)
		}
	}
	return dir, nil
}

// findPlans returns a plan for each runtime that is asked for, or by default
// for each that is installed.
func findPlans(tools string) ([]plan, error) {
	for _, hidden := range privateDirectories {
		if strings.HasPrefix(tools, hidden+"/") {
			return nil, fmt.Errorf("%w: the node hides %s, so it cannot run programs from %s", ErrUnavailable, hidden, tools)
		}
	}
	oci, err := lookPath(tools, cmp.Or(os.Getenv(envOCI), "runc"))
	if err != nil {
		return nil, err
	}
	known := []string{Containerd, SystemContainerd, CRIO}
	asked := strings.FieldsFunc(os.Getenv(envRuntimes), func(r rune) bool { return r == ',' || r == ' ' })
	names := asked
	if len(asked) == 0 {
		names = known
	}
	known = append(known, Containerd22, Plugin)

	var plans []plan
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("%s names %q: want some of %s", envRuntimes, name, strings.Join(known, ", "))
		}
		daemon, err := findDaemon(tools, name)
		if err == nil {
			plans = append(plans, plan{Runtime: name, Daemon: daemon, OCI: oci, Tools: tools})
		} else if len(asked) > 0 {
			return nil, fmt.Errorf("%s names %s: %w", envRuntimes, name, err)
		}
	}
	return plans, nil
}

func findDaemon(tools, runtime string) (string, error) {
	switch runtime {
	case Containerd:
		return filepath.Join(tools, "containerd"), nil
	case Containerd22:
		daemon, err := exec.LookPath(filepath.Join(tools, Containerd22, "containerd"))
		if err != nil {
			return "", fmt.Errorf("%w; run make %s", err, Containerd22)
		}
		return daemon, nil
	case Plugin:
		return filepath.Join(tools, "containerd-criguard"), nil
	case SystemContainerd:
		return exec.LookPath("containerd")
	default:
		_, conmonErr := exec.LookPath("conmon")
		_, pinnsErr := exec.LookPath("pinns")
		daemon, err := exec.LookPath("crio")
		return daemon, errors.Join(err, conmonErr, pinnsErr)
	}
}

// lookPath prefers the pinned programs to those on PATH.
func lookPath(tools, name string) (string, error) {
	if path, err := exec.LookPath(filepath.Join(tools, name)); err == nil {
		return path, nil
	}
	return exec.LookPath(name)
}
