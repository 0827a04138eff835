package partition

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/ledger"
)

// Metrics are totals over a broker's partitions.
type Metrics struct {
	owned, stalled              prometheus.Gauge
	takeovers, abandoned, rolls prometheus.Counter
	repeats, missedBytes        prometheus.Counter
	failures                    *prometheus.CounterVec
	ackSeconds                  prometheus.Histogram
}

// NewMetrics registers the metrics, unless the registerer is nil.
func NewMetrics(registerer prometheus.Registerer, ledgers *ledger.Client) *Metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_unconfirmed_bytes",
		Help: "Bytes that bookies have yet to confirm, summed over bookies.",
	}, func() float64 { return float64(ledgers.Backlog()) })
	gauge := func(name, help string) prometheus.Gauge {
		return factory.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	failures := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_failed_batches_total",
		Help: "Valid batches that a partition did not acknowledge, by the error's code.",
	}, []string{"code"})
	// A rate misses the first rise of a series that did not start at 0.
	for _, code := range []brokerapi.ErrorCode{
		fault.NotOwner, fault.Unavailable, fault.NotEnoughBookies, fault.OutOfSequence, fault.ProducerExpired, fault.WrongLayout,
	} {
		failures.WithLabelValues(fault.Label(code))
	}
	return &Metrics{
		owned:       gauge("quire_broker_partitions", "Partitions that this broker owns."),
		stalled:     gauge("quire_broker_stalled_partitions", "Owned partitions that are refusing writes."),
		takeovers:   counter("quire_broker_takeovers_total", "Partitions taken over."),
		abandoned:   counter("quire_broker_abandoned_epochs_total", "Times that an owner gave a partition up unasked, as on finding its ledger fenced."),
		rolls:       counter("quire_broker_rolls_total", "Ledgers ended by their writer."),
		repeats:     counter("quire_broker_repeated_batches_total", "Retried batches that were not stored again."),
		missedBytes: counter("quire_broker_cache_miss_bytes_total", "Bytes of batches that had to be read from bookies."),
		failures:    failures,
		ackSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "quire_broker_ack_duration_seconds",
			Help:    "Time from a batch's arrival until a quorum has it.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 2, 16),
		}),
	}
}
