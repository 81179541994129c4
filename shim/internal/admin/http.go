package admin

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/shim/metricstext"
)

// Anyone who can reach the port can call, so they must not use up the
// descriptors or the CPU that kubelet's calls need.
const (
	maxConnections = 32
	maxScrapes     = 4
	httpTimeout    = 10 * time.Second

	healthTimeout = 2 * time.Second
)

func (a *api) registry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{a}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

func (a *api) GetMetrics(context.Context, *criguardv1.GetMetricsRequest) (*criguardv1.GetMetricsResponse, error) {
	// As on the port, one metric that cannot be gathered does not cost the others.
	text, _ := metricstext.Of(a.registry())
	return &criguardv1.GetMetricsResponse{Text: text}, nil
}

func newHTTPServer(a *api) *http.Server {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.registry(), promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorHandling: promhttp.ContinueOnError}))
	mux.HandleFunc("GET /healthz", a.healthz)
	return &http.Server{Handler: mux, ReadTimeout: httpTimeout, WriteTimeout: httpTimeout, MaxHeaderBytes: 16 << 10}
}

// healthz makes a call as kubelet would, through the proxy's own socket.
func (a *api) healthz(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), healthTimeout)
	defer cancel()
	conn, err := cri.Dial(a.CRISocket)
	if err == nil {
		defer conn.Close()
		_, err = runtimeapi.NewRuntimeServiceClient(conn).Version(ctx, &runtimeapi.VersionRequest{})
	}
	if err != nil {
		http.Error(w, "calls do not get through to the runtime: "+status.Code(err).String(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}
