package install

import (
	"context"
	"errors"
	"os"

	"github.com/criguard/criguard/runtime/crio"
	"github.com/criguard/criguard/shim"
	"github.com/criguard/criguard/shim/state"
)

// standbyFiles are what failing open leaves, and what criguard has saved for it.
var standbyFiles = []string{shim.DefaultListen + ".held", runDir + crio.EndpointSuffix, state.DefaultDir.Standby()}

// retiringStandby returns the step that ends failing open. It must follow the stop
// of criguard's units, which starts the standby.
func (m *Machine) retiringStandby() step {
	return step{what: "stop " + standbyUnit + ", and remove its files", do: func(ctx context.Context) error {
		if m.hasSystemd() {
			u, err := showUnit(ctx, standbyUnit)
			if err == nil && (u.loaded || u.running) {
				_, err = systemctl(ctx, "stop", standbyUnit)
			}
			if err != nil {
				return err
			}
		}
		var failures []error
		// A socket in place of the link is that of a criguard that systemd does not run.
		if _, err := os.Readlink(m.Root + shim.DefaultListen); err == nil {
			failures = append(failures, os.Remove(m.Root+shim.DefaultListen))
		}
		for _, path := range standbyFiles {
			if m.exists(path) {
				failures = append(failures, os.RemoveAll(m.Root+path))
			}
		}
		return errors.Join(failures...)
	}}
}
