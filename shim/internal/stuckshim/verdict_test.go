package stuckshim

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/criguard/criguard/shim/config"
)

func TestShimIsKilledOnlyIfEveryContainerIsInEnforce(t *testing.T) {
	members := []member{{mode: config.Enforce, stopped: true}, {mode: config.Audit, stopped: true}}
	for n, want := range map[int]verdict{1: killShim, 2: auditShim} {
		if got, _ := judge(members[:n], config.Enforce, minSilence); got != want {
			t.Errorf("with %d containers: got %d", n, got)
		}
	}
}

func TestAnAppThatCouldNotBeRestartedIsLeftRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		onNode(t, "app other", func(n *node) {
			n.blamed = true
			n.stop(t.Context(), "app", 5)
			n.want(t, "app gets DeadlineExceeded at 11")
			n.wantReport(t, "left running", "")

			// Now kubelet ends the pod, for a reason that its spec does not show.
			n.stopPod(t.Context())
			together(t.Context(), n, timedStop{"app", 0, 5}, timedStop{"other", 0, 5})
			time.Sleep(time.Minute)
			n.wantReport(t, "", "enforce:signal enforce:signal enforce:kill_container enforce:kill_container enforce:kill_shim")
		})
	})
}

func TestShimIsNotKilledForACallerThatLeavesAtTheLastMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		onNode(t, "app", func(n *node) {
			ctx, cancel := context.WithTimeout(t.Context(), 42500*time.Millisecond)
			defer cancel()
			n.stop(ctx, "app", 30)
			n.want(t, "criguard signals app at 11, criguard kills app at 41, app gets DeadlineExceeded at 42")
		})
	})
}
