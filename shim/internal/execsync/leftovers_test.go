package execsync

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	osexec "os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/runtime/resident/wire"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

// shells is a world whose commands are real. The test stands for the shim, and
// all that descends from it for the container.
type shells struct {
	*world
	dir string
	// latest is the process of the latest call.
	latest *shellProcess
	// hook sends the calls with no timeout.
	hook bool
}

var canTrace = sync.OnceValue(kill.CanTrace)

func newShells(t *testing.T) *shells {
	t.Helper()
	if err := canTrace(); err != nil {
		t.Skip(err)
	}
	// A pipe that the test has inherited would pass for a command's output.
	if err := errors.Join(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), unix.CloseRange(3, math.MaxInt32, unix.CLOSE_RANGE_CLOEXEC)); err != nil {
		t.Fatal(err)
	}
	// This runs after the handler has shut down. While that kills too, children change their parent and would be missed.
	t.Cleanup(func() {
		_, _ = kill.AtOnce(context.Background(), func() ([]proc.Process, error) { return descendants(), nil })
	})
	s := &shells{world: newWorld(t), dir: t.TempDir()}
	s.realTime = true
	s.host = &index.Host{Cgroup: cgroup.Group(s.dir), Monitor: os.Getpid()}
	return s
}

func descendants() []proc.Process {
	pids := proc.Children(os.Getpid())
	for i := 0; i < len(pids); i++ {
		pids = append(pids, proc.Children(pids[i])...)
	}
	all, _ := proc.ReadAll(pids)
	return slices.DeleteFunc(all, func(p proc.Process) bool { return p.Exited })
}

// sleeps returns the argument of each sleep that runs, in order.
func sleeps() string {
	var found []string
	for _, p := range descendants() {
		if args, _ := proc.Args(p.PID); p.Name == "sleep" && len(args) == 2 {
			found = append(found, args[1])
		}
	}
	slices.Sort(found)
	return strings.Join(found, " ")
}

// shellProcess is a script that has been running for an hour.
type shellProcess struct {
	*fakeProcess
	exec   proctree.Exec
	exited atomic.Bool
}

func (p *shellProcess) Status() process.Status {
	s := process.Status{Phase: process.Running, Times: process.Times{Started: time.Now().Add(-time.Hour), Seen: true}, Exec: &p.exec}
	if p.exited.Load() {
		s.Phase, s.ExitedAt = process.Exited, s.Started
	}
	return s
}

func (p *shellProcess) Release(context.Context) {
	p.finish()
}

func (s *shells) eventually(what string, holds func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(ms) {
		if time.Now().After(deadline) {
			s.t.Fatalf("%s: the sleeps are %q", what, sleeps())
		}
	}
}

// overdue starts a script, and has its deadline pass once the sleeps are as ready
// says. A script that ends in "&" has exited by then. It returns with the answer.
func (s *shells) overdue(script, ready string) answer {
	s.t.Helper()
	// A later run's processes must be younger by the kernel's clock too.
	for began := proc.Now(); proc.Now() == began; {
		time.Sleep(ms)
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = reader.Close() })
	go func() { _, _ = io.Copy(io.Discard, reader) }()
	// This marks the input as the resident runner does, since there is only one /dev/null here.
	input, err := os.OpenFile(os.DevNull, os.O_RDONLY|wire.InputMark, 0)
	if err != nil {
		s.t.Fatal(err)
	}
	defer input.Close()
	cmd := osexec.CommandContext(s.t.Context(), "sh", "-c", script)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = s.dir, input, writer, writer, &syscall.SysProcAttr{Setsid: true}
	p := &shellProcess{fakeProcess: newFakeProcess(s.t.Context(), stuck), exec: proctree.Exec{Host: *s.host, Monitor: os.Getpid(), NotBefore: proc.Now()}}
	if err := cmd.Start(); err != nil {
		s.t.Fatal(err)
	}
	_ = writer.Close()
	p.exec.Leader, p.exec.NotAfter, s.latest = cmd.Process.Pid, proc.Now(), p
	if strings.HasSuffix(script, "&") {
		p.exited.Store(cmd.Wait() == nil)
	}
	s.eventually("the script did not start", func() bool { return sleeps() == ready })
	var pids bytes.Buffer
	for _, member := range descendants() {
		fmt.Fprintln(&pids, member.PID)
	}
	procs := filepath.Join(s.dir, "cgroup.procs")
	if err := errors.Join(os.WriteFile(procs+".new", pids.Bytes(), 0o600), os.Rename(procs+".new", procs)); err != nil {
		s.t.Fatal(err)
	}

	s.run = func(process.Request) (process.Process, error) { return p, nil }
	seconds := int64(1)
	if s.hook {
		seconds = 0
	}
	return s.await(kubeletWaits, func(ctx context.Context) proxy.Reply {
		c := s.newCall(ctx, s.encode("c1", seconds, "check", "--password=secret"), s.forward)
		c.Arrived = c.Arrived.Add(-c.Timeout - grace)
		return s.serve(ctx, c)
	})
}

// awaitRelease returns when criguard is done with the latest run's processes.
func (s *shells) awaitRelease() {
	s.t.Helper()
	s.eventually("the run was not released", func() bool { return clock.IsClosed(s.latest.Done()) })
}

// wake ends the sleeps with the given argument.
func (s *shells) wake(seconds string) {
	for _, p := range descendants() {
		if args, _ := proc.Args(p.PID); slices.Equal(args, []string{"sleep", seconds}) {
			_ = kill.Signal(p, unix.SIGKILL)
		}
	}
}

// killOf returns how the kill of the latest timeout has ended.
func (s *shells) killOf() criguardv1.Kill {
	history, _ := s.probes.History().After(0)
	return history[len(history)-1].Err.Detail.GetKill()
}

func (s *shells) has(file string) bool {
	_, err := os.Stat(filepath.Join(s.dir, file))
	return err == nil
}

func TestKillAtTheDeadline(t *testing.T) {
	for _, how := range []config.Kill{config.Clean, config.AtOnce} {
		t.Run(string(how), func(t *testing.T) {
			s := newShells(t)
			s.settings.Kill, s.settings.ChildGrace = how, 0
			s.overdue(`(trap ": >next" TERM; sleep 300; : >next) | cat; : >next`, "300").wantTimeout(timeouts.RanTooLong)
			s.awaitRelease()
			want(t, "left", len(descendants()), 0)
			want(t, "kill", s.killOf(), criguardv1.Kill_KILL_COMPLETE)
			want(t, "a trap or a next statement ran", s.has("next"), false)
			want(t, "orphans", s.leftovers.Orphans()[leftovers.OrphanAtOnce] > 0, how == config.AtOnce)
		})
	}
}

func TestChildrenFinish(t *testing.T) {
	for name, change := range map[string]func(*shells){
		"clean":          func(*shells) {},
		"at once":        func(s *shells) { s.settings.Kill = config.AtOnce },
		"without ptrace": func(s *shells) { s.noPtrace = true },
	} {
		t.Run(name, func(t *testing.T) {
			s := newShells(t)
			change(s)
			a := s.overdue("(sleep 300; : >finished); : >next", "300").wantTimeout(timeouts.RanTooLong)
			want(t, "the answer", a.detail().GetKill(), criguardv1.Kill_KILL_CHILDREN_FINISHING)
			want(t, "listed as finishing", len(s.leftovers.Finishing()), 1)
			s.wake("300")
			s.awaitRelease()
			want(t, "the child finished", s.has("finished"), true)
			want(t, "the next statement ran", s.has("next"), false)
			want(t, "in the end", s.killOf(), criguardv1.Kill_KILL_CHILDREN_FINISHED)
			want(t, "left", len(descendants())+len(s.leftovers.Finishing()), 0)
		})
	}
}

func TestOneRunOfEachProbeMayFinish(t *testing.T) {
	for copies, left := range map[int]string{1: "300", 2: "300 301"} {
		t.Run(fmt.Sprint(copies), func(t *testing.T) {
			s := newShells(t)
			spec := corev1.Container{LivenessProbe: every(10)}
			if copies == 2 {
				spec.ReadinessProbe = every(10)
			}
			s.setPod(spec, nil)
			s.overdue("sleep 300; true", "300")
			if copies == 2 {
				s.overdue("sleep 301; true", left)
			}
			s.overdue("sleep 302; true", left+" 302")
			s.awaitRelease()
			want(t, "left", sleeps(), left)
		})
	}
}

func TestAFinishingRunMakesWayForTheNext(t *testing.T) {
	if _, err := osexec.LookPath("flock"); err != nil {
		t.Skip(err)
	}
	for script, left := range map[string]string{
		"flock lock sleep 300; true":                  "",
		"exec 9>lock; flock 9; sleep 300 9>&-; true":  "300",
		"flock lock sleep 300 >/dev/null & sleep 301": "300 301",
	} {
		t.Run(script, func(t *testing.T) {
			s := newShells(t)
			s.overdue(script, cmp.Or(left, "300"))
			s.run = func(process.Request) (process.Process, error) {
				want(t, "left when the next run starts", sleeps(), left)
				return newFakeProcess(t.Context(), passes), nil
			}
			s.probe().wantOutput("ok")
			want(t, "delays", s.probes.Totals().Delays[leakedProcesses], 0)
		})
	}
}

func TestWithoutPtraceOnlyTheLeaderIsKilled(t *testing.T) {
	s := newShells(t)
	s.noPtrace, s.settings.ChildGrace = true, 0
	s.overdue("sleep 300; true", "300").wantTimeout(timeouts.RanTooLong)
	s.awaitRelease()
	want(t, "the leader runs", s.latest.exec.LeaderRuns(), false)
	want(t, "left", sleeps(), "300")
	want(t, "kill", s.killOf(), criguardv1.Kill_KILL_LEFT_TO_RUNTIME)
}

func TestTheDetachedProcessesOfEightRunsLive(t *testing.T) {
	const runs = 8
	for name, test := range map[string]struct {
		script  string
		hook    bool
		daemons config.Daemons
		live    int
	}{
		"in a session":       {script: "setsid sleep 300 >/dev/null 2>&1 & sleep 9", live: runs},
		"a job":              {script: "sleep 300 >/dev/null 2>&1 & sleep 9", live: runs},
		"holding output":     {script: "sleep 300 &", live: runs},
		"a hook's":           {script: "sleep 300 &", hook: true, live: runs + 2},
		"daemons: kill":      {script: "setsid sleep 300 >/dev/null 2>&1 & sleep 9", daemons: config.KillDaemons},
		"a job that is read": {script: "x=$(setsid sleep 300 & sleep 9); true"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShells(t)
			s.settings.Daemons, s.settings.ChildGrace, s.settings.HookTimeout, s.hook = test.daemons, 0, time.Second, test.hook
			var earliest []proc.Process
			for i := range runs + 2 {
				ready := strings.Repeat("300 ", min(i, test.live)+1)
				if strings.Contains(test.script, "sleep 9") {
					ready += "9"
				}
				s.overdue(test.script, strings.TrimSpace(ready))
				s.awaitRelease()
				if want(t, "left", len(descendants()), min(i+1, test.live)); i < runs {
					earliest = descendants()
				}
			}
			for _, p := range earliest {
				want(t, "the earliest live", p.Runs(), true)
			}
		})
	}
}

func TestAnAppThatHasExitedFreesItsPlace(t *testing.T) {
	s := newShells(t)
	s.settings.ChildGrace = 0
	for range 10 {
		s.overdue("sleep 300 &", "300").wantOutput("")
		s.awaitRelease()
		want(t, "left", sleeps(), "300")
		s.wake("300")
		s.eventually("it did not exit", func() bool { return sleeps() == "" })
	}
}

func TestTheBypassLeavesNothingStopped(t *testing.T) {
	s := newShells(t)
	s.overdue("sleep 300; : >next", "300")
	want(t, "the leader is held", s.latest.exec.LeaderRuns(), true)
	s.bypass.Store(true)
	s.awaitRelease()
	want(t, "the leader runs", s.latest.exec.LeaderRuns(), false)
	want(t, "left", sleeps(), "300")
	want(t, "the next statement ran", s.has("next"), false)
}

// blocked stands for a process whose command line cannot be read.
type blocked chan struct{}

func (b blocked) Processes() ([]proc.Process, error) {
	<-b
	return nil, nil
}

func TestADiagnosisThatBlocksIsLeftOut(t *testing.T) {
	inBubble(t, "for good", func(w *world) {
		never, began := make(blocked), time.Now()
		defer close(never)
		want(w.t, "processes", w.diagnose(&call{}, never, time.Second).count, 0)
		want(w.t, "waited", time.Since(began), time.Second)
	})
}
