package fleet

import (
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func TestTable(t *testing.T) {
	now := time.Now()
	running := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}}}
	forecast := func(verdict string) []Forecast {
		return []Forecast{{Namespace: "shop", Workload: "Deployment/cart", Container: "app", Kind: "liveness", Verdict: verdict, Containers: 2}}
	}
	c := cluster{
		runtimes: map[string]string{"e": "", "d": "", "c": "", "b": "", "a": ""},
		owners:   map[name]string{{"shop", "bare"}: "Pod/bare"},
		probed:   map[name]*Probed{{"shop", "Deployment/cart"}: {"shop", "Deployment/cart", 6, MayHang, true, 0.6, 0.018}},
		agents:   map[string]*corev1.Pod{"a": running, "b": running, "c": running},
		reports: map[string]signedReport{
			"a": {Report{Mode: "audit", Version: "v1", Forecasts: forecast("would_restart"), Leaks: []Leak{{"shop", "bare", "sleep\x1b[2J\nnode/z"}}}, now},
			"b": {Report{Mode: "audit", Version: "v1", Bypassed: true, Forecasts: forecast("would_restart")}, now},
			"c": {Report{Mode: "audit", Version: "v1", Forecasts: forecast("no_change")}, now.Add(-time.Hour)},
			"d": {Report{Mode: "enforce", Version: "v0", Problems: []string{"long over"}, Forecasts: forecast("would_restart")}, now},
		},
	}
	var out strings.Builder
	if err := c.summarize(now).WriteTable(&out); err != nil {
		t.Fatal(err)
	}
	const want = `NODE|MODE|VERSION|PROBLEMS
node/a|audit|v1|-
node/b|audit, BYPASSED|v1|-
node/c|audit|v1|this report is 1h0m0s old; see the agent's log
node/d|enforce|v0|the chart has no pod here; criguard stays on the node as it was, and only the chart's mode uninstall removes it
node/e|unknown|-|the chart has no pod here

WORKLOAD|PODS|IF IT STALLS|TIMEOUT|EXECS/S|CORES (EST.)|LEAKS|FORECAST|PROBLEMS
shop/Deployment/cart|6|may hang|1s|0.60|0.018|-|would restart|liveness probe of app: 4 containers would restart
shop/Pod/bare|-|-|-|-|-|1 pod|-|bare: sleep\x1b[2J\nnode/z

Workloads with exec probes: 1. A stalled check may hang kubelet in 1, and in 0 more if it is a script. With a timeout of 1s: 1.
They start 0.6 execs a second, which costs an estimated 0.02 cores under runc.
`
	if got := regexp.MustCompile(`  +`).ReplaceAllString(out.String(), "|"); got != want {
		t.Errorf("got:\n%s", got)
	}
}
