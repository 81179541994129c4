package containerd

import (
	"context"
	"runtime"
	"sync"
	"time"
)

const (
	// startsPerCore is enough starts at a time to keep the cores busy.
	startsPerCore = 2
	// turnLength is several times what a start takes. One that is slow for another
	// reason than the node's CPU keeps no other waiting for longer.
	turnLength = 200 * time.Millisecond
)

// turns paces a burst of starts. Each is tens of milliseconds of runc's CPU time,
// so hundreds at once finish no sooner, and starve the commands that have started
// and every other call.
type turns chan struct{}

func newTurns() turns {
	return make(turns, startsPerCore*runtime.NumCPU())
}

// take waits for a turn, but no longer than maxWait or ctx. end gives it back early.
func (t turns) take(ctx context.Context, maxWait time.Duration) (end func()) {
	select {
	case t <- struct{}{}:
	case <-time.After(maxWait):
		return func() {}
	case <-ctx.Done():
		return func() {}
	}
	giveBack := sync.OnceFunc(func() { <-t })
	timer := time.AfterFunc(turnLength, giveBack)
	return func() {
		timer.Stop()
		giveBack()
	}
}
