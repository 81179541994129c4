//go:build e2e

package doctor_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// waitTimeout is a little over doctor's own limit.
const waitTimeout = 25 * time.Second

type finding struct {
	Check, Level, Pod, Message, Fix string
}

type report struct {
	Findings []finding
}

// run returns what a command prints, and its exit status.
func run(t *testing.T, command ...string) (stdout, stderr string, exit int) {
	t.Helper()
	var out, errOut bytes.Buffer
	cmd := exec.CommandContext(suite.Context(t, waitTimeout), command[0], command[1:]...)
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		suite.Must(t, err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func doctor(t *testing.T, flags ...string) report {
	t.Helper()
	return doctorUnder(t, nil, flags...)
}

// doctorUnder also checks what holds of every report: the exit status, and a fix for all that needs one.
func doctorUnder(t *testing.T, wrapper []string, flags ...string) report {
	t.Helper()
	// An empty file stands in for the machine's, unless flags name another.
	command := []string{suite.Node.Criguard(), "doctor", "-o", "json", "--config", file(t, "")}
	out, stderr, exit := run(t, slices.Concat(wrapper, command, flags)...)
	var r report
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		t.Fatalf("%v: exit %d: %s%s", err, exit, out, stderr)
	}
	want := 0
	for _, f := range r.Findings {
		if f.Level == "failure" {
			want = 1
		}
		if (f.Level == "failure" || f.Level == "warning") && f.Fix == "" {
			t.Errorf("no fix for %+v", f)
		}
	}
	if exit != want {
		t.Errorf("exit %d, want %d, after:\n%s", exit, want, out)
	}
	return r
}

func (r report) of(check string) []finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f finding) bool { return f.Check != check })
}

// want fails the test unless a check has a finding at level with text in its
// message. One that is ok must be its only one.
func (r report) want(t *testing.T, check, level, text string) {
	t.Helper()
	found := r.of(check)
	if level == "ok" && len(found) > 1 || !slices.ContainsFunc(found, func(f finding) bool { return f.Level == level && strings.Contains(f.Message, text) }) {
		t.Errorf("want %s to be %s with %q, got %+v", check, level, text, found)
	}
}

// wantUnchecked fails the test unless each check says that it could not tell, and gives no all-clear.
func (r report) wantUnchecked(t *testing.T, checks ...string) {
	t.Helper()
	for _, check := range checks {
		if r.want(t, check, "skipped", ""); slices.ContainsFunc(r.of(check), func(f finding) bool { return f.Level == "ok" }) {
			t.Errorf("%s gives an all-clear: %+v", check, r.of(check))
		}
	}
}

// about returns the level and message of a check's findings for a pod.
func (r report) about(check string, c *node.Container) string {
	var text string
	for _, f := range r.of(check) {
		if f.Pod == node.Namespace+"/"+c.PodName {
			text += f.Level + ": " + f.Message
		}
	}
	return text
}

func file(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file.yaml")
	suite.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// kubeletFile returns the flag for a kubelet with that endpoint, the node's cgroup driver, and more settings.
func kubeletFile(t *testing.T, endpoint, more string) string {
	t.Helper()
	if !strings.Contains(more, "cgroupDriver") {
		more += "\ncgroupDriver: " + driver(node.Systemd())
	}
	return "--kubelet-config=" + file(t, fmt.Sprintf("kind: KubeletConfiguration\ncontainerRuntimeEndpoint: %s\n%s\n", endpoint, more))
}

func driver(systemd bool) string {
	if systemd {
		return "systemd"
	}
	return "cgroupfs"
}
