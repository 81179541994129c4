package shim

import (
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"time"
)

const (
	// maxProcs does not follow the cores. More would cost memory, which Go sets aside
	// for each, and with fewer a call would wait behind kills that sleep in the kernel.
	maxProcs = 4
	// idleAfter is how long after the last Raise one thread is enough again.
	idleAfter = 10 * time.Second
)

// procLimiter runs Go code on one thread while calls are only passed on, as waking a
// second costs more than the work. Kills get more, so that they hold up no call.
// A nil procLimiter changes nothing.
type procLimiter struct {
	mu sync.Mutex
	// until is zero at rest.
	until time.Time
}

// newProcLimiter returns nil if the operator has chosen.
func newProcLimiter() *procLimiter {
	if os.Getenv("GOMAXPROCS") != "" {
		return nil
	}
	runtime.GOMAXPROCS(1)
	return &procLimiter{}
}

// Raise gives Go more threads for a while.
func (p *procLimiter) Raise() {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.until.IsZero() {
		runtime.GOMAXPROCS(maxProcs)
		time.AfterFunc(idleAfter, p.rest)
	}
	p.until = time.Now().Add(idleAfter)
}

func (p *procLimiter) rest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if left := time.Until(p.until); left > 0 {
		time.AfterFunc(left, p.rest)
		return
	}
	p.until = time.Time{}
	runtime.GOMAXPROCS(1)
}

// keepHeapSmall trades about 3 MiB for a few percent of criguard's CPU time, unless the operator has chosen.
func keepHeapSmall() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}
