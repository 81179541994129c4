package shim

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/runtime/cri"
)

const (
	// DefaultListen is criguard's socket unless told otherwise.
	DefaultListen = "/run/criguard/cri.sock"
	// DefaultStateDir is criguard's state folder unless told otherwise.
	DefaultStateDir = "/var/lib/criguard"

	// kubelet picks its stats provider by whether its endpoint ends in crioSuffix.
	crioSuffix = "run/crio/crio.sock"
	crioLink   = "/run/criguard/" + crioSuffix

	maxStartAllowance = 24 * time.Hour
)

// Options configure a Shim.
type Options struct {
	// Listen is criguard's socket, as unix:///path or a plain path.
	Listen string
	// RuntimeEndpoint is the runtime's socket, in the same form. If it is
	// empty, the runtime is looked for where the known ones listen.
	RuntimeEndpoint string
	StateDir        string
	// StartAllowance is how long past its timeout a command may take to start.
	// Nil waits until just before the caller's own deadline.
	StartAllowance *time.Duration
	// ShowArgs puts command arguments, which may hold secrets, in errors and logs.
	ShowArgs bool
	Log      *zap.Logger
}

// sockets checks the options, and returns criguard's socket and those that
// may be the runtime's.
func (o Options) sockets() (own string, runtimes []string, err error) {
	if a := o.StartAllowance; a != nil && (*a < 0 || *a > maxStartAllowance) {
		return "", nil, fmt.Errorf("start allowance %s: want 0s to %s", *a, maxStartAllowance)
	}
	if o.StateDir == "" {
		return "", nil, errors.New("state folder: the path is empty")
	}
	if own, err = cri.SocketPath(o.Listen); err != nil {
		return "", nil, fmt.Errorf("listen address: %w", err)
	}
	runtimes = cri.WellKnownSockets()
	if o.RuntimeEndpoint != "" {
		path, err := cri.SocketPath(o.RuntimeEndpoint)
		if err != nil {
			return "", nil, fmt.Errorf("runtime endpoint: %w", err)
		}
		runtimes = []string{path}
	}
	return own, runtimes, notSelf(runtimes, own)
}

func notSelf(runtimes []string, own string) error {
	for _, path := range runtimes {
		if err := cri.NotSelf(path, own); err != nil {
			return err
		}
	}
	return nil
}
