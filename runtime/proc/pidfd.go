package proc

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Open returns a pidfd, which never comes to mean a later process with the same
// pid. It returns ErrGone if the pid no longer means id.
func Open(id ID) (*os.File, error) {
	fd, err := unix.PidfdOpen(id.PID, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil, ErrGone
	} else if err != nil {
		return nil, fmt.Errorf("open process %d: %w", id.PID, err)
	}
	// Non-blocking puts the file under Go's poller, so that waiting takes no thread.
	err = unix.SetNonblock(fd, true)
	file := os.NewFile(uintptr(fd), "pidfd")
	if err == nil {
		// The descriptor is of whichever process had the pid when it was
		// opened. If ours has it still, that was ours.
		var now Process
		if now, err = Read(id.PID); err == nil && now.ID != id {
			err = ErrGone
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}
