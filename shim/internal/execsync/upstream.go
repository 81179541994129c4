package execsync

import (
	"context"
	"time"

	"github.com/criguard/criguard/shim/internal/proxy"
)

// upstream is the call that was forwarded to the runtime.
type upstream struct {
	stop context.CancelFunc
	// done is closed once reply is set.
	done  chan struct{}
	reply proxy.Reply
}

func startUpstream(ctx context.Context, raw []byte, forward proxy.Forward) *upstream {
	ctx, stop := context.WithCancel(ctx)
	u := &upstream{stop: stop, done: make(chan struct{})}
	go func() {
		defer close(u.done)
		u.reply = forward(ctx, raw)
	}()
	return u
}

func (u *upstream) replied() bool {
	select {
	case <-u.done:
		return true
	default:
		return false
	}
}

// await waits for the reply, for at most d.
func (u *upstream) await(d time.Duration) {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-u.done:
	case <-timer.C:
	}
}

// close cancels the call if it is still open, and waits for it to return.
func (u *upstream) close() {
	u.stop()
	<-u.done
}
