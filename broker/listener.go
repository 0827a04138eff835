package broker

import (
	"net"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/internal/rpc"
)

// serveCounting starts a Thrift server that has metrics of its connections.
func serveCounting(listener net.Listener, metrics prometheus.Registerer, cfg rpc.ServerConfig) *rpc.Server {
	closed := promauto.With(metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_dismissed_connections_total",
		Help: "Connections that the broker has closed to keep within its limits.",
	}, []string{"reason"})
	for _, reason := range rpc.Dismissals() {
		closed.WithLabelValues(reason)
	}
	cfg.Dismissed = func(reason string) { closed.WithLabelValues(reason).Inc() }
	server := rpc.Serve(listener, cfg)
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_connections",
		Help: "Open connections to the Thrift port.",
	}, func() float64 { return float64(server.Connections()) })
	return server
}
