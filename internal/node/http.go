package node

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/trust"
)

// NewRegistry returns a registry with the metrics that every process has.
func NewRegistry() *prometheus.Registry {
	info := prometheus.NewGauge(prometheus.GaugeOpts{
		Name:        "quire_build_info",
		Help:        "Always 1; the label gives the release.",
		ConstLabels: prometheus.Labels{"version": Version()},
	})
	info.Set(1)
	registry := prometheus.NewRegistry()
	registry.MustRegister(info, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// Endpoints is what a process serves over HTTP.
type Endpoints struct {
	Metrics *prometheus.Registry
	// Ready says why the process cannot do its job, or returns nil.
	Ready func() error
	// Other answers for every other path.
	Other http.Handler
	// Trust, if set, makes the port speak only TLS, and serves the metrics only to monitors and nodes.
	Trust *trust.Credentials
}

// Routes returns the handlers of the paths that every process has.
func (e Endpoints) Routes() map[string]http.HandlerFunc {
	metrics := promhttp.HandlerFor(e.Metrics, promhttp.HandlerOpts{})
	return map[string]http.HandlerFunc{
		"/healthz": func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") },
		"/readyz": func(w http.ResponseWriter, _ *http.Request) {
			if err := e.Ready(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			_, _ = fmt.Fprintln(w, "ready")
		},
		"/metrics": func(w http.ResponseWriter, r *http.Request) {
			if e.Trust != nil && !trust.MayMonitor(r.TLS) {
				http.Error(w, "the metrics need the cluster's monitor certificate", http.StatusForbidden)
				return
			}
			metrics.ServeHTTP(w, r)
		},
	}
}

// ServeHTTP starts the endpoints.
func ServeHTTP(ctx context.Context, addr string, e Endpoints) (*netserve.HTTPServer, error) {
	listener, err := netserve.Listen(ctx, new(net.ListenConfig).Listen, addr)
	if err != nil {
		return nil, err
	}
	if e.Trust != nil {
		listener = tls.NewListener(listener, e.Trust.ServerConfig())
		e.Metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "quire_tls_certificate_expiry_timestamp_seconds",
			Help: "When the node's certificate, or one in its chain, expires.",
		}, func() float64 { return float64(e.Trust.Expiry().Unix()) }))
	}
	mux := http.NewServeMux()
	mux.Handle("/", e.Other)
	for path, handler := range e.Routes() {
		mux.Handle("GET "+path, handler)
	}
	return netserve.ServeHTTP(listener, mux), nil
}
