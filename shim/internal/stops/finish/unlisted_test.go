package finish

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/criguard/criguard/shim/config"
)

// In each of these the shim has died, and containerd lists "app" and "other" as exited.
// Both still run, and their pod has a grace period of 200 s.
func TestEndingsOfAContainerThatIsNotListed(t *testing.T) {
	for name, test := range map[string]struct {
		play                 func(context.Context, *node)
		events, acts, stalls string
	}{
		"its sandbox is stopped": {
			play: func(ctx context.Context, n *node) {
				n.containers["other"].dead = true
				n.stopPod(ctx)
				n.stopPod(ctx)
			},
			events: "criguard signals app at 0, the pod gets Aborted at 119, criguard kills app at 200, criguard kills pod at 200, the pod gets OK at 200",
			acts:   "enforce:signal enforce:kill_container enforce:kill_container",
		},
		"it is stopped": {
			play:   func(ctx context.Context, n *node) { n.stop(ctx, "app", 5) },
			events: "criguard signals app at 0, criguard kills app at 5, app gets OK at 5", acts: "enforce:signal enforce:kill_container",
		},
		"it is stopped, and still listed as running": {
			play: func(ctx context.Context, n *node) {
				n.listLags, n.containers["app"].exited = true, false
				n.stop(ctx, "app", 5)
			},
			events: "criguard signals app at 0, criguard kills app at 5, app gets OK at 5", acts: "enforce:signal enforce:kill_container",
		},
		"its sandbox is stopped, and it is still listed as running": {
			play: func(ctx context.Context, n *node) {
				n.listLags, n.containers["other"].dead = true, true
				*n.containers["app"] = container{mode: config.Enforce, obeys: true}
				n.stopPod(ctx)
			},
			events: "criguard signals app at 0, criguard kills pod at 0, the pod gets OK at 0", acts: "enforce:signal enforce:kill_container",
		},
		"it is replaced, and obeys": {
			play: func(ctx context.Context, n *node) {
				n.containers["app"].obeys = true
				n.replace(ctx)
			},
			events: "criguard signals app at 0, its successor gets OK at 0", acts: "enforce:signal",
		},
		"it is replaced, and outlives SIGKILL": {
			play: func(ctx context.Context, n *node) {
				n.containers["app"].blocked = true
				n.replace(ctx)
				n.replace(ctx)
			},
			events: "criguard signals app at 0, criguard kills app at 200, its successor gets OK at 200, its successor gets OK at 200",
			acts:   "enforce:signal enforce:kill_container", stalls: "app: state D",
		},
		"it is replaced, and cannot be signalled": {
			play: func(ctx context.Context, n *node) {
				n.signalErr = errors.New("unknown")
				n.replace(ctx)
			},
			events: "criguard kills app at 200, its successor gets OK at 200", acts: "enforce:kill_container",
		},
		"an operator shortens its grace period": {
			play: func(ctx context.Context, n *node) {
				time.AfterFunc(10050*time.Millisecond, func() { n.stop(ctx, "app", 0) })
				n.replace(ctx)
			},
			events: "criguard signals app at 0, criguard kills app at 10, app gets OK at 10, its successor gets OK at 10", acts: "enforce:signal enforce:kill_container",
		},
		"its pod is deleted with no grace": {
			play: func(ctx context.Context, n *node) {
				n.deleted = true
				n.replace(ctx)
			},
			events: "criguard signals app at 0, criguard kills app at 10, its successor gets OK at 10", acts: "enforce:signal enforce:kill_container",
		},
		"the bypass comes on": {
			play: func(ctx context.Context, n *node) {
				n.after(10050*time.Millisecond, func() { n.containers["app"].mode = config.Off })
				n.replace(ctx)
			},
			events: "criguard signals app at 0, its successor gets OK at 10", acts: "enforce:signal",
		},
		"in mode audit": {
			play: func(ctx context.Context, n *node) {
				n.containers["app"].mode, n.containers["other"].dead = config.Audit, true
				n.stopPod(ctx)
			},
			events: "the pod gets OK at 0", acts: "audit:signal",
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				onNode(t, "app other", func(n *node) {
					n.stuck, n.pause.exited = false, true
					n.containers["app"].exited, n.containers["other"].exited = true, true
					test.play(t.Context(), n)
					n.want(t, test.events)
					n.wantReport(t, "", test.acts)
					n.wantStalls(t, test.stalls)
				})
			})
		})
	}
}
