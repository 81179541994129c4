package shim

import (
	"os"
	"runtime"
	"sync"
	"time"
)

const (
	// maxProcs keeps a node with many cores from costing more memory, which Go sets aside for each.
	maxProcs = 4
	// calm is how long after the last hurry one thread is enough again.
	calm = 10 * time.Second
)

// pace runs Go code on one thread while calls are only passed on, as waking a
// second costs more than the work. Kills get more, so that they hold up no call.
// A nil pace changes nothing.
type pace struct {
	most int

	mu sync.Mutex
	// until is zero at rest.
	until time.Time
}

// newPace returns nil if the operator has chosen.
func newPace() *pace {
	if os.Getenv("GOMAXPROCS") != "" {
		return nil
	}
	return &pace{most: min(runtime.GOMAXPROCS(1), maxProcs)}
}

func (p *pace) hurry() {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.until.IsZero() {
		runtime.GOMAXPROCS(p.most)
		time.AfterFunc(calm, p.rest)
	}
	p.until = time.Now().Add(calm)
}

func (p *pace) rest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if left := time.Until(p.until); left > 0 {
		time.AfterFunc(left, p.rest)
		return
	}
	p.until = time.Time{}
	runtime.GOMAXPROCS(1)
}
