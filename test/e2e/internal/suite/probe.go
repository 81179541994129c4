//go:build e2e

package suite

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	// Runner is the command line of the resident runner.
	Runner = "criguard"
	// Promptly is how long after its deadline an exec must be answered.
	Promptly = 300 * time.Millisecond
	// fileClockLag is how far a file's time may be behind the real one.
	fileClockLag = 10 * time.Millisecond
	// shellStart is what criguard adds to a timeout, and so how long a shell may take to reach its first statement.
	shellStart = 50 * time.Millisecond
)

// Timeout is the timeout of the tests' probes: one second, scaled.
func Timeout() time.Duration {
	return node.Scale(time.Second)
}

// Probe is an ExecSync of a shell script.
type Probe struct {
	Script string
	// Shell is sh unless set.
	Shell string
}

// Result is what came of a probe.
type Result struct {
	Reply          *runtimeapi.ExecSyncResponse
	Err            error
	Sent, Answered time.Time
	// Started is when the script began, by its own account. Zero if it did not.
	Started time.Time
}

// Run sends the probe with [Timeout].
func (p Probe) Run(ctx context.Context, via *node.Client, c *node.Container) Result {
	mark := "started-" + rand.Text()
	p.Script = ": >/shared/" + mark + "; " + p.Script
	r := p.Repeat(ctx, via, c)
	if info, err := os.Stat(filepath.Join(c.Shared, mark)); err == nil {
		r.Started = info.ModTime()
	}
	return r
}

// Repeat sends the script alone with [Timeout], so that each call is a run of one probe.
func (p Probe) Repeat(ctx context.Context, via *node.Client, c *node.Container) Result {
	return Exec(ctx, via, c.ID, int64(Timeout().Seconds()), cmp.Or(p.Shell, "sh"), "-c", p.Script)
}

// Exec sends one ExecSync.
func Exec(ctx context.Context, via *node.Client, containerID string, timeout int64, command ...string) Result {
	r := Result{Sent: time.Now()}
	r.Reply, r.Err = via.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: containerID, Cmd: command, Timeout: timeout})
	r.Answered = time.Now()
	return r
}

func (r Result) String() string {
	took := r.Answered.Sub(r.Sent).Round(time.Millisecond)
	if r.Err != nil {
		return fmt.Sprintf("error after %s: %v", took, r.Err)
	}
	return fmt.Sprintf("exit %d after %s, stdout %q, stderr %q", r.Reply.GetExitCode(), took, r.Reply.GetStdout(), r.Reply.GetStderr())
}

// Passed reports whether the command exited 0.
func (r Result) Passed() bool {
	return r.Err == nil && r.Reply.GetExitCode() == 0
}

// WantTimeout fails the test unless the result is criguard's error with reason.
func (r Result) WantTimeout(t *testing.T, reason timeouts.Reason) *criguardv1.ExecTimeout {
	t.Helper()
	e, ok := timeouts.FromError(r.Err)
	if !ok || e.Reason() != reason {
		t.Fatalf("want a timeout with reason %s, got %s", reason, r)
	}
	return e.Detail
}

// WantOnTime fails the test unless the answer came promptly at the deadline.
func (r Result) WantOnTime(t *testing.T) {
	t.Helper()
	if r.Started.IsZero() {
		t.Fatalf("the script never began: %s", r)
	}
	late := r.Answered.Sub(r.Started) - Timeout()
	t.Logf("answered %s after the deadline", late.Round(time.Millisecond))
	// An emulated shell starts more slowly, and criguard's allowance does not grow with it.
	if earliest := shellStart - node.Scale(shellStart); late < earliest || late > node.Scale(Promptly)+fileClockLag {
		t.Errorf("answered %s after the deadline, want %s to %s", late, earliest, node.Scale(Promptly))
	}
}

// WantLeft fails the test unless the container soon has n processes besides its first.
func WantLeft(t *testing.T, c *node.Container, n int) {
	t.Helper()
	Eventually(t, time.Second, func() error {
		if left := c.Others(); len(left) != n {
			return fmt.Errorf("want %d processes left, got %v", n, left)
		}
		return nil
	})
}

// Running returns the container's processes with the given command line.
func Running(c *node.Container, command string) []node.Proc {
	var found []node.Proc
	for _, p := range node.Processes(c.ID) {
		if p.Command == command {
			found = append(found, p)
		}
	}
	return found
}

// AwaitRunning waits until the container has n processes with the given command line.
func AwaitRunning(t *testing.T, c *node.Container, command string, n int) []node.Proc {
	t.Helper()
	var found []node.Proc
	Eventually(t, 10*time.Second, func() error {
		if found = Running(c, command); len(found) != n {
			return fmt.Errorf("want %d of %q, got %v", n, command, node.Processes(c.ID))
		}
		return nil
	})
	return found
}

// WantZombies fails the test unless the container's PID 1 has n zombies to reap.
func WantZombies(t *testing.T, c *node.Container, n int) {
	t.Helper()
	if zombies := c.Zombies(); len(zombies) != n {
		t.Errorf("want %d zombies, got %v", n, zombies)
	}
}
