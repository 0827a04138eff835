package node

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// HTTP serves a process's /healthz, /readyz and /metrics.
type HTTP struct {
	addr   string
	server *http.Server
	wg     sync.WaitGroup
}

// NewRegistry returns a registry with the metrics that every process has.
func NewRegistry() *prometheus.Registry {
	info := prometheus.NewGauge(prometheus.GaugeOpts{
		Name:        "quire_build_info",
		Help:        "Always 1; the label gives the release.",
		ConstLabels: prometheus.Labels{"version": Version()},
	})
	info.Set(1)
	registry := prometheus.NewRegistry()
	registry.MustRegister(info, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// ServeHTTP starts the endpoints. ready says why the process cannot do its job,
// or returns nil.
func ServeHTTP(ctx context.Context, addr string, metrics prometheus.Gatherer, ready func() error) (*HTTP, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, listenError(addr, err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ready")
	})
	h := &HTTP{
		addr:   listener.Addr().String(),
		server: &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute},
	}
	h.wg.Go(func() { _ = h.server.Serve(listener) })
	return h, nil
}

// Addr returns the address being served.
func (h *HTTP) Addr() string { return h.addr }

// Close stops serving.
func (h *HTTP) Close() {
	_ = h.server.Close()
	h.wg.Wait()
}
