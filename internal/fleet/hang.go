package fleet

import (
	"path"
	"slices"
	"strings"
)

// Hang says whether a check that stalls can keep kubelet waiting past its timeout. containerd
// kills only a probe's first process, and then waits for any child that holds its output.
type Hang string

const (
	// NoHang means that the probe is a lone program.
	NoHang Hang = "no"
	// HangsIfScript means that the spec does not tell what the probe's program is.
	HangsIfScript Hang = "if_script"
	// MayHang means that the probe is a shell or a script.
	MayHang Hang = "may_hang"
)

var (
	shells = []string{"sh", "ash", "dash", "bash", "ksh", "zsh"}
	// parents run other programs as their children.
	parents          = []string{"timeout", "flock", "sudo", "su", "xargs", "python", "python2", "python3", "perl", "ruby"}
	scriptExtensions = []string{".sh", ".bash", ".py", ".pl", ".rb"}
	// lonePrograms are common in probes, and start no other.
	lonePrograms = []string{
		"cat", "curl", "etcdctl", "grep", "grpc-health-probe", "grpc_health_probe", "ls", "mariadb-admin", "mongosh", "mysqladmin",
		"nc", "pg_isready", "pgrep", "pidof", "redis-cli", "stat", "test", "true", "valkey-cli", "wget",
	}
)

func worse(a, b Hang) Hang {
	order := []Hang{NoHang, HangsIfScript, MayHang}
	return order[max(slices.Index(order, a), slices.Index(order, b))]
}

func hangOf(command []string) Hang {
	if len(command) == 0 {
		return HangsIfScript
	}
	switch program := path.Base(command[0]); {
	case program == "env" || program == "busybox":
		return hangOf(slices.DeleteFunc(slices.Clone(command[1:]), func(word string) bool { return strings.Contains(word, "=") }))
	case slices.Contains(shells, program):
		return hangOfShell(command[1:])
	case slices.Contains(parents, program), slices.Contains(scriptExtensions, path.Ext(program)):
		return MayHang
	case slices.Contains(lonePrograms, program):
		return NoHang
	default:
		return HangsIfScript
	}
}

// hangOfShell looks past a shell only if all that it does is to replace itself with a program.
func hangOfShell(args []string) Hang {
	if len(args) != 2 || !strings.HasPrefix(args[0], "-") || !strings.Contains(args[0], "c") {
		return MayHang
	}
	command, replaces := strings.CutPrefix(strings.TrimSpace(args[1]), "exec ")
	if !replaces || strings.ContainsAny(command, "|&;`(\n") {
		return MayHang
	}
	return hangOf(strings.Fields(command))
}
