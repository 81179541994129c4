package proc

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLockLimitIsTheKernels(t *testing.T) {
	var want unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_LOCKS, &want); err != nil {
		t.Fatal(err)
	}
	if got, err := LockLimit(os.Getpid()); err != nil || got != want {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
}

func FuzzParseLockLimit(f *testing.F) {
	f.Add("Max locked memory  65536  65536  bytes\n", uint64(1<<52))
	f.Add("Max file locks", uint64(0))
	f.Fuzz(func(t *testing.T, rest string, soft uint64) {
		_, _ = parseLockLimit(rest)
		got, err := parseLockLimit(fmt.Sprintf("Limit  Soft Limit\nMax file locks   %-20d unlimited   locks\n%s", soft, rest))
		if err != nil || got != (unix.Rlimit{Cur: soft, Max: unix.RLIM_INFINITY}) {
			t.Errorf("got %v, %v", got, err)
		}
	})
}
