package socket

import "github.com/criguard/criguard/runtime/crio"

const (
	// Default is criguard's socket unless it is told otherwise.
	Default = "/run/criguard/cri.sock"
	// CRIOLink leads to Default. On CRI-O kubelet needs an endpoint that ends as this one does.
	CRIOLink = "/run/criguard/" + crio.EndpointSuffix
)

// These paths are beside criguard's socket. That is in memory on a node, so a full or hung disk does not affect them.

// StandbyOf returns the standby's socket.
func StandbyOf(own string) string {
	return own + ".standby"
}

// ExecsOf returns the directory of the execs' FIFOs.
func ExecsOf(own string) string {
	return own + ".execs"
}

// RunnersOf returns the directory of the resident runner's copies.
func RunnersOf(own string) string {
	return own + ".runner"
}
