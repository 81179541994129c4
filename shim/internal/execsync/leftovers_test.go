package execsync

import (
	"cmp"
	"fmt"
	osexec "os/exec"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/leftovers"
	"github.com/criguard/criguard/timeouts"
)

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
