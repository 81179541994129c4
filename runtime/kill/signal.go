package kill

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

// Signal sends sig to p, and never to a later process with its pid. It is no error if p has gone.
func Signal(p proc.Process, sig unix.Signal) error {
	h, err := open(p)
	if errors.Is(err, proc.ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	defer h.close()
	if err := h.signal(sig); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("send signal %d to process %d: %w", sig, p.PID, err)
	}
	return nil
}
