//go:build e2e

package restart_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	systemdPath = "/lib/systemd/systemd"
	service     = "criguard.service"
	socketUnit  = "criguard.socket"
	standbyUnit = "criguard-standby.service"
	unitSocket  = "/run/criguard/cri.sock"
)

// systemd is a user instance inside the node. It runs the package's units at
// the machine's own speed, which an emulated guest cannot.
type systemd struct {
	home string
}

func startSystemd(t *testing.T) systemd {
	t.Helper()
	if node.Systemd() {
		t.Skip("the install suite has the guest's own systemd")
	}
	if _, err := os.Stat(systemdPath); err != nil {
		suite.Missing(t, "systemd", err.Error())
	}
	s := systemd{home: t.TempDir()}
	log := filepath.Join(s.home, "log")
	units := map[string]string{"basic.target": "[Unit]\n"}
	// The units keep their settings. Only what they name of the machine's is moved.
	moved := strings.NewReplacer(
		"/usr/bin/criguard", s.program(),
		"systemctl ", "systemctl --user ",
		"/etc/criguard/", s.home+"/",
		"/etc/default/", s.home+"/",
		"[Service]", "[Service]\nStandardOutput=append:"+log,
	)
	for _, name := range []string{service, socketUnit, standbyUnit} {
		unit, err := os.ReadFile(filepath.Join("../../../deploy/systemd", name))
		suite.Must(t, err)
		units[name] = moved.Replace(string(unit))
	}
	units["config.yaml"] = "exec: {" + suite.BriefGrace + "}"
	suite.Must(t, os.Symlink(suite.Node.Criguard(), s.program()))
	for name, content := range units {
		suite.Must(t, os.WriteFile(filepath.Join(s.home, name), []byte(content), 0o644))
	}

	// A user instance runs only where the system seems to have one too.
	suite.Must(t, os.MkdirAll("/run/systemd/system", 0o755))
	process, err := node.Start("env", "-i", "HOME="+s.home, "XDG_RUNTIME_DIR="+s.home, "SYSTEMD_UNIT_PATH="+s.home,
		systemdPath, "--user", "--unit=basic.target", "--log-target=console")
	suite.Must(t, err)
	t.Cleanup(func() {
		// The stop of the first two starts the standby.
		for _, unit := range []string{socketUnit, service, standbyUnit} {
			_, _ = s.try(t, "stop", unit)
		}
		process.Stop(syscall.SIGKILL)
		for _, dir := range []string{"/run/systemd", "/run/criguard", "/var/lib/criguard"} {
			suite.Must(t, os.RemoveAll(dir))
		}
		if t.Failed() {
			text, _ := os.ReadFile(log)
			t.Logf("systemd's log:\n%s\ncriguard's log:\n%s", process.Tail(), text)
		}
	})
	suite.Eventually(t, waitTimeout, func() error {
		_, err := s.try(t, "list-units")
		return err
	})
	return s
}

// program is where the units look for criguard.
func (s systemd) program() string {
	return filepath.Join(s.home, "bin-criguard")
}

func (s systemd) try(t *testing.T, args ...string) (string, error) {
	t.Helper()
	// The test's own context has ended by its cleanup.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), node.Scale(waitTimeout))
	defer cancel()
	cmd := exec.CommandContext(ctx, "systemctl", append([]string{"--user"}, args...)...)
	cmd.Env = []string{"XDG_RUNTIME_DIR=" + s.home}
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("systemctl %q: %w: %s", args, err, out)
	}
	return strings.TrimSpace(string(out)), nil
}

func (s systemd) run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := s.try(t, args...)
	suite.Must(t, err)
	return out
}

func (s systemd) mainPID(t *testing.T) int {
	t.Helper()
	pid, err := strconv.Atoi(s.run(t, "show", "--value", "--property=MainPID", service))
	if err != nil || pid <= 0 {
		t.Fatalf("the main process is %d: %v", pid, err)
	}
	return pid
}

func TestSystemdHasItServingWithinASecond(t *testing.T) {
	suite.NeedDaemon(t)
	s, c := startSystemd(t), suite.Pod(t, node.PodOptions{})
	s.run(t, "start", service)
	client, err := node.Connect(unitSocket)
	suite.Must(t, err)
	defer client.Close()

	// The first to be killed is an upgrade's process, which systemd did not start itself.
	first := s.mainPID(t)
	s.run(t, "kill", "--kill-who=main", "--signal=SIGUSR2", service)
	suite.Eventually(t, waitTimeout, func() error {
		if _, err := os.Stat(fmt.Sprint("/proc/", first)); err == nil {
			return fmt.Errorf("%d has not handed over", first)
		}
		return nil
	})
	const kills = 3
	for range kills {
		old, killed := s.mainPID(t), time.Now()
		suite.Must(t, syscall.Kill(old, syscall.SIGKILL))
		suite.Eventually(t, waitTimeout, func() error {
			_, err := client.Version(suite.Context(t, waitTimeout), &runtimeapi.VersionRequest{})
			return err
		})
		took := time.Since(killed).Round(time.Millisecond)
		t.Logf("serving again after %s", took)
		if limit := node.Scale(time.Second); took > limit || s.mainPID(t) == old {
			t.Errorf("want a new process within %s", limit)
		}
	}
	if n := s.run(t, "show", "--value", "--property=NRestarts", service); n != strconv.Itoa(kills) {
		t.Errorf("systemd counts %s restarts, want %d", n, kills)
	}
	hung.Run(suite.Context(t, waitTimeout), client, c).WantTimeout(t, timeouts.RanTooLong)
	suite.WantLeft(t, c, 0)
}

// TestNewFlagsBreakNoCall takes the steps of an install that adds the pod watch to a node that has none.
func TestNewFlagsBreakNoCall(t *testing.T) {
	suite.NeedDaemon(t)
	s, c := startSystemd(t), suite.Pod(t, node.PodOptions{})
	write := func(name, content string) {
		suite.Must(t, os.WriteFile(filepath.Join(s.home, name), []byte(content), 0o644))
	}
	view := func() *criguardv1.PodView {
		var reply criguardv1.GetStatusResponse
		suite.Eventually(t, waitTimeout, func() error {
			out, err := exec.CommandContext(t.Context(), s.program(), "status", "-o", "json").Output()
			return errors.Join(err, protojson.Unmarshal(out, &reply))
		})
		return reply.GetPodView()
	}
	earlier := fmt.Sprintf("CRIGUARD_RUNTIME_ENDPOINT=%q\n", suite.Node.Direct.Endpoint())
	write("runtime.env", earlier)
	s.run(t, "start", service)
	const waiting = "until [ -e /shared/done ]; do sleep 0.1; done"
	call := func() <-chan suite.Result {
		// An older connection may still lead to an older process.
		client, err := node.Connect(unitSocket)
		suite.Must(t, err)
		t.Cleanup(client.Close)
		answered, ctx := make(chan suite.Result, 1), suite.Context(t, waitTimeout)
		go func() { answered <- suite.Exec(ctx, client, c.ID, 0, "sh", "-c", ": >/shared/began; "+waiting) }()
		suite.Eventually(t, waitTimeout, func() error { return os.Remove(filepath.Join(c.Shared, "began")) })
		return answered
	}

	answered, first := call(), s.mainPID(t)
	write("runtime.env", earlier+"CRIGUARD_KUBECONFIG=\"/no such/kubelet.conf\"\nCRIGUARD_NODE_NAME=\"found\"\n")
	write("criguard", "CRIGUARD_FLAGS=--node-name mine\n")
	s.run(t, "kill", "--kill-who=main", "--signal=SIGUSR2", service)
	suite.Eventually(t, waitTimeout, func() error {
		if s.mainPID(t) == first {
			return fmt.Errorf("%d has not handed over", first)
		}
		return nil
	})
	if v := view(); v != nil {
		t.Errorf("a hand-over has changed the flags: %v", v)
	}
	s.run(t, "restart", service)
	if v := view(); v.GetKubeconfig() != "/no such/kubelet.conf" || v.GetNode() != "mine" {
		t.Errorf("want the file's kubeconfig and the user's node name, got %v", v)
	}
	if suite.Long() {
		// The control is a restart alone. It outlasts the drain, and so shows that the first call does.
		broken := call()
		s.run(t, "restart", service)
		if r := <-broken; status.Code(r.Err) != codes.Unavailable {
			t.Errorf("a restart alone has kept its call: %s", r)
		}
	}
	suite.Must(t, os.WriteFile(filepath.Join(c.Shared, "done"), nil, 0o644))
	if r := <-answered; !r.Passed() {
		t.Errorf("the call in flight: %s", r)
	}
}

func TestThePackageRenewsTheCapabilities(t *testing.T) {
	suite.NeedDaemon(t)
	s, c := startSystemd(t), suite.Pod(t, node.PodOptions{})
	dropIn := filepath.Join(s.home, service+".d", "old.conf")
	const old = "[Service]\nCapabilityBoundingSet=\nCapabilityBoundingSet=CAP_KILL CAP_SYS_PTRACE CAP_DAC_OVERRIDE\n"
	systemctl, err := exec.LookPath("systemctl")
	suite.Must(t, errors.Join(err, os.Mkdir(filepath.Dir(dropIn), 0o755), os.WriteFile(dropIn, []byte(old), 0o644),
		os.WriteFile(s.home+"/config.yaml", []byte("exec: {runner: resident}"), 0o644),
		os.WriteFile(s.home+"/systemctl", []byte("#!/bin/sh\nexec "+systemctl+` --user "$@"`), 0o755)))
	s.run(t, "daemon-reload")
	s.run(t, "start", service)
	kubelet := connectAsKubelet(t, unitSocket)
	kubelet.awaitGuarded(t)
	byRunner := func() bool {
		return suite.Exec(suite.Context(t, waitTimeout), kubelet.Client, c.ID, 10, "sh", "-c", "[ $PPID != 0 ]").Passed()
	}
	if suite.OnContainerd() {
		suite.WantText(t, suite.Output(t, exec.CommandContext(t.Context(), suite.Node.Criguard(), "status")), "lacks CAP_SYS_ADMIN")
	}
	if byRunner() {
		t.Error("the runner has started without the capabilities")
	}

	hook := make(chan suite.Result, 1)
	go func() {
		hook <- suite.Exec(t.Context(), kubelet.Client, c.ID, 0, "sh", "-c", "until [ -e /shared/end ]; do /bin/sleep 0.1; done")
	}()
	suite.AwaitRunning(t, c, "/bin/sleep 0.1", 1)
	suite.Must(t, os.Remove(dropIn))
	postinstall := exec.CommandContext(t.Context(), "sh", "../../../deploy/package/postinstall", "configure")
	postinstall.Env = []string{"XDG_RUNTIME_DIR=" + s.home, "PATH=" + s.home + ":" + os.Getenv("PATH")}
	suite.Output(t, postinstall)
	kubelet.awaitGuarded(t)
	if byRunner() != suite.OnContainerd() {
		t.Error("the runner has not started after the upgrade")
	}
	suite.Must(t, os.WriteFile(c.Shared+"/end", nil, 0o644))
	if r := <-hook; !r.Passed() {
		t.Errorf("a call across the upgrade: %s", r)
	}
}
