package proc

import (
	"errors"
	"os"
	"strconv"
	"testing"
)

func TestOpenOfAPidThatHasBecomeAThreads(t *testing.T) {
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil || len(threads) < 2 {
		t.Fatalf("want the Go runtime's threads, got %v: %v", threads, err)
	}
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		if _, err := Open(ID{PID: tid, Start: 1}); !errors.Is(err, ErrGone) {
			t.Errorf("%d: got %v", tid, err)
		}
	}
}
