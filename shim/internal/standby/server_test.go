package standby

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
)

type hungProcess struct {
	*process.Forwarded
	killed atomic.Bool
}

func (p *hungProcess) Kill(context.Context) error {
	p.killed.Store(true)
	return nil
}

func TestStandbyKillsAnOrphanOnlyIfCriguardStaysAway(t *testing.T) {
	for away, want := range map[time.Duration]bool{2 * time.Minute: false, 3 * time.Minute: true} {
		synctest.Test(t, func(t *testing.T) {
			t.Helper()
			p := &hungProcess{Forwarded: process.Detached()}
			release := hold(process.OrphanedExec{
				Timeout: 30 * time.Second, Checkpoint: process.Checkpoint{NotBefore: proc.Now()},
				Resume: func(*index.Container) (process.Process, error) { return p, nil },
			})
			time.Sleep(away)
			release()
			if time.Sleep(time.Hour); p.killed.Load() != want {
				t.Errorf("after %s: killed is not %t", away, want)
			}
		})
	}
}
