//go:build e2e

// These tests are about what a probe that runs too long leaves behind, under the default settings.
package late_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	waitTimeout = 20 * time.Second
	// kubelet and crictl wait this long past a probe's timeout.
	kubeletWaits, crictlWaits = 2 * time.Minute, 2 * time.Second

	hung = "/bin/sleep 300"
	// runners sends the containers called resident to that runner.
	runners = "rules: [{match: {container: resident}, exec: {runner: resident}}]"
)

// route is a way to the runtime.
type route struct {
	name string
	// guard is nil for the control.
	guard *suite.Operated
}

// guarded returns a route for each of criguard's runners.
func guarded(t *testing.T, config string) []route {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("CRI-O kills an overdue exec's whole process group by itself")
	}
	guard := suite.Operate(t, config+"\n"+runners)
	return []route{{"runtime", guard}, {"resident", guard}}
}

// withControl adds the direct route.
func withControl(t *testing.T, config string) []route {
	t.Helper()
	return append(guarded(t, config), route{name: "directly"})
}

// onEach runs a test on all routes at once, each with a pod of its own.
func onEach(t *testing.T, routes []route, opts node.PodOptions, test func(*pod)) {
	t.Helper()
	tests := map[string]func(*testing.T){}
	for _, r := range routes {
		tests[r.name] = func(t *testing.T) { t.Helper(); test(r.pod(t, opts)) }
	}
	suite.Together(t, tests)
}

// pod is probed by one route.
type pod struct {
	*node.Container
	route
	t   *testing.T
	via *node.Client
}

func (r route) pod(t *testing.T, opts node.PodOptions) *pod {
	t.Helper()
	p := &pod{route: r, t: t, via: suite.Node.Direct}
	if r.guard != nil {
		p.via = r.guard.Client
	}
	opts.Container = r.name
	p.Container = suite.Pod(t, opts)
	return p
}

// probe sends a script as a caller does that waits for so long past the timeout.
func (p *pod) probe(waits time.Duration, script string) suite.Result {
	ctx, cancel := context.WithTimeout(p.t.Context(), suite.Timeout()+node.Scale(waits))
	defer cancel()
	return suite.Probe{Script: script}.Repeat(ctx, p.via, p.Container)
}

// failuresUntilPass probes as kubelet does with a period of one timeout, and returns how many runs failed.
func (p *pod) failuresUntilPass(script string, most int) (failures int) {
	p.t.Helper()
	for ; ; failures++ {
		r := p.probe(kubeletWaits, script)
		if r.Passed() {
			return failures
		} else if failures == most {
			p.t.Fatalf("run %d has failed too: %s; the container has %v", failures+1, r, p.Others())
		}
		time.Sleep(time.Until(r.Sent.Add(suite.Timeout())))
	}
}

func (p *pod) write(name, content string) {
	p.t.Helper()
	suite.Must(p.t, os.WriteFile(filepath.Join(p.Shared, name), []byte(content), 0o755))
}

func (p *pod) has(name string) bool {
	_, err := os.Stat(filepath.Join(p.Shared, name))
	return err == nil
}

func (p *pod) awaitFile(name string) {
	p.t.Helper()
	suite.Eventually(p.t, waitTimeout, func() error {
		_, err := os.Stat(filepath.Join(p.Shared, name))
		return err
	})
}

// left returns the live processes whose command line begins with prefix, apart from the resident runner.
func (p *pod) left(prefix string) (found []node.Proc) {
	for _, process := range p.Others() {
		if strings.HasPrefix(process.Command, prefix) && process.Command != suite.Runner {
			found = append(found, process)
		}
	}
	return found
}

// awaitLeft waits until n such processes are left.
func (p *pod) awaitLeft(prefix string, n int) {
	p.t.Helper()
	suite.Eventually(p.t, waitTimeout, func() error {
		if left := p.left(prefix); len(left) != n {
			time.Sleep(50 * time.Millisecond)
			return fmt.Errorf("want %d of %q, got %v", n, prefix, left)
		}
		return nil
	})
}

// sleepFor returns a command that sleeps for that many of the probes' timeouts.
func sleepFor(timeouts float64) string {
	return fmt.Sprintf("/bin/sleep %.2f", timeouts*suite.Timeout().Seconds())
}
