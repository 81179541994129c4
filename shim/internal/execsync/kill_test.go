package execsync

import (
	"bytes"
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

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kill"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/shim/config"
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
	s := &shells{world: newWorld(t), dir: t.TempDir()}
	s.host = &index.Host{Cgroup: cgroup.Group(s.dir), Monitor: os.Getpid()}
	t.Cleanup(func() {
		_, _ = kill.AtOnce(context.Background(), func() ([]proc.Process, error) { return descendants(), nil })
	})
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
// says. A script that ends in "&" has exited by then. It returns when the kill is over.
func (s *shells) overdue(seconds int64, script, ready string) answer {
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
	cmd := osexec.CommandContext(s.t.Context(), "sh", "-c", script)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = s.dir, writer, writer, &syscall.SysProcAttr{Setsid: true}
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
	if err := os.WriteFile(filepath.Join(s.dir, "cgroup.procs"), pids.Bytes(), 0o600); err != nil {
		s.t.Fatal(err)
	}

	s.run = func(process.Request) (process.Process, error) { return p, nil }
	a := s.await(kubeletWaits, func(ctx context.Context) proxy.Reply {
		c := s.newCall(ctx, s.encode("c1", seconds, "check"), s.forward)
		c.arrived = c.arrived.Add(-c.timeout - grace)
		return s.serve(ctx, c)
	})
	<-p.Done()
	return a
}

// killOf returns how the kill of the latest timeout has ended.
func (s *shells) killOf() criguardv1.Kill {
	history, _ := s.History().After(0)
	return history[len(history)-1].Err.Detail.GetKill()
}

func (s *shells) has(file string) bool {
	_, err := os.Stat(filepath.Join(s.dir, file))
	return err == nil
}

func TestKillOfAnOverrun(t *testing.T) {
	for _, how := range []config.Kill{config.Clean, config.AtOnce} {
		t.Run(string(how), func(t *testing.T) {
			s := newShells(t)
			s.settings.Kill = how
			s.overdue(1, "(sleep 300; : >next) | cat; : >next", "300").wantTimeout(timeouts.RanTooLong)
			want(t, "left", len(descendants()), 0)
			want(t, "kill", s.killOf(), criguardv1.Kill_KILL_COMPLETE)
			want(t, "a next statement ran", s.has("next"), false)
			want(t, "orphans", s.Totals().Orphans[OrphanAtOnce] > 0, how == config.AtOnce)
		})
	}
}

func TestWithoutPtraceOnlyTheLeaderIsKilled(t *testing.T) {
	s := newShells(t)
	s.noPtrace = true
	s.overdue(1, "sleep 300; true", "300").wantTimeout(timeouts.RanTooLong)
	want(t, "the leader runs", s.latest.exec.LeaderRuns(), false)
	want(t, "left", sleeps(), "300")
	want(t, "kill", s.killOf(), criguardv1.Kill_KILL_LEFT_TO_RUNTIME)
	want(t, "residue", s.registry.containers["c1"].probes[0].recentResidue()[0].present(), LeakedProcesses)

	// containerd answers at once if what is left holds no output.
	s.overdue(1, "sleep 301 >/dev/null 2>&1; true", "300 301").wantTimeout(timeouts.RanTooLong)
	want(t, "residue", s.registry.containers["c1"].probes[0].recentResidue()[1].present(), notDelayed)
}

func TestAnAppStartsOnceAndALeakRepeats(t *testing.T) {
	daemon := func(n string) string { return "setsid sleep " + n + " >/dev/null 2>&1 & sleep 9; true" }
	type run struct{ script, ready, left string }
	for name, test := range map[string]struct {
		hook    bool
		daemons config.Daemons
		runs    []run
	}{
		"daemons":            {runs: []run{{daemon("300"), "300 9", "300"}, {daemon("300"), "300 300 9", "300"}, {daemon("301"), "300 301 9", "300 301"}}},
		"twins of one run":   {runs: []run{{"setsid sleep 300 >/dev/null 2>&1 & " + daemon("300"), "300 300 9", "300 300"}}},
		"holders of output":  {runs: []run{{"sleep 300 &", "300", "300"}, {"sleep 300 &", "300 300", "300"}, {"sleep 301 &", "300 301", "300 301"}}},
		"beside a quiet one": {runs: []run{{"sleep 300 &", "300", "300"}, {"sleep 300 >/dev/null 2>&1 & sleep 300 &", "300 300 300", "300 300"}}},
		"subshells":          {runs: []run{{"(sleep $N; true) &", "0300", "0300"}, {"(sleep $N; true) &", "0300 1300", "0300 1300"}}},
		"a hook's":           {hook: true, runs: []run{{"sleep 300 &", "300", "300"}, {"sleep 300 &", "300 300", "300 300"}}},
		"daemons: kill":      {daemons: config.KillDaemons, runs: []run{{daemon("300"), "300 9", ""}}},
	} {
		t.Run(name, func(t *testing.T) {
			s, seconds := newShells(t), int64(1)
			if s.settings.Daemons = test.daemons; test.hook {
				s.settings.HookTimeout, seconds = time.Second, 0
			}
			var first []proc.Process
			for i, r := range test.runs {
				t.Setenv("N", fmt.Sprint(i, "300"))
				if a := s.overdue(seconds, r.script, r.ready); strings.HasSuffix(r.script, "&") {
					a.wantOutput("")
				} else {
					a.wantTimeout(timeouts.RanTooLong)
				}
				if want(t, "left", sleeps(), r.left); i == 0 {
					first = descendants()
				}
			}
			for _, p := range first {
				want(t, "the earliest lives", p.Runs(), true)
			}
		})
	}
}

func TestAnAppThatHasExitedMayStartAgain(t *testing.T) {
	s := newShells(t)
	for range 2 {
		s.overdue(1, "sleep 300 &", "300").wantOutput("")
		want(t, "left", sleeps(), "300")
		if _, err := kill.AtOnce(t.Context(), func() ([]proc.Process, error) { return descendants(), nil }); err != nil {
			t.Fatal(err)
		}
	}
}

func TestTrapsRunBelowTheLeader(t *testing.T) {
	const locking = `mkdir lock; trap "exec rmdir lock" TERM; sleep 300; : >next`
	for name, test := range map[string]struct {
		script string
		locked bool
	}{
		"a script below the leader":      {"sh -c '" + locking + "'; : >next", false},
		"the leader, as in the runtime":  {locking, true},
		"a trap that does not come back": {`sh -c 'mkdir lock; trap "while :; do :; done" TERM; sleep 300'; : >next`, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShells(t)
			s.overdue(1, test.script, "300").wantTimeout(timeouts.RanTooLong)
			want(t, "left", len(descendants()), 0)
			want(t, "locked", s.has("lock"), test.locked)
			want(t, "a next statement ran", s.has("next"), false)
		})
	}
}

func TestTrapsSignalNoOtherProcess(t *testing.T) {
	const app = "setsid sleep 300 >/dev/null 2>&1 & "
	for name, script := range map[string]string{
		"a wrapper that passes SIGTERM on": app + `trap "kill $!; exit" TERM; sleep 9`,
		"a trap that does not exit":        app + `trap : TERM; sleep 9 || kill $!`,
		"a trap that signals its group":    app + `trap "trap - TERM; kill 0; : >next" TERM; sleep 9`,
		"a trap that signals itself":       app + `trap "trap - TERM; kill $$; : >next" TERM; sleep 9`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newShells(t)
			s.overdue(1, "sh -c '"+script+"'; : >next", "300 9").wantTimeout(timeouts.RanTooLong)
			want(t, "left", sleeps(), "300")
			want(t, "a next statement ran", s.has("next"), false)
		})
	}
}

func TestSurvivorsAreListedUntilTheyGo(t *testing.T) {
	self, err := proc.Read(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	gone := self
	gone.Start--
	inBubble(t, "one of two goes", func(w *world) {
		t := w.t
		w.kills.addSurvivors(w.newCall(t.Context(), w.encode("c1", 1, "check"), w.forward), []proc.Process{self, gone})
		want(t, "survivors", len(w.Survivors()), 2)
		go w.WatchSurvivors(t.Context())
		settle(survivorInterval)
		n, oldest := w.Unkillable()
		want(t, "unkillable", fmt.Sprint(n, " ", oldest), fmt.Sprintf("1 pid %d of shop/pod-c1", self.PID))
	})
}
