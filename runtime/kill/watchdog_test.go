package kill

import (
	"context"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/thread"
)

// blockingCall returns a function that sleeps in the kernel until unblock has been called.
func blockingCall(t *testing.T) (block, unblock func()) {
	t.Helper()
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	unblock = sync.OnceFunc(func() { _ = unix.Close(pipe[1]) })
	t.Cleanup(func() {
		unblock()
		_ = unix.Close(pipe[0])
	})
	return func() { _, _ = unix.Read(pipe[0], make([]byte, 1)) }, unblock
}

func TestOnlySleepInTheKernelIsAStall(t *testing.T) {
	const limit = 4 * watchInterval
	block, _ := blockingCall(t)
	for name, test := range map[string]struct {
		work   func(ctx context.Context, w *watchdog)
		stalls bool
	}{
		"a call that blocks": {func(context.Context, *watchdog) { block() }, true},
		"polls that get nowhere": {func(ctx context.Context, w *watchdog) {
			for pause := (backoff{}); ctx.Err() == nil; pause.sleep() {
				w.excuseIf(func() bool { return false })
			}
		}, true},
		"polls of a tracee that waits for a CPU": {func(ctx context.Context, w *watchdog) {
			for pause := (backoff{}); ctx.Err() == nil; pause.sleep() {
				w.excuseIf(func() bool { return true })
			}
		}, false},
		"work for the CPU": {func(ctx context.Context, _ *watchdog) {
			for !clock.IsClosed(ctx.Done()) {
				unix.Gettid()
			}
		}, false},
		"a wait for Go's scheduler": {func(ctx context.Context, _ *watchdog) { <-ctx.Done() }, false},
		"polls that make progress": {func(ctx context.Context, w *watchdog) {
			for pause := (backoff{}); ctx.Err() == nil; pause.sleep() {
				w.progress()
			}
		}, false},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		if !test.stalls {
			time.AfterFunc(2*limit, cancel)
		}
		var w watchdog
		done := thread.Disposable(func() {
			w.attach()
			test.work(ctx, &w)
		})
		waiting, giveUp := context.WithTimeout(t.Context(), maxDuration)
		if finished := w.await(waiting, done, limit); finished == test.stalls || waiting.Err() != nil {
			t.Errorf("%s: finished is %t (%v)", name, finished, waiting.Err())
		}
		giveUp()
		cancel()
	}
}

func TestAKillThatIsOnlySlowStaysClean(t *testing.T) {
	t.Parallel()
	cmd, processes := tree(t, "sleep 300; exit 3", 2)
	// The thread of a goroutine that waits for a timer looks like that of one that waits for the scheduler.
	starve := sync.OnceFunc(func() { time.Sleep(stallTimeout + time.Second) })
	find := func() ([]proc.Process, error) {
		starve()
		return alive(processes), nil
	}
	result, err := Cleanly(t.Context(), Target{Find: find, RuntimeKills: everything})
	if _ = cmd.Wait(); err != nil || result.Fallback != nil || cmd.ProcessState.ExitCode() != exitStatus {
		t.Errorf("got %+v, %v, %s", result, err, cmd.ProcessState)
	}
}
