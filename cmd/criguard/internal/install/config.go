package install

import (
	"fmt"

	"github.com/criguard/criguard/shim/config"
)

// configFormat names the mode twice, so that a change of it shows.
const configFormat = `# criguard's settings, installed with mode %[1]s. After a change: systemctl reload criguard
exec:
  # audit only records the probes that overrun their timeout; enforce ends them.
  mode: %[1]s
`

func newConfig(enforce bool) string {
	return fmt.Sprintf(configFormat, modeName(enforce))
}

func modeName(enforce bool) string {
	if enforce {
		return "enforce"
	}
	return "audit"
}

// planConfig returns the step that writes the file if there is none, and the
// mode that the file will then have.
func (m *Machine) planConfig(enforce bool) (steps []step, mode string, err error) {
	if !m.exists(config.SystemFile) {
		return m.writing(config.SystemFile, newConfig(enforce)), modeName(enforce), nil
	}
	c, err := config.Load(m.Root + config.SystemFile)
	if err != nil {
		return nil, "", fmt.Errorf("%w\nMend or remove the file; nothing was changed", err)
	}
	mode = fmt.Sprint(c.Exec.Base().Mode)
	fmt.Fprintf(m.Out, "Keeping %s.\n", config.SystemFile)
	if enforce && mode != modeName(enforce) {
		fmt.Fprintln(m.Out, "--enforce applies to a new file only: set exec.mode there, and run 'systemctl reload criguard'.")
	}
	return nil, mode, nil
}

// configIsOurs reports whether the file is as install wrote it.
func (m *Machine) configIsOurs() bool {
	text := m.read(config.SystemFile)
	return text == newConfig(false) || text == newConfig(true)
}
