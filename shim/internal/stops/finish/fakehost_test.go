package finish

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/pods"
)

// This file has what the finisher sees of the fake node past CRI.

func (n *node) Mode(c *index.Container) config.Mode {
	mode := config.Enforce
	n.locked(func() {
		if named := n.containers[c.Name]; named != nil {
			mode = named.mode
		}
	})
	return mode
}

func (n *node) Checkpointing() bool { return n.is(&n.checkpointing) }

func (n *node) Pod(index.Pod) *pods.Pod {
	if n.is(&n.deleted) {
		return &pods.Pod{GraceEnds: n.began}
	}
	return nil
}

func (n *node) Event(_ index.Pod, _, reason, _ string) {
	n.locked(func() { n.told = append(n.told, reason) })
}

func (n *node) IsContainerd() bool { return !n.isCRIO }

func (n *node) FindShim(string, *index.Container) (Shim, error) { return shim{n}, n.findErr }

func (n *node) Remains(_ context.Context, c index.Container) *index.Container {
	if !n.Alive(&c) {
		return nil
	}
	return &c
}

// CheckSignal passes where a real signal is refused, as under AppArmor.
func (n *node) CheckSignal(context.Context, *index.Container) (err error) {
	n.locked(func() { err = n.killFails })
	if status.Code(err) == codes.Unknown {
		return nil
	}
	return err
}

func (n *node) Alive(c *index.Container) (alive bool) {
	n.locked(func() { alive = !n.byID(c.ID).dead })
	return alive
}

func (n *node) Signal(_ context.Context, c *index.Container) error {
	if n.signalErr == nil {
		n.locked(func() { n.signal("criguard", c.ID) })
	}
	return n.signalErr
}

func (n *node) Kill(_ context.Context, c *index.Container) error {
	n.locked(func() { n.kill("criguard", c.ID) })
	return nil
}

func (n *node) PodFrozen(*index.Container) bool { return n.is(&n.frozen) }

func (n *node) ThawPod(*index.Container) error {
	n.locked(func() {
		n.note("criguard thaws the pod")
		n.frozen = false
		n.settle()
	})
	return nil
}

func (n *node) Obstacle(c *index.Container) (o Obstacle) {
	n.locked(func() {
		switch c := n.byID(c.ID); {
		case n.frozen:
			o = Obstacle{Cause: "frozen", Frozen: true}
		case c.blocked:
			o.Cause = "state D"
		case c.dead:
			o.Cause = "not deleted"
		}
	})
	return o
}

type shim struct {
	*node
}

func (shim) PID() int { return 7 }

func (s shim) Ping(ctx context.Context) {
	s.locked(func() { s.pings++ })
	s.until(ctx, forever, s.answers)
}

func (s shim) CouldAnswer(context.Context) bool { return !s.is(&s.starved) }

func (s shim) IgnoresState(ctx context.Context) bool {
	return !s.until(ctx, stateTimeout, func() bool { return !s.stuck && !s.onlyPings || s.answersState })
}

func (s shim) AnswersFor(context.Context, *index.Container) bool { return !s.is(&s.killHangs) }

func (s shim) Exited(c *index.Container) bool { return !s.Alive(c) }

func (s shim) ServesOnly([]string) error { return s.bystander }

func (s shim) Kill(context.Context, []string) error {
	s.locked(func() {
		if s.note("criguard kills the shim"); s.killErr != nil {
			return
		}
		s.stuck = false
		s.kill("the shim's end", "pod")
		for id := range s.containers {
			s.kill("the shim's end", id)
		}
	})
	return s.killErr
}
