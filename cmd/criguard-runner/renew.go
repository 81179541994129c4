package main

import (
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/criguard/criguard/runtime/resident/wire"
)

// The runner executes itself again at its start, to set up Go's runtime, and then
// now and again, to drop its garbage. A collection would double its memory for good.

const (
	// maxGarbage is how many bytes the runner allocates before it renews itself.
	maxGarbage = 128 << 10
	// probesVariable comes first in a renewed runner's environment, with seven numbers for each open command.
	probesVariable = "CRIGUARD_RUNNER_PROBES="
	// savedPrefix hides each of the container's variables from Go's runtime.
	savedPrefix = "_"
)

// goSettings keep Go's runtime to its fewest threads, from opening files, and from huge pages, which
// would cost the pod 4 MiB. PR_SET_THP_DISABLE would do that too, but the commands would inherit it.
var goSettings = []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1,containermaxprocs=0,updatemaxprocs=0,disablethp=1"}

// renew returns only if it fails. The process keeps its children, and stays their subreaper.
func renew(environment []string, probes []probe) error {
	state := []byte(probesVariable)
	for _, p := range probes {
		discards := 0
		if p.discards {
			discards = 1
		}
		for _, n := range [...]int{int(p.id), p.pid, p.pidfd, p.outputs[0], p.outputs[1], int(time.Until(p.deadline).Milliseconds()), discards} {
			state = append(strconv.AppendInt(state, int64(n), 10), ' ')
		}
		p.setFlags(0)
		defer p.setFlags(syscall.FD_CLOEXEC)
	}
	own := append(append(make([]string, 0, 1+len(goSettings)+len(environment)), string(state)), goSettings...)
	for _, variable := range environment {
		own = append(own, savedPrefix+variable)
	}
	// The program is no longer at any path.
	return syscall.Exec("/proc/self/exe", []string{wire.Name}, own)
}

// resume undoes renew. It reports false in a runner that the runtime has just started.
func resume(own []string) (environment []string, probes []probe, renewed bool) {
	if len(own) <= len(goSettings) || !strings.HasPrefix(own[0], probesVariable) {
		return own, nil, false
	}
	environment = own[1+len(goSettings):]
	for i, variable := range environment {
		environment[i] = strings.TrimPrefix(variable, savedPrefix)
	}
	var n [7]int
	for i, field := range strings.Fields(own[0][len(probesVariable):]) {
		if n[i%len(n)], _ = strconv.Atoi(field); i%len(n) == len(n)-1 {
			p := probe{id: uint32(n[0]), pid: n[1], pidfd: n[2], outputs: [2]int{n[3], n[4]}, deadline: time.Now().Add(time.Duration(n[5]) * time.Millisecond)}
			p.discards = n[6] == 1
			p.setFlags(syscall.FD_CLOEXEC)
			probes = append(probes, p)
		}
	}
	return environment, probes, true
}

func (p probe) setFlags(flags uintptr) {
	for _, fd := range [...]int{p.pidfd, p.outputs[0], p.outputs[1]} {
		// It fails for one that is closed.
		_, _, _ = syscall.RawSyscall(syscall.SYS_FCNTL, uintptr(fd), syscall.F_SETFD, flags)
	}
}

// garbageOf is about what one start allocates.
func garbageOf(environment []string, payload []byte) int {
	size := 2<<10 + 4*len(payload)
	for _, variable := range environment {
		size += len(variable) + 16
	}
	return size
}
