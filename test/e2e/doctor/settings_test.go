//go:build e2e

package doctor_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	// risky are settings of kubelet's that remedies, which are criguard's, make up for.
	risky = `featureGates: {ExecProbeTimeout: false, KubeletCgroupDriverFromCRI: false}
evictionSoft: {memory.available: 1Mi}
evictionSoftGracePeriod: {memory.available: 1m}
evictionMaxPodGracePeriod: 3600`
	remedies = "exec: {report: exit-code}\neviction: {mode: enforce}\n"
)

func TestSettingsWithoutTheDaemon(t *testing.T) {
	direct := suite.Node.Direct.Endpoint()
	r := doctor(t, kubeletFile(t, direct, risky+"\ncgroupDriver: "+driver(!node.Systemd())), "--node-monitor-grace-period=15s", "--config", file(t, "nonsense: 1"))
	r.want(t, "config", "failure", "nonsense")
	r.want(t, "endpoint", "warning", "straight at the runtime")
	r.want(t, "exec-probe-timeout", "failure", "discards")
	r.want(t, "heartbeat", "failure", "one missed renewal")
	r.want(t, "soft-eviction", "warning", "up to 1h")
	doctor(t, kubeletFile(t, direct, strings.Replace(risky, "3600", "-1", 1))).want(t, "soft-eviction", "ok", "up to 1s")
	// containerd 1.x lacks the call.
	tellsDriver := suite.Node.Runtime() != node.SystemContainerd
	if tellsDriver {
		r.want(t, "cgroup-driver", "failure", "the runtime uses "+driver(node.Systemd()))
	}

	r = doctor(t, kubeletFile(t, filepath.Join(t.TempDir(), "cri.sock"), risky), "--node-monitor-grace-period=25s", "--config", file(t, remedies))
	r.want(t, "endpoint", "failure", "nothing serves")
	r.want(t, "exec-probe-timeout", "ok", "exit codes")
	r.want(t, "heartbeat", "warning", "two missed renewals")
	r.want(t, "soft-eviction", "ok", "preempt it")
	if tellsDriver {
		r.want(t, "cgroup-driver", "ok", "")
	}
	if !suite.OnContainerd() {
		r.want(t, "endpoint", "failure", "does not end in run/crio/crio.sock")
	}
}

func TestSettingsOfTheDaemon(t *testing.T) {
	guard := suite.Operate(t, remedies)
	state, pointed := "--state-dir="+guard.StateDir, kubeletFile(t, guard.Endpoint(), risky)
	r := doctor(t, state, pointed, "--node-monitor-grace-period=50s")
	for _, check := range []string{"daemon", "config", "kubelet", "endpoint", "exec-probe-timeout", "heartbeat", "soft-eviction"} {
		r.want(t, check, "ok", "")
	}

	guard.Reload(t, "exec: {report: exit-code}\nrules: [{match: {namespace: shop}, exec: {report: error}}]\n")
	guard.Reload(t, "nonsense: 1")
	r = doctor(t, state, kubeletFile(t, suite.Node.Direct.Endpoint(), risky))
	r.want(t, "config", "failure", "nonsense")
	r.want(t, "endpoint", "failure", "bypasses criguard")
	r.want(t, "exec-probe-timeout", "failure", "discards")
	r.want(t, "soft-eviction", "warning", "")

	guard.Reload(t, remedies)
	guard.Run(t, "bypass", "on")
	r = doctor(t, state, pointed, "--runtime-endpoint", guard.Endpoint())
	r.want(t, "daemon", "warning", "bypass")
	r.want(t, "exec-probe-timeout", "failure", "discards")
	r.want(t, "soft-eviction", "warning", "")
	r.want(t, "runtime", "failure", "criguard's socket")
}

func TestBrokenDaemon(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "none.yaml")
	guard := suite.Operate(t, "nonsense: 1", "--metrics-address", suite.Operate(t, "").Address)
	r := doctor(t, "--state-dir", guard.StateDir, "--kubelet-config", missing)
	r.want(t, "daemon", "failure", "no valid configuration")
	r.want(t, "daemon", "warning", "address already in use")
	r.want(t, "kubelet", "failure", missing)

	doctor(t, kubeletFile(t, guard.Endpoint(), "")).want(t, "endpoint", "warning", "not known to be criguard")
}

func TestStatusAndProbesTellOfDiscardedTimeouts(t *testing.T) {
	const gateOff = "kind: KubeletConfiguration\nfeatureGates: {ExecProbeTimeout: false}"
	kubelet := file(t, gateOff)
	guard := suite.Operate(t, "exec: {mode: audit}\nrules: [{match: {namespace: shop}, exec: {report: exit-code}}]", "--kubelet-config", kubelet)
	errors, exitCodes := suite.Pod(t, node.PodOptions{}), suite.Pod(t, node.PodOptions{Namespace: "shop"})
	for _, c := range []*node.Container{errors, exitCodes} {
		suite.Exec(suite.Context(t, waitTimeout), guard.Client, c.ID, 5, "true")
	}
	want := func(discarded bool) {
		t.Helper()
		// This has criguard read kubelet's file now.
		guard.Run(t, "top")
		for what, got := range map[string]bool{
			"status":         strings.Contains(guard.Run(t, "status"), "ExecProbeTimeout is off"),
			"probes":         strings.Contains(guard.Run(t, "probes"), "* kubelet's gate ExecProbeTimeout is off"),
			"status in JSON": guard.Status(t).GetKubeletDiscardsTimeouts(),
			"probes in JSON": guard.Probe(t, errors.ID, 1).GetKubeletDiscardsTimeouts(),
		} {
			if got != discarded {
				t.Errorf("%s tells of discarded timeouts: %t, want %t", what, got, discarded)
			}
		}
		if guard.Probe(t, exitCodes.ID, 1).GetKubeletDiscardsTimeouts() {
			t.Error("kubelet discards no exit code")
		}
	}
	want(suite.OnContainerd())
	suite.Must(t, os.WriteFile(kubelet, []byte("kind: KubeletConfiguration"), 0o600))
	want(false)

	suite.Must(t, os.WriteFile(kubelet, []byte(gateOff), 0o600))
	guard.Reload(t, remedies)
	want(false)
}

func TestImageCallsGoElsewhere(t *testing.T) {
	settings := "kind: KubeletConfiguration\n" + risky + "\nimageServiceEndpoint: "
	kubelet := file(t, settings+suite.Node.Direct.Endpoint())
	guard := suite.Operate(t, remedies, "--kubelet-config", kubelet)
	const why = "no pod is preempted: imageServiceEndpoint sends"
	await := func(blind bool) {
		t.Helper()
		guard.Run(t, "top")
		suite.Eventually(t, waitTimeout, func() error {
			if status := guard.Run(t, "status"); strings.Contains(status, why) != blind {
				return fmt.Errorf("want %q in status: %t, got\n%s", why, blind, status)
			}
			return nil
		})
	}
	await(true)
	doctor(t, "--state-dir", guard.StateDir, "--kubelet-config", kubelet).want(t, "soft-eviction", "warning", "cannot preempt")
	suite.Must(t, os.WriteFile(kubelet, []byte(settings+guard.Endpoint()), 0o600))
	await(false)
}
