package partition

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/ledger"
)

// Metrics are totals over a broker's partitions.
type Metrics struct {
	owned, stalled          prometheus.Gauge
	takeovers, rolls        prometheus.Counter
	messagesIn, bytesIn     prometheus.Counter
	repeats                 prometheus.Counter
	cacheBytes, bookieBytes prometheus.Counter
	ackSeconds              prometheus.Histogram
}

// NewMetrics registers the metrics, unless the registerer is nil.
func NewMetrics(registerer prometheus.Registerer, ledgers *ledger.Client) *Metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_backlog_bytes",
		Help: "Bytes that bookies have yet to confirm, summed over bookies.",
	}, func() float64 { return float64(ledgers.Backlog()) })
	gauge := func(name, help string) prometheus.Gauge {
		return factory.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	read := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_read_bytes_total",
		Help: "Bytes of batches read for consumers, by where they came from.",
	}, []string{"source"})
	return &Metrics{
		owned:       gauge("quire_broker_partitions", "Partitions that this broker owns."),
		stalled:     gauge("quire_broker_stalled_partitions", "Owned partitions that are refusing writes."),
		takeovers:   counter("quire_broker_takeovers_total", "Partitions taken over."),
		rolls:       counter("quire_broker_rolls_total", "Ledgers ended by their writer."),
		messagesIn:  counter("quire_broker_stored_messages_total", "Messages acknowledged."),
		bytesIn:     counter("quire_broker_stored_bytes_total", "Bytes of batches acknowledged."),
		repeats:     counter("quire_broker_repeated_batches_total", "Retried batches that were not stored again."),
		cacheBytes:  read.WithLabelValues("cache"),
		bookieBytes: read.WithLabelValues("bookie"),
		ackSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "quire_broker_ack_duration_seconds",
			Help:    "Time from a batch's arrival until a quorum has it.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 2, 16),
		}),
	}
}
