package install

import (
	"fmt"
	"os"
	"strings"

	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/runtime/crio"
	"github.com/criguard/criguard/shim"
)

const (
	// runDir holds criguard's socket, and the link to it.
	runDir = "/run/criguard/"

	// pinFile is the unit's EnvironmentFile.
	pinFile   = "/etc/criguard/runtime.env"
	pinFormat = `# Written by 'criguard install': the runtime that kubelet used until then.
CRIGUARD_RUNTIME_ENDPOINT="unix://%s"
`
)

// isCriguard reports whether an endpoint of kubelet's leads to criguard.
func isCriguard(endpoint string) bool {
	path, err := cri.SocketPath(endpoint)
	// While criguard is down, its path may be a link to the runtime's socket.
	_, notLink := os.Readlink(shim.DefaultListen)
	return err == nil && (strings.Contains(path, runDir) || notLink != nil && cri.SameSocket(path, shim.DefaultListen))
}

// endpointFor returns the endpoint of criguard's that kubelet treats as it does current.
func endpointFor(current string) string {
	if strings.HasSuffix(current, crio.EndpointSuffix) {
		return "unix://" + runDir + crio.EndpointSuffix
	}
	return "unix://" + shim.DefaultListen
}

// pin returns the content of pinFile for a socket.
func pin(socket string) string {
	return fmt.Sprintf(pinFormat, envEscape(socket))
}

// envEscape prepares a value for the double quotes of an environment file.
func envEscape(value string) string {
	return strings.NewReplacer(`\`, `\\`, `"`, `\"`, "$", `\$`, "`", "\\`").Replace(value)
}

// pinIsOurs reports whether install wrote pinFile.
func (m *Machine) pinIsOurs() bool {
	header, _, _ := strings.Cut(pinFormat, "\n")
	return strings.HasPrefix(m.read(pinFile), header)
}
