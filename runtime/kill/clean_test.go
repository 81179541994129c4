package kill

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/criguard/criguard/runtime/internal/proctest"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/thread"
)

// tree starts a shell that outlives the kill, and returns it and the n processes below it.
func tree(t *testing.T, script string, n int) (*exec.Cmd, []proc.Process) {
	t.Helper()
	// A process may trace its own descendants without CAP_SYS_PTRACE, unless Yama or seccomp forbids it.
	if err := tryPtrace(); err != nil {
		t.Skip("this test needs ptrace:", err)
	}
	cmd := exec.CommandContext(t.Context(), "sh", "-c", `sh -c "$0"; exit $?`, script)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	var all []proc.Process
	proctest.Eventually(t, "the script has started", func() bool {
		pids := proc.Children(cmd.Process.Pid)
		for i := 0; i < len(pids); i++ {
			pids = append(pids, proc.Children(pids[i])...)
		}
		all, _ = proc.ReadAll(pids)
		return len(all) == n && all[n-1].Name == "sleep" && all[n-1].State == "S"
	})
	return cmd, all
}

// everything stands for a runtime that would kill every process.
func everything(proc.Process) bool { return true }

func alive(processes []proc.Process) []proc.Process {
	return slices.DeleteFunc(slices.Clone(processes), func(p proc.Process) bool {
		now, err := proc.Read(p.PID)
		return err != nil || now.ID != p.ID || now.Exited
	})
}

func TestCleanlyLeavesOurOwnChildrenAlone(t *testing.T) {
	// A child that has exited waits for its own Wait throughout the kill.
	exited := exec.CommandContext(t.Context(), "sh", "-c", "exit 7")
	if err := exited.Start(); err != nil {
		t.Fatal(err)
	}
	running, _ := sleeper(t)
	cmd, processes := tree(t, "(sleep 300; exit 3); exit 4", 3)

	result, err := Cleanly(t.Context(), Target{Find: func() ([]proc.Process, error) { return alive(processes), nil }, RuntimeKills: everything})
	if adopted, reparented := result.Orphans(cmd.Process.Pid); err != nil || result.Fallback != nil || len(result.Ended) != 3 || len(adopted)+len(reparented) > 0 {
		t.Errorf("got %+v, %v", result, err)
	}
	for _, p := range processes[1:] {
		if _, err := proc.Read(p.PID); !errors.Is(err, proc.ErrGone) {
			t.Errorf("%s has not been reaped", p.Name)
		}
	}
	_, _ = cmd.Wait(), exited.Wait()
	if cmd.ProcessState.ExitCode() != exitStatus || exited.ProcessState.ExitCode() != 7 || endedBy(running) != syscall.SIGTERM {
		t.Errorf("got %s and %s", cmd.ProcessState, exited.ProcessState)
	}
}

func TestCleanlySparesAReusedPID(t *testing.T) {
	cmd, p := sleeper(t)
	p.Start--
	result, err := Cleanly(t.Context(), Target{Find: func() ([]proc.Process, error) { return []proc.Process{p}, nil }, RuntimeKills: everything})
	if err != nil || len(result.Ended) > 0 || endedBy(cmd) != syscall.SIGTERM {
		t.Errorf("got %+v, %v", result, err)
	}
}

// The pid comes to mean a stranger between the opening of the pidfd and ptrace.
func TestSeizeDoesNotTouchAStranger(t *testing.T) {
	gone, p := sleeper(t)
	h, err := open(p)
	if err != nil {
		t.Fatal(err)
	}
	defer h.close()
	endedBy(gone)
	stranger, other := sleeper(t)
	h.PID = other.PID
	tracee := newTracee(h, &watchdog{})
	<-thread.Disposable(func() {
		if err := tracee.seize(); err != nil || len(tracee.stopped) > 0 || traced(other.PID) {
			t.Errorf("the stranger was seized (%v)", err)
		}
	})
	if endedBy(stranger) != syscall.SIGTERM {
		t.Error("the stranger was harmed")
	}
}

func TestSIGKILLDoesNotWaitForASearchThatBlocks(t *testing.T) {
	t.Parallel()
	_, processes := tree(t, "sleep 300; exit 3", 2)
	block, unblock := blockingCall(t)
	searches, done := 0, make(chan Result)
	go func() {
		result, _ := Cleanly(t.Context(), Target{Find: func() ([]proc.Process, error) {
			if searches++; searches > 1 {
				block()
			}
			return alive(processes), nil
		}, RuntimeKills: everything})
		done <- result
	}()
	proctest.Eventually(t, "no process is left stopped", func() bool { return len(alive(processes)) == 0 })
	unblock()
	if result := <-done; result.Fallback == nil || len(result.Ended) != 2 {
		t.Errorf("got %+v", result)
	}
}

func traced(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return !strings.Contains(string(status), "TracerPid:\t0\n")
}

func TestOrphans(t *testing.T) {
	process := func(pid, parent int) proc.Process { return proc.Process{ID: proc.ID{PID: pid}, Parent: parent} }
	const monitor, init = 1, 2
	r := Result{
		Ended:  []proc.Process{process(10, monitor), process(11, 10), process(12, 10), process(13, 12), process(14, init)},
		reaped: map[proc.ID]bool{{PID: 11}: true, {PID: 12}: false},
	}
	if adopted, reparented := r.Orphans(monitor); len(adopted) != 1 || len(reparented) != 2 {
		t.Errorf("got %v adopted, %v reparented", adopted, reparented)
	}
}

func TestSIGTERMComesOnlyOnRequest(t *testing.T) {
	for _, terminate := range []bool{false, true} {
		cleaned := filepath.Join(t.TempDir(), "cleaned")
		cmd, processes := tree(t, fmt.Sprintf(`trap ": >%s; exit 143" TERM; sleep 300`, cleaned), 2)
		result, err := Cleanly(t.Context(), Target{
			Find: func() ([]proc.Process, error) { return alive(processes), nil }, RuntimeKills: func(proc.Process) bool { return false }, Terminate: terminate,
		})
		_ = cmd.Wait()
		_, statErr := os.Stat(cleaned)
		// PostgreSQL would take the trap's own status for a crash.
		if err != nil || result.Fallback != nil || (statErr == nil) != terminate || cmd.ProcessState.ExitCode() != exitStatus {
			t.Errorf("terminate %t: got %+v, %v, %v, %s", terminate, result, err, statErr, cmd.ProcessState)
		}
	}
}

// A process that another thread traces stands in for one that criguard may not trace.
func TestAnUntraceableProcessDiesOnlyIfTheRuntimeWouldKillIt(t *testing.T) {
	for _, runtimeKills := range []bool{false, true} {
		_, processes := tree(t, "exec sleep 300", 1)
		hold(t, processes[0])
		result, err := Cleanly(t.Context(), Target{
			Find:         func() ([]proc.Process, error) { return alive(processes), nil },
			RuntimeKills: func(proc.Process) bool { return runtimeKills },
		})
		spared := len(result.Left) == 1 && len(result.Ended) == 0 && processes[0].Runs()
		killed := len(result.Left) == 0 && len(result.Ended) == 1
		if err != nil || result.Fallback == nil || killed != runtimeKills || spared == runtimeKills {
			t.Errorf("the runtime kills it (%t): got %+v, %v", runtimeKills, result, err)
		}
	}
}

func TestATrapThatHangsDoesNotOutliveTheKill(t *testing.T) {
	t.Parallel()
	_, processes := tree(t, `trap "while :; do :; done" TERM; sleep 300`, 2)
	result, err := Cleanly(t.Context(), Target{
		Find:         func() ([]proc.Process, error) { return alive(processes), nil },
		RuntimeKills: func(proc.Process) bool { return false },
		Terminate:    true,
	})
	if err != nil || len(result.Ended) != 2 {
		t.Errorf("got %+v, %v", result, err)
	}
	proctest.Eventually(t, "all have ended", func() bool { return len(alive(processes)) == 0 })
}
