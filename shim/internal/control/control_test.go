package control

import (
	"strings"
	"testing"

	"go.uber.org/zap"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/containerd"
	"github.com/criguard/criguard/runtime/crio"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/problems"
)

func TestPanicInReadingIsABadConfiguration(t *testing.T) {
	log := zap.NewNop()
	c, err := New(Options{Log: log, Load: func() (config.Config, error) { panic("asked for") }}, problems.New(log))
	if err != nil {
		t.Fatal(err)
	}
	c.Reload()
	if c.State() != criguardv1.State_STATE_BAD_CONFIG || !strings.Contains(c.Config().GetError(), "asked for") {
		t.Errorf("got %s and %v", c.State(), c.Config())
	}
}

func TestReportFollowsKubeletsGate(t *testing.T) {
	gateOff := func(minor int) *kubelet.Settings {
		return &kubelet.Settings{Minor: minor, FeatureGates: map[string]bool{kubelet.ProbeGate: false}}
	}
	for name, test := range map[string]struct {
		runtime string
		kubelet *kubelet.Settings
		file    string
		want    config.Report
		origin  string
	}{
		"the gate is off":    {crio.RuntimeName, gateOff(34), "", config.AsExitCode, "gate is off"},
		"an unknown version": {crio.RuntimeName, gateOff(0), "", config.AsExitCode, "gate is off"},
		"report is set":      {crio.RuntimeName, gateOff(34), "exec: {report: error}", config.AsError, "f:1"},
		"the gate is locked": {crio.RuntimeName, gateOff(35), "", config.AsError, "default"},
		"the gate is on":     {crio.RuntimeName, &kubelet.Settings{Minor: 34}, "", config.AsError, "default"},
		"containerd":         {containerd.RuntimeName, gateOff(34), "", config.AsError, "default"},
	} {
		log := zap.NewNop()
		c, err := New(Options{Log: log, Load: func() (config.Config, error) {
			return config.Read("f", strings.NewReader(test.file))
		}}, problems.New(log))
		if err != nil {
			t.Fatal(err)
		}
		c.Node = func() (string, *kubelet.Settings) { return test.runtime, test.kubelet }
		c.Reload()
		if got := c.Settings(&index.Container{}).Report; got != test.want || c.Config().GetReportsErrors() != (got == config.AsError) {
			t.Errorf("%s: got %s and %v", name, got, c.Config())
		}
		for _, s := range c.Explain(&index.Container{}) {
			if s.Key == "report" && !strings.HasSuffix(s.Origin, test.origin) {
				t.Errorf("%s: the origin is %q", name, s.Origin)
			}
		}
	}
}
