package install

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// dropInFile is named to sort after kubeadm's and anyone else's.
const dropInFile = "/etc/systemd/system/kubelet.service.d/zz-criguard.conf"

// A variable would not do in place of the copy: kubeadm's EnvironmentFile beats
// Environment=, and is rewritten at each upgrade.
const dropInFormat = `# Written by 'criguard install', and removed by 'criguard uninstall'.
# ExecStart is a copy of kubelet's own: if that changes, install again.
[Unit]
Wants=criguard.socket criguard.service
After=criguard.socket criguard.service

[Service]
ExecStart=
ExecStart=%s --container-runtime-endpoint=%s
`

func dropIn(command, endpoint string) string {
	return fmt.Sprintf(dropInFormat, command, endpoint)
}

// kubeletCommand returns the ExecStart that a unit's files come to without our
// drop-in, as it is written. It fails unless a flag at its end reaches kubelet.
func (m *Machine) kubeletCommand(files []string) (string, error) {
	var commands []string
	for i, path := range files {
		if path == dropInFile {
			continue
		}
		for _, command := range serviceValues(m.read(path), "ExecStart") {
			if i > 0 && filepath.Base(path) > filepath.Base(dropInFile) {
				return "", fmt.Errorf("%s sets ExecStart, and would override %s", path, filepath.Base(dropInFile))
			}
			if commands = append(commands, command); command == "" {
				commands = nil
			}
		}
	}
	if len(commands) != 1 {
		return "", fmt.Errorf("%s has %d ExecStart commands, not one", kubeletUnit, len(commands))
	}
	args := words(commands[0])
	// systemd.service(5) has the prefixes. The one left out, "|", asks for a shell.
	program := strings.TrimLeft(args[0], "@-:+!")
	switch {
	case strings.HasPrefix(program, "|") || !strings.HasPrefix(filepath.Base(program), "kubelet") || m.isScript(program):
		return "", fmt.Errorf("%s starts kubelet by way of %s", kubeletUnit, program)
	// The last is an open quote, or a stray backslash.
	case slices.Contains(args, "--") || slices.Contains(args, ";") || len(words(commands[0]+" flag")) == len(args):
		return "", fmt.Errorf("no flag can follow the ExecStart of %s", kubeletUnit)
	}
	return commands[0], nil
}

func (m *Machine) isScript(program string) bool {
	file, err := os.Open(m.Root + program)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 2))
	return string(start) == "#!"
}
