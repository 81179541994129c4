//go:build e2e

// Package suite is what the end-to-end tests share: the node that they run
// on, and helpers that fail a test instead of returning errors.
package suite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/criguard/criguard/test/node"
)

const (
	// envRequire lists the parts whose absence is a failure, not a skip.
	envRequire = "CRIGUARD_TEST_REQUIRE"
	envLong    = "CRIGUARD_TEST_LONG"
	// envSkipped names a file, which gets a line for each test that is skipped for want of a part.
	envSkipped = "CRIGUARD_TEST_SKIPPED"

	setupTimeout = time.Minute
)

// Node is the node that the tests run on.
var Node *node.Node

// Main runs a package's tests on a node, once for each runtime.
func Main(m *testing.M) int {
	status, err := node.Main(node.Options{}, func(n *node.Node) int {
		Node = n
		fmt.Println("node:", n.Version)
		return m.Run()
	})
	if errors.Is(err, node.ErrUnavailable) && !required("node") {
		fmt.Println("skipped:", err)
		return 0
	} else if err != nil {
		fmt.Println(err)
		return 1
	}
	return status
}

func required(part string) bool {
	return slices.Contains(strings.Fields(os.Getenv(envRequire)), part)
}

// Missing skips the test, or fails it where part is required.
func Missing(t *testing.T, part, why string) {
	t.Helper()
	if required(part) {
		t.Fatalf("%s is required, but %s", part, why)
	}
	if path := os.Getenv(envSkipped); path != "" {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
		Must(t, err)
		_, err = fmt.Fprintf(file, "%s: %s\n", t.Name(), why)
		Must(t, errors.Join(err, file.Close()))
	}
	t.Skip(why)
}

// NeedSeccomp is [Missing] unless the OCI runtime has seccomp.
func NeedSeccomp(t *testing.T, part string) {
	t.Helper()
	if !Node.HasSeccomp(t.Context()) {
		Missing(t, part, "runc was built without libseccomp")
	}
}

// Long reports whether this is make test-long.
func Long() bool {
	return os.Getenv(envLong) != ""
}

// Count returns long under make test-long, and otherwise short.
func Count(short, long int) int {
	if Long() {
		return long
	}
	return short
}

// OnContainerd reports whether the node runs either containerd.
func OnContainerd() bool {
	return Node.Runtime() != node.CRIO
}

// NeedDaemon skips a test that is about criguard as a process of its own.
func NeedDaemon(t *testing.T) {
	t.Helper()
	if Node.Runtime() == node.Plugin {
		t.Skip("a plugin has no process of its own")
	}
}

// Must fails the test if err is not nil.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Context ends after d, scaled, or with the test.
func Context(t *testing.T, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), node.Scale(d))
	t.Cleanup(cancel)
	return ctx
}

// Eventually fails the test unless check passes within d, scaled.
func Eventually(t *testing.T, d time.Duration, check func() error) {
	t.Helper()
	if err := node.Await(Context(t, d), check); err != nil {
		t.Fatalf("after %s: %v", node.Scale(d), err)
	}
}

// AwaitLog fails the test unless the process logs each text within d, scaled.
// criguard writes its log in the background, so a line can follow the answer that it is about.
func AwaitLog(t *testing.T, d time.Duration, p *node.Process, texts ...string) {
	t.Helper()
	Eventually(t, d, func() error {
		log := p.Log()
		for _, text := range texts {
			if !strings.Contains(log, text) {
				return fmt.Errorf("the log lacks %q", text)
			}
		}
		return nil
	})
}

// Suspend sends SIGSTOP to a process, and waits until all its threads have stopped.
// The signal goes to one thread, and the others run on until that one gets a CPU.
func Suspend(t *testing.T, pid int) {
	t.Helper()
	Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	Eventually(t, setupTimeout, func() error {
		threads, err := procfs.AllThreads(pid)
		for _, thread := range threads {
			if stat, err := thread.Stat(); err == nil && stat.State != "T" {
				return fmt.Errorf("thread %d of process %d is in state %s", thread.PID, pid, stat.State)
			}
		}
		return err
	})
}

// Guard starts a criguard for the test, and shows its log if that fails.
func Guard(t *testing.T, flags ...string) *node.Guard {
	t.Helper()
	g, err := Node.StartGuard(Context(t, setupTimeout), flags...)
	Must(t, err)
	t.Cleanup(func() {
		g.Stop()
		if _, report, found := strings.Cut(g.Process.Log(), "WARNING: DATA RACE"); found {
			t.Errorf("a data race in criguard:%.4000s", report)
		}
		if t.Failed() {
			t.Logf("criguard's log:\n%s", g.Process.Tail())
		}
	})
	return g
}

// Pod starts a pod for the test.
func Pod(t *testing.T, opts node.PodOptions) *node.Container {
	t.Helper()
	c, err := Node.RunPod(Context(t, setupTimeout), opts)
	Must(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), node.Scale(setupTimeout))
		defer cancel()
		if err := c.Remove(ctx); err != nil {
			t.Errorf("remove the pod: %v", err)
		}
	})
	return c
}

// Together runs subtests at once however few the CPUs, as they mostly wait.
func Together(t *testing.T, tests map[string]func(*testing.T)) {
	t.Helper()
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

// MoveRuntime renames the runtime's socket, which goes on working.
func MoveRuntime(t *testing.T, to string) {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(to), 0o755))
	Must(t, os.Rename(Node.RuntimeSocket(), to))
	t.Cleanup(func() { Must(t, os.Rename(to, Node.RuntimeSocket())) })
}
