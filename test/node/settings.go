package node

import (
	"os"
	"strconv"
	"time"
)

// The environment variables that steer a node. docs/testing.md describes them.
const (
	envRuntimes = "CRIGUARD_TEST_RUNTIMES"
	envOCI      = "CRIGUARD_TEST_OCI"
	envTools    = "CRIGUARD_TEST_TOOLS"
	envSystemd  = "CRIGUARD_TEST_SYSTEMD"
	envRace     = "CRIGUARD_TEST_RACE"
	envScale    = "CRIGUARD_TEST_SCALE"
)

// Systemd reports whether containers get their cgroups from systemd. The node
// then shares the machine's PID and cgroup namespaces, as systemd must see its
// processes. That is for a machine that is itself thrown away.
func Systemd() bool {
	return os.Getenv(envSystemd) != ""
}

// Scale stretches a time limit for a slow machine.
func Scale(d time.Duration) time.Duration {
	factor, err := strconv.Atoi(os.Getenv(envScale))
	if err != nil || factor < 1 {
		return d
	}
	return d * time.Duration(factor)
}
