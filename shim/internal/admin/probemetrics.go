package admin

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// These need the pod watch.
var (
	runsTotal = newDesc("probe_runs_total", "Runs of a workload's probes, by what came of them under enforcement, or in audit mode would have.",
		"namespace", "workload", "container", "kind", "mode", "result")
	forecast = newDesc("probe_forecast", "Containers by what enforcement would have changed for one of their probes.",
		"namespace", "workload", "container", "kind", "mode", "verdict")
)

var startCores = newDesc("probe_start_cores", "An estimate of the cores that starting a workload's probes keeps busy, by what starts them, and why that is not the resident runner.",
	"namespace", "workload", "container", "runner", "refusal")

var resultNames = map[probestats.Result]string{
	probestats.Passed: "passed", probestats.Failed: "failed", probestats.TimedOut: "timed_out", probestats.Errored: "error",
}

// probeGauges each report the highest value among the probes of the containers of one name.
var probeGauges = []struct {
	desc  *prometheus.Desc
	value func(probestats.Summary) (value float64, known bool)
}{
	{
		newDesc("probe_failures_in_a_row", "The longest run of failures of one probe that kubelet saw.", "namespace", "container"),
		func(s probestats.Summary) (float64, bool) { return float64(s.InARow), true },
	},
	{
		newDesc("probe_enforced_failures_in_a_row", "The longest run of failures of one probe that kubelet would see under enforcement.", "namespace", "container"),
		func(s probestats.Summary) (float64, bool) { return float64(s.EnforcedInARow), true },
	},
	{
		newDesc("probe_p99_seconds", "The 99th percentile of how long the slowest probe's command ran.", "namespace", "container"),
		func(s probestats.Summary) (float64, bool) { return seconds(s.P99) },
	},
	{
		newDesc("probe_suggested_timeout_seconds", "The highest timeoutSeconds that criguard probes suggests.", "namespace", "container"),
		func(s probestats.Summary) (float64, bool) { return seconds(s.Suggested) },
	},
}

func seconds(s *probestats.Span) (float64, bool) {
	if s == nil {
		return 0, false
	}
	return s.Length.Seconds(), true
}

func (e emitter) probes(recorded []probes.Probe) {
	for _, g := range probeGauges {
		highest := map[probes.ContainerName]float64{}
		for _, p := range recorded {
			if value, known := g.value(p.Summary); known {
				w := probes.ContainerName{Namespace: p.Container.Pod.Namespace, Container: p.Container.Name}
				highest[w] = max(highest[w], value)
			}
		}
		for w, value := range highest {
			e.gauge(g.desc, value, w.Namespace, w.Container)
		}
	}
}

func (e emitter) results(all map[probes.ResultsKey]probes.Results) {
	for key, results := range all {
		for result, name := range resultNames {
			e.counter(runsTotal, results[result], key.Namespace, key.Workload, key.Container, key.Kind, string(key.Mode), name)
		}
	}
}

func (e emitter) forecasts(probes []*criguardv1.Probe) {
	word := func(value, prefix string) string { return strings.ToLower(strings.TrimPrefix(value, prefix)) }
	counts := map[[6]string]float64{}
	for _, p := range probes {
		if p.GetVerdict() != criguardv1.Verdict_VERDICT_UNSPECIFIED {
			counts[[6]string{
				p.GetPod().GetNamespace(), p.GetPod().GetWorkload(), p.GetContainer().GetName(),
				word(p.GetKind().String(), "PROBE_KIND_"), word(p.GetMode().String(), "MODE_"), word(p.GetVerdict().String(), "VERDICT_"),
			}]++
		}
	}
	for labels, n := range counts {
		e.gauge(forecast, n, labels[:]...)
	}
}

func (e emitter) startCosts(probes []*criguardv1.Probe) {
	cores := map[[5]string]float64{}
	for _, p := range probes {
		labels := [5]string{p.GetPod().GetNamespace(), p.GetPod().GetWorkload(), p.GetContainer().GetName(), p.GetRunner(), p.GetRunnerRefusal()}
		cores[labels] += p.GetStartCores()
	}
	for labels, sum := range cores {
		e.gauge(startCores, sum, labels[:]...)
	}
}
