//go:build e2e

package exec_test

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// strictProfile lets no confined process trace the container's. AppArmor always allows a tracer that is unconfined, as criguard is.
const strictProfile = `profile criguard-test flags=(attach_disconnected) {
  file, network, capability, signal, ptrace (read, readby),
  deny /etc/group r,
}`

func appArmor(profile *runtimeapi.SecurityProfile) node.PodOptions {
	return node.PodOptions{Adjust: func(c *runtimeapi.ContainerConfig) { c.GetLinux().GetSecurityContext().Apparmor = profile }}
}

func userNamespace() node.PodOptions {
	ids := []*runtimeapi.IDMapping{{HostId: 1 << 20, Length: 1 << 16}}
	own := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER, UsernsOptions: &runtimeapi.UserNamespace{Uids: ids, Gids: ids}}
	return node.PodOptions{
		AdjustPod: func(c *runtimeapi.PodSandboxConfig) { c.GetLinux().GetSecurityContext().NamespaceOptions = own },
		Adjust: func(c *runtimeapi.ContainerConfig) {
			c.GetLinux().GetSecurityContext().NamespaceOptions = own
			c.Mounts[0].UidMappings, c.Mounts[0].GidMappings = ids, ids
		},
	}
}

// stackLabels has the guest give execs a stacked label, as Ubuntu does with Linux 6.17. The default profile then denies signals between them.
func stackLabels(t *testing.T) {
	t.Helper()
	const setting = "/proc/sys/kernel/apparmor_restrict_unprivileged_unconfined"
	suite.Must(t, os.WriteFile(setting, []byte("1"), 0))
	t.Cleanup(func() { suite.Must(t, os.WriteFile(setting, []byte("0"), 0)) })
}

func TestConfinedProbes(t *testing.T) {
	if !node.Systemd() || suite.Node.Runtime() != node.Containerd {
		t.Skip("it loads an AppArmor profile, so it runs only in the guest of make test-vm, on the pinned containerd")
	}
	load := exec.CommandContext(t.Context(), "apparmor_parser", "--replace")
	load.Stdin = strings.NewReader(strictProfile)
	suite.Output(t, load)
	// A user namespace may mount these only beside a mount of them that nothing covers, and the node covers parts of its own.
	for _, filesystem := range []string{"proc", "sysfs"} {
		dir := t.TempDir()
		suite.Must(t, syscall.Mount(filesystem, dir, filesystem, 0, ""))
		t.Cleanup(func() { suite.Must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	}
	const stacked = "a stacked label"
	const script = "cat /proc/self/attr/current /proc/self/uid_map; id -u; cat /etc/group >/dev/null; true"
	for _, runner := range []string{"runtime", "resident"} {
		guard := suite.Operate(t, "exec: {runner: "+runner+", "+suite.BriefGrace+"}")
		for name, test := range map[string]struct {
			pod  node.PodOptions
			want string
			// resident is whether it can have that runner.
			resident bool
		}{
			"the default profile": {appArmor(&runtimeapi.SecurityProfile{}), "cri-containerd.apparmor.d (enforce)", true},
			stacked:               {appArmor(&runtimeapi.SecurityProfile{}), "cri-containerd.apparmor.d//&unconfined", true},
			"its own profile":     {appArmor(&runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: "criguard-test"}), "Permission denied", false},
			"a user namespace":    {userNamespace(), "1048576", false},
		} {
			t.Run(runner+", "+name, func(t *testing.T) {
				if name == stacked {
					stackLabels(t)
				}
				c, ctx, ran := suite.Pod(t, test.pod), suite.Context(t, waitTimeout), guard.Status(t).GetResidentRunner().GetRan()
				direct, guarded := suite.Exec(ctx, suite.Node.Direct, c.ID, 60, "sh", "-c", script), suite.Exec(ctx, guard.Client, c.ID, 60, "sh", "-c", script)
				if suite.WantText(t, guarded.String(), test.want); direct.Reply.String() != guarded.Reply.String() {
					t.Errorf("direct: %s\nguarded: %s", direct, guarded)
				}
				if resident := guard.Status(t).GetResidentRunner().GetRan() > ran; resident != (test.resident && runner == "resident") {
					t.Errorf("the resident runner ran it: %t", resident)
				}
				r := suite.Probe{Script: "/bin/sleep 300 | cat; true"}.Run(ctx, guard.Client, c)
				r.WantTimeout(t, timeouts.RanTooLong)
				r.WantOnTime(t)
				suite.AwaitRunning(t, c, "/bin/sleep 300", 0)
				suite.AwaitRunning(t, c, "cat", 0)
				suite.WantZombies(t, c, 0)
			})
		}
	}
}
