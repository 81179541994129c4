package main

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestCPUTimeIsTheProcessClock(t *testing.T) {
	own := func() time.Duration {
		var now unix.Timespec
		if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now); err != nil {
			t.Fatal(err)
		}
		return time.Duration(now.Nano())
	}
	before := own()
	got, err := cpuTime(os.Getpid())
	if after := own(); err != nil || got < before || got > after {
		t.Errorf("got %s and %v, want %s to %s", got, err, before, after)
	}
}
