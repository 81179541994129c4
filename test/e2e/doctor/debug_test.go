//go:build e2e

package doctor_test

import (
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

func killSleeps(c *node.Container) {
	for _, p := range suite.Running(c, "/bin/sleep 300") {
		_ = syscall.Kill(p.PID, syscall.SIGKILL) // it may have ended with its exec
	}
}

// enterDebugPod is a script that gives its command the namespaces of `kubectl debug node`: it joins
// the cgroups of the process $1 and makes a cgroup namespace there, as a runtime does on cgroup v2,
// and then takes a root with nothing but /proc, the program $2, and the node's root at /host.
const enterDebugPod = `set -e
pid=$1 program=$2 root=$3; shift 3
while IFS=: read -r _ controllers path; do
	for dir in "${controllers#name=}" unified; do
		procs=/sys/fs/cgroup/$dir$path/cgroup.procs
		if [ -e "$procs" ]; then echo $$ >"$procs"; break; fi
	done
done </proc/$pid/cgroup
mount -t tmpfs none "$root"
mount --make-unbindable "$root"
mkdir "$root/proc" "$root/host"
cp "$program" "$root/criguard"
mount --rbind /proc "$root/proc"
mount --rbind / "$root/host"
exec unshare --cgroup "$@" chroot "$root" /criguard doctor -o json`

// doctorInDebugPod runs doctor with no flags, in the cgroups of pod, and under wrapper.
func doctorInDebugPod(t *testing.T, pod *node.Container, wrapper ...string) (r report) {
	t.Helper()
	command := []string{"unshare", "--mount", "--propagation", "private", "sh", "-c", enterDebugPod, "sh", strconv.Itoa(pod.Init), suite.Node.Criguard(), t.TempDir()}
	out, stderr, exit := run(t, slices.Concat(command, wrapper)...)
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		t.Fatalf("%v: exit %d: %s%s", err, exit, out, stderr)
	}
	return r
}

func TestFromADebugPod(t *testing.T) {
	leaking := leftover{script: "/bin/sleep 300; true", times: 1, sleeps: 1}.start(t)
	debug := suite.Pod(t, node.PodOptions{PIDs: node.HostPIDs})
	// Only a leak that has settled is reported.
	var r report
	suite.Eventually(t, waitTimeout, func() error {
		r = doctorInDebugPod(t, debug)
		r.want(t, "containers", "ok", "2 containers run")
		if !t.Failed() && r.about("leaks", leaking) == "" {
			time.Sleep(node.Scale(300 * time.Millisecond))
			return errors.New("doctor reports no leak")
		}
		return nil
	})
	suite.WantText(t, r.about("leaks", leaking), "failure: execs have left 1 process")
	r.want(t, "zombies", "ok", "")
	r.want(t, "shims", "ok", "")

	// Without --profile=sysadmin the pod lacks this, and cannot see the leak's pipe.
	r = doctorInDebugPod(t, debug, "setpriv", "--bounding-set", "-all,+sys_chroot,+dac_override")
	r.wantUnchecked(t, "leaks")
	suite.WantText(t, r.about("leaks", leaking), "CAP_SYS_PTRACE")
}

func TestWhatOnlyTheDaemonKnows(t *testing.T) {
	// A plugin's start restarts the runtime, which no other test may be using.
	if suite.Node.Runtime() != node.Plugin {
		t.Parallel()
	}
	guard := suite.Brief(t)
	killed, passing, missing := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{})
	ctx := suite.Context(t, waitTimeout)
	if r := (suite.Probe{Script: "/bin/sleep 0.1 >/dev/null 2>&1 &"}).Repeat(ctx, guard.Client, passing); !r.Passed() {
		t.Fatal(r)
	}
	suite.Exec(ctx, guard.Client, missing.ID, 5, "/bin/nonesuch")
	// The first sleep has lost its parent by the deadline.
	suite.Probe{Script: "(/bin/sleep 300 &); /bin/sleep 300"}.Repeat(ctx, guard.Client, killed)
	suite.AwaitRunning(t, killed, "/bin/sleep 300", 0)

	r := doctor(t, "--state-dir", guard.StateDir)
	suite.WantText(t, r.about("zombies", killed), "1 zombie that criguard killed at a timeout: sleep[")
	suite.WantText(t, r.about("zombies", passing), "1 zombie: sleep[")
	suite.WantText(t, r.about("probes", missing), `warning: a probe cannot run, as container app has no program "nonesuch"`)
	if found := r.of("probes"); len(found) != 1 || strings.Contains(r.about("zombies", killed), "zombie:") {
		t.Errorf("want only that probe and that zombie, got %+v", r.Findings)
	}
}
