package install

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/criguard/criguard/shim/config"
)

// configFormat names the mode twice, so that a change of it shows.
const configFormat = `# criguard's settings, installed with mode %[1]s. After a change: systemctl reload criguard
exec:
  # audit only records the probes that overrun their timeout; enforce ends them.
  mode: %[1]s
`

const enforceEviction = `eviction:
  # audit only records a soft eviction that holds up a hard one; enforce preempts it.
  mode: enforce
`

var defaultModeFile = config.DefaultModeFile(config.SystemFile)

func newConfig(enforce bool) string {
	if enforce {
		return fmt.Sprintf(configFormat, config.Enforce) + enforceEviction
	}
	return fmt.Sprintf(configFormat, config.Audit)
}

func chosenMode(enforce bool) config.Mode {
	if enforce {
		return config.Enforce
	}
	return config.Audit
}

// planConfig returns the steps that write the file if there is none and record
// the node's default mode, and the mode that will then be in force. running says
// whether criguard already does, so that a repeat must not change its mode.
func (m *Machine) planConfig(enforce, running bool) (steps []step, mode config.Mode, err error) {
	mode = chosenMode(enforce)
	record := func(mode config.Mode) []step { return m.writing(defaultModeFile, string(mode)+"\n") }
	if !m.exists(config.SystemFile) {
		return slices.Concat(record(mode), m.writing(config.SystemFile, newConfig(enforce))), mode, nil
	}
	c, err := config.Load(m.Root + config.SystemFile)
	if err != nil {
		return nil, "", fmt.Errorf("%w\nFix or remove the file; nothing was changed", err)
	}
	fmt.Fprintf(m.Out, "Keeping %s.\n", config.SystemFile)
	// Load has read it without an error.
	recorded, _ := config.LoadDefaultMode(m.Root + config.SystemFile)
	switch inForce := c.Exec.Base().Mode; {
	case inForce == config.Enforce && (enforce || running && recorded == ""):
		return record(config.Enforce), inForce, nil
	case enforce:
		fmt.Fprintln(m.Out, "--enforce applies to a new file only: set exec.mode and eviction.mode there, and run 'systemctl reload criguard'.")
	}
	mode = cmp.Or(recorded, config.Audit)
	return record(mode), c.Exec.WithDefaultMode(mode, "").Base().Mode, nil
}

// configIsOurs reports whether the file is as install wrote it.
func (m *Machine) configIsOurs() bool {
	text := m.read(config.SystemFile)
	return text == newConfig(false) || text == newConfig(true)
}
