//go:build e2e

package resident_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/prometheus/procfs"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	waitTimeout = 15 * time.Second
	resident    = "exec: {runner: resident, " + suite.BriefGrace + "}"
	runnerPath  = suite.Runner
)

// pod is probed through a criguard, which did not create it.
type pod struct {
	*node.Container
	guard *suite.Operated
}

func operate(t *testing.T, config string) *suite.Operated {
	t.Helper()
	if !suite.OnContainerd() {
		t.Skip("the resident runner needs containerd")
	}
	return suite.Operate(t, config)
}

func newPod(t *testing.T, guard *suite.Operated, opts node.PodOptions) pod {
	t.Helper()
	return pod{suite.Pod(t, opts), guard}
}

func (p pod) exec(t *testing.T, command ...string) suite.Result {
	t.Helper()
	return suite.Exec(suite.Context(t, waitTimeout), p.guard.Client, p.ID, int64(node.Scale(10*time.Second).Seconds()), command...)
}

// want runs a script that must pass, and checks who has started it. The runtime is no process of the container's.
func (p pod) want(t *testing.T, byRunner bool, script string) string {
	t.Helper()
	r := p.exec(t, "sh", "-c", "cat /proc/$PPID/comm >&2; "+script)
	if !r.Passed() || strings.HasPrefix(string(r.Reply.GetStderr()), "criguard\n") != byRunner {
		t.Fatalf("want a pass, by the runner: %t; got %s", byRunner, r)
	}
	return string(r.Reply.GetStdout())
}

// runner starts it if need be, and returns its pid.
func (p pod) runner(t *testing.T) int {
	t.Helper()
	p.want(t, true, "true")
	return suite.AwaitRunning(t, p.Container, runnerPath, 1)[0].PID
}

func (p pod) read(name string) string {
	data, _ := os.ReadFile(filepath.Join(p.Shared, name))
	return string(data)
}

func wantNoChildren(t *testing.T, runner int) {
	t.Helper()
	suite.Eventually(t, 5*time.Second, func() error {
		all, err := procfs.AllProcs()
		for _, p := range all {
			if stat, _ := p.Stat(); stat.PPID == runner {
				return fmt.Errorf("the runner has the child %s[%d], in state %s", stat.Comm, p.PID, stat.State)
			}
		}
		return err
	})
}

func TestStatusSaysWhetherItIsInUse(t *testing.T) {
	guard := suite.Operate(t, resident)
	p := newPod(t, guard, node.PodOptions{})
	if p.want(t, suite.OnContainerd(), "true"); !suite.OnContainerd() {
		suite.WantText(t, guard.Run(t, "status"), "not in use: it needs containerd")
		return
	}
	suite.WantText(t, guard.Run(t, "status"), "in 1 containers; it ran 1 of 1 probes")
	guard.WantMetrics(t, map[string]float64{"criguard_resident_runners": 1, "criguard_resident_probes_total": 1, "criguard_resident_runs_total": 1})

	tight := newPod(t, guard, node.PodOptions{Resources: &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: 16 << 20}})
	tight.want(t, false, "true")
	suite.WantText(t, guard.Run(t, "probes", "-o", "wide"), "resident", "no resident runner: it is limited to under 64 MiB")
	guard.WantMetrics(t, map[string]float64{`criguard_probe_start_cores{container="app",namespace="test",refusal="tight_limits",runner="runtime",workload=""}`: 0})
}

func TestPassingProbesLeaveNoZombies(t *testing.T) {
	const runs, orphaning = 10, "/bin/sleep 0.05 >/dev/null 2>&1 &"
	guard := operate(t, "rules: [{match: {namespace: test}, exec: {runner: resident}}]")
	p, control := newPod(t, guard, node.PodOptions{}), newPod(t, guard, node.PodOptions{Namespace: "control"})
	for range runs {
		p.want(t, true, orphaning)
		control.want(t, false, orphaning)
	}
	wantNoChildren(t, p.runner(t))
	suite.WantLeft(t, control.Container, 0)
	suite.WantZombies(t, p.Container, 0)
	suite.WantZombies(t, control.Container, runs)

	// doctor's rule does what it says.
	report, _ := guard.Command(t.Context(), "doctor", "--no-trials").Output()
	guard.Reload(t, regexp.MustCompile(`rules: \[.*\]`).FindString(string(report)))
	control.want(t, true, orphaning)
}

func TestHungProbes(t *testing.T) {
	for name, config := range map[string]string{"clean": resident, "at once": "exec: {runner: resident, kill: at-once, " + suite.BriefGrace + "}", "ptrace is denied": resident} {
		t.Run(name, func(t *testing.T) {
			guard := operate(t, config)
			if name == "ptrace is denied" {
				suite.NeedDaemon(t)
				helper, err := suite.Node.Program("tracee-helper")
				suite.Must(t, err)
				guard.Wrapper = []string{helper, "deny", "ptrace"}
				suite.Must(t, guard.Crash(t.Context()))
			}
			suite.Together(t, map[string]func(*testing.T){
				"own PIDs": func(t *testing.T) { t.Helper(); hungProbe(t, newPod(t, guard, node.PodOptions{})) },
				"host PIDs": func(t *testing.T) {
					t.Helper()
					hungProbe(t, newPod(t, guard, node.PodOptions{PIDs: node.HostPIDs}))
				},
			})
			wantNoNextStatement(t, newPod(t, guard, node.PodOptions{}))
			guard.WantMetrics(t, map[string]float64{`criguard_zombies_total{cause="adopted"}`: 0, `criguard_zombies_total{cause="fallback"}`: 0})
		})
	}
}

func hungProbe(t *testing.T, p pod) {
	t.Helper()
	runner := p.runner(t)
	p.want(t, true, "/bin/sleep 302 >/dev/null 2>&1 &")
	r := suite.Probe{Script: `(/bin/sleep 300 &); (setsid /bin/sleep 300 &); (setsid /bin/sleep 301 >/dev/null 2>&1 &)
mkfifo /tmp/never; sh -c 'trap ": >/shared/cleaned; exit" TERM; read line <>/tmp/never' &
/bin/sleep 300 | cat; : >/shared/next`}.Run(suite.Context(t, waitTimeout), p.guard.Client, p.Container)
	r.WantOnTime(t)
	if detail := r.WantTimeout(t, timeouts.RanTooLong); detail.GetProcessCount() != 7 {
		t.Errorf("want 7 processes, got %v", detail)
	}
	// The runner, the daemon, and what an earlier probe has left.
	suite.WantLeft(t, p.Container, 3)
	suite.AwaitRunning(t, p.Container, "/bin/sleep 301", 1)
	suite.AwaitRunning(t, p.Container, "/bin/sleep 302", 1)
	if left, _ := filepath.Glob(p.Shared + "/[cn][le][ex]*"); len(left) > 0 {
		t.Errorf("the probe has made %q", left)
	}
	suite.WantZombies(t, p.Container, 0)
	if p.runner(t) != runner {
		t.Error("the runner was replaced")
	}
}

// The script's trap does not exit, and the app would die of SIGTERM.
func wantNoNextStatement(t *testing.T, p pod) {
	t.Helper()
	p.want(t, true, "/bin/sleep 302 >/dev/null 2>&1 & echo $! >/shared/app")
	suite.Probe{Script: `sh -c 'trap : TERM; /bin/sleep 300 || kill $(cat /shared/app)'; true`}.Run(suite.Context(t, waitTimeout), p.guard.Client, p.Container).
		WantTimeout(t, timeouts.RanTooLong)
	time.Sleep(node.Scale(500 * time.Millisecond))
	suite.AwaitRunning(t, p.Container, "/bin/sleep 302", 1)
}

// The runner renews itself several times in this, with a daemon's output open.
func TestItsCost(t *testing.T) {
	p := newPod(t, operate(t, resident), node.PodOptions{})
	runner := p.runner(t)
	const writer = "while :; do echo more; echo >>/shared/beats; /bin/sleep 0.1; done &"
	if r := (suite.Probe{Script: writer}).Repeat(suite.Context(t, waitTimeout), p.guard.Client, p.Container); !r.Passed() {
		t.Fatal(r)
	}
	process, err := procfs.NewProc(runner)
	suite.Must(t, err)
	var memory uint64
	var threads int
	for range 200 {
		p.want(t, true, "true")
		status, err := process.NewStatus()
		suite.Must(t, err)
		tasks, err := procfs.AllThreads(runner)
		suite.Must(t, err)
		// A thread's stack in the kernel is 16 KiB.
		memory, threads = max(memory, status.RssAnon+status.VmPTE+uint64(len(tasks))<<14), max(threads, len(tasks))
	}
	if t.Logf("at most %d KiB and %d threads", memory>>10, threads); memory > 1<<20 || threads > 4 {
		t.Error("want at most 1 MiB and 4")
	}
	if fds := p.want(t, true, "ls /proc/self/fd"); len(strings.Fields(fds)) != 4 {
		t.Errorf("a probe has the descriptors %q", fds)
	}
	wantBeats(t, p)
	wantNoHugePages(t, runner)
}

// wantNoHugePages checks what the memory would be on a machine that uses transparent huge pages wherever they fit.
func wantNoHugePages(t *testing.T, pid int) {
	t.Helper()
	smaps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	suite.Must(t, err)
	mappings := regexp.MustCompile(`(?s)\nSize: +(\d+) kB.*?\nVmFlags:([^\n]*)`).FindAllStringSubmatch(string(smaps), -1)
	if len(mappings) == 0 {
		t.Fatalf("no mappings in %q", smaps)
	}
	for _, m := range mappings {
		if kiB, _ := strconv.Atoi(m[1]); kiB >= 2048 && strings.Contains(m[2], " wr") && !strings.Contains(m[2], " nh") {
			t.Errorf("a writable mapping of %d KiB may get huge pages", kiB)
		}
	}
}

func wantBeats(t *testing.T, p pod) {
	t.Helper()
	before := len(p.read("beats"))
	suite.Eventually(t, waitTimeout, func() error {
		if len(p.read("beats")) < before+3 {
			return fmt.Errorf("the daemon has stopped: %v", p.Others())
		}
		return nil
	})
}
