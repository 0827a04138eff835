package broker

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/depth"
	"github.com/quire-mq/quire/broker/internal/lag"
)

// export registers the metrics that are worked out at each scrape, unless the
// registerer is nil.
func (s *Server) export(registerer prometheus.Registerer) {
	if registerer == nil {
		return
	}
	reachable := prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_metastore_reachable",
		Help: "1 if the broker has heard from the metastore's leader lately, else 0.",
	}, func() float64 {
		if s.mirror.Connected() {
			return 1
		}
		return 0
	})
	registerer.MustRegister(reachable, s.partitions.Collector(),
		lag.NewCollector(s.mirror, s.partitions, s.clock.Now), depth.NewCollector(s.handler))
}
