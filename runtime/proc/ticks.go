package proc

import (
	"time"

	"golang.org/x/sys/unix"
)

// tick is USER_HZ, which is 100 on every architecture that Go runs Linux on.
const tick = 10 * time.Millisecond

// Ticks is a moment as /proc gives start times: hundredths of a second since
// boot, rounded down.
type Ticks uint64

// Now returns the start time of a process that is born at this moment.
func Now() Ticks {
	var ts unix.Timespec
	// This clock exists on every kernel that Go supports.
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &ts)
	return SinceBoot(time.Duration(ts.Nano()))
}

// SinceBoot converts a reading of the kernel's boot time clock.
func SinceBoot(d time.Duration) Ticks {
	return Ticks(d / tick)
}

// Add returns the moment d after t, rounded up.
func (t Ticks) Add(d time.Duration) Ticks {
	return t + Ticks((d+tick-1)/tick)
}

// Until returns how long it is until t, which is negative once t has passed.
func (t Ticks) Until() time.Duration {
	return time.Duration(int64(t)-int64(Now())) * tick
}

// Time converts t, which is not in the future, to within one tick.
func (t Ticks) Time() time.Time {
	return time.Now().Add(-time.Duration(Now()-t) * tick)
}
