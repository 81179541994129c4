package execsync

import (
	"context"
	"time"

	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// upstream is the call that was forwarded to the runtime.
type upstream struct {
	stop context.CancelFunc
	// done is closed once reply and answered are set.
	done     chan struct{}
	reply    proxy.Reply
	answered time.Time
}

func startUpstream(ctx context.Context, raw []byte, forward proxy.Forward) *upstream {
	ctx, stop := context.WithCancel(ctx)
	u := &upstream{stop: stop, done: make(chan struct{})}
	go func() {
		defer close(u.done)
		if err := rescue.Run(func() { u.reply = forward(ctx, raw) }); err != nil {
			u.reply.Err = err
		}
		u.answered = time.Now()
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

// await waits for the reply for at most d, and reports whether it has come.
func (u *upstream) await(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-u.done:
		return true
	case <-timer.C:
		return false
	}
}

// close cancels the call if it is still open, and waits for it to return.
func (u *upstream) close() {
	u.stop()
	<-u.done
}
