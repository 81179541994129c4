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
	// calm is how long after the last Raise one thread is enough again.
	calm = 10 * time.Second
)

// pace runs Go code on one thread while calls are only passed on, as waking a
// second costs more than the work. Kills get more, so that they hold up no call.
// A nil pace changes nothing.
type pace struct {
	mu sync.Mutex
	// until is zero at rest.
	until time.Time
}

// newPace returns nil if the operator has chosen.
func newPace() *pace {
	if os.Getenv("GOMAXPROCS") != "" {
		return nil
	}
	runtime.GOMAXPROCS(1)
	return &pace{}
}

// Raise gives Go more threads for a while.
func (p *pace) Raise() {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.until.IsZero() {
		runtime.GOMAXPROCS(maxProcs)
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

// keepHeapSmall trades about 3 MiB for a few percent of criguard's CPU time, unless the operator has chosen.
func keepHeapSmall() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}
