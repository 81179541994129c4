//go:build e2e

package doctor_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

// slowScript hangs. containerd does not answer while its child lives, so only enforcement would fail it on time.
const slowScript = "/bin/sleep 300 & wait"

const podList = `{"apiVersion": "v1", "kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": [{
	"metadata": {"namespace": %q, "name": %q, "uid": %q},
	"spec": {"containers": [{"name": %q, "livenessProbe": {
		"exec": {"command": ["sh", "-c", %q]}, "timeoutSeconds": %d, "periodSeconds": 1, "failureThreshold": 3}}]}}]}`

// serveAPI returns a kubeconfig for an API server that has one pod, whose liveness probe is slowScript.
func serveAPI(t *testing.T, c *node.Container) string {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch query := r.URL.Query(); {
		case r.URL.Path != "/api/v1/pods" || query.Has("sendInitialEvents"):
			w.WriteHeader(http.StatusBadRequest)
		case query.Has("watch"):
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		default:
			fmt.Fprintf(w, podList, node.Namespace, c.PodName, strings.TrimPrefix(c.PodName, "pod-"), node.ContainerName, slowScript, suite.Timeout()/time.Second)
		}
	}))
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	return file(t, fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: c,
  clusters: [{name: c, cluster: {server: %q}}], contexts: [{name: c, context: {cluster: c}}]}`, server.URL))
}

// prometheus is the address of a server that scrapes one criguard.
type prometheus string

func startPrometheus(t *testing.T, target string) prometheus {
	t.Helper()
	program, err := suite.Node.Program("prometheus")
	if err != nil {
		suite.Missing(t, "promtool", "prometheus is not on PATH")
	}
	address := suite.FreeAddress(t)
	config := file(t, fmt.Sprintf("scrape_configs: [{job_name: criguard, scrape_interval: %dms, static_configs: [{targets: [%q]}]}]",
		node.Scale(250*time.Millisecond).Milliseconds(), target))
	process, err := node.Start(program, "--config.file", config, "--storage.tsdb.path", t.TempDir(), "--web.listen-address", address,
		"--scrape.discovery-reload-interval=100ms")
	suite.Must(t, err)
	t.Cleanup(func() {
		if process.Stop(syscall.SIGKILL); t.Failed() {
			t.Logf("Prometheus's log:\n%s", process.Tail())
		}
	})
	return prometheus(address)
}

// query returns the labels of each series of the result.
func (p prometheus) query(t *testing.T, expr string) (series []map[string]string, err error) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+string(p)+"/api/v1/query?query="+url.QueryEscape(expr), nil)
	suite.Must(t, err)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var reply struct {
		Error string
		Data  struct {
			Result []struct{ Metric map[string]string }
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil || reply.Error != "" {
		return nil, fmt.Errorf("%s: %s %s", expr, response.Status, reply.Error)
	}
	for _, result := range reply.Data.Result {
		series = append(series, result.Metric)
	}
	return series, nil
}

// await fails the test unless expr soon has a series with each of labels.
func (p prometheus) await(t *testing.T, expr string, labels ...string) {
	t.Helper()
	suite.Eventually(t, waitTimeout, func() error {
		series, err := p.query(t, expr)
		if err != nil || len(series) == 0 {
			time.Sleep(node.Scale(100 * time.Millisecond))
			return errors.Join(err, fmt.Errorf("%s has no series", expr))
		}
		for _, label := range labels {
			if series[0][label] == "" {
				return fmt.Errorf("%s has no label %s: %v", expr, label, series[0])
			}
		}
		return nil
	})
}

var (
	// labelUse matches a label in a legend, and grouping those that a query keeps.
	labelUse = regexp.MustCompile(`\{\{(\w+)\}\}`)
	grouping = regexp.MustCompile(`by \(([^)]*)\)`)
	variable = regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`)
	// manualQuery matches a block of PromQL in a page of the manual.
	manualQuery = regexp.MustCompile("(?s)```promql\n(.*?)```")
)

func labelsOf(expr, legend string) (labels []string) {
	for _, match := range append(grouping.FindAllStringSubmatch(expr, -1), labelUse.FindAllStringSubmatch(legend, -1)...) {
		labels = append(labels, strings.Split(match[1], ", ")...)
	}
	return labels
}

// TestDashboard wants data from every query, so that a wrong name of a metric, label or value fails it.
func TestDashboard(t *testing.T) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	suite.Must(t, json.Unmarshal(read(t, "dashboard.json"), &dashboard))
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels")
	}
	if !suite.OnContainerd() {
		t.Skip("CRI-O answers this probe on time, so enforcing would change nothing")
	}
	suite.NeedDaemon(t)
	// It mostly waits for Prometheus, whose first scrape comes after 5 s.
	t.Parallel()
	c := suite.Pod(t, node.PodOptions{})
	t.Cleanup(func() { killSleeps(c) })
	guard := suite.Operate(t, "exec: {mode: audit}", "--kubeconfig", serveAPI(t, c), "--node-name", "node")
	p := startPrometheus(t, guard.Address)
	suite.Eventually(t, waitTimeout, func() error {
		if s := guard.Status(t); s.GetPodView().GetPods() != 1 {
			return fmt.Errorf("the view lacks the pod: %q", s.GetProblems())
		}
		return nil
	})
	// hangUntil ends its run once the metrics have text. In audit a run is counted only then.
	hangUntil := func(text string) {
		answered := make(chan suite.Result, 1)
		go func() { answered <- suite.Probe{Script: slowScript}.Repeat(t.Context(), guard.Client, c) }()
		suite.Eventually(t, waitTimeout, func() error {
			if _, page := guard.Get(t, "/metrics"); !strings.Contains(page, text) {
				time.Sleep(node.Scale(100 * time.Millisecond))
				return fmt.Errorf("the metrics lack %s", text)
			}
			return nil
		})
		killSleeps(c)
		<-answered
	}
	// kubelet sees one failure, in the time in which enforcement would have given it three.
	hangUntil(`verdict="would_restart"`)
	// A rate needs a sample before the second timeout.
	p.await(t, "criguard_probe_runs_total > 0")
	hangUntil(`criguard_timeouts_total{mode="audit",reason="ran_too_long"} 2`)
	for _, a := range alerts(t) {
		if a.needsView() {
			p.await(t, a.Expr, labelsOf(a.Expr, "")...)
		}
	}

	guide, err := os.ReadFile("../../../docs/rollout.md")
	suite.Must(t, err)
	example := manualQuery.FindSubmatch(guide)
	if example == nil {
		t.Fatal("docs/rollout.md has no query")
	}
	p.await(t, string(example[1]), labelsOf(string(example[1]), "")...)

	for _, v := range dashboard.Templating.List {
		if match := variable.FindStringSubmatch(v.Query); match != nil {
			p.await(t, match[1], match[2])
		} else if v.Type == "query" {
			t.Errorf("cannot test the variable %q", v.Query)
		}
	}
	chosen := strings.NewReplacer("$instance", guard.Address, "$namespace", node.Namespace, "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 {
			t.Errorf("%s has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			p.await(t, chosen.Replace(target.Expr), labelsOf(target.Expr, target.LegendFormat)...)
		}
	}
}
