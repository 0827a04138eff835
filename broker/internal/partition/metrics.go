package partition

import (
	"sync/atomic"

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
	compactions, failedRewrites prometheus.Counter
	rewrittenBytes              prometheus.Counter
	failures                    *prometheus.CounterVec
	ackSeconds                  prometheus.Histogram
}

// NewMetrics registers the metrics, unless the registerer is nil.
func NewMetrics(registerer prometheus.Registerer, ledgers *ledger.Client) *Metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_unconfirmed_bytes",
		Help: "Bytes that bookies have yet to confirm, summed over bookies.",
	}, func() float64 { return float64(ledgers.UnconfirmedBytes()) })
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
	// Each series is made now, at 0, because Prometheus's rate() misses the increment that makes a series.
	for _, code := range []brokerapi.ErrorCode{
		fault.NotOwner, fault.Unavailable, fault.NotEnoughBookies,
		fault.OutOfSequence, fault.ProducerExpired, fault.WrongLayout,
	} {
		failures.WithLabelValues(fault.Label(code))
	}
	return &Metrics{
		owned:     gauge("quire_broker_partitions", "Partitions that this broker owns."),
		stalled:   gauge("quire_broker_stalled_partitions", "Owned partitions that are refusing writes."),
		takeovers: counter("quire_broker_takeovers_total", "Partitions taken over."),
		abandoned: counter("quire_broker_abandoned_epochs_total",
			"Times that an owner gave a partition up unasked, as on finding its ledger fenced."),
		rolls:       counter("quire_broker_rolls_total", "Ledgers ended by their writer."),
		repeats:     counter("quire_broker_repeated_batches_total", "Retried batches that were not stored again."),
		missedBytes: counter("quire_broker_cache_miss_bytes_total", "Bytes of batches that had to be read from bookies."),
		failures:    failures,
		compactions: counter("quire_broker_compactions_total", "Passes of compaction over a partition."),
		rewrittenBytes: counter("quire_broker_rewritten_bytes_total",
			"Bytes that compactions and truncations have copied to new ledgers."),
		failedRewrites: counter("quire_broker_failed_rewrites_total",
			"Compactions, and removals of what was truncated, that failed and are to be tried again."),
		ackSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "quire_broker_ack_duration_seconds",
			Help:    "Time from a batch's arrival until a quorum has it.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 2, 16),
		}),
	}
}

// traffic counts what has passed through a broker's partitions of one topic. A topic keeps it until it is deleted, so
// that a partition's move resets no counter.
type traffic struct {
	storedMessages, storedBytes, readMessages, readBytes atomic.Int64
}

var (
	storedMessagesDesc = topicDesc("quire_broker_stored_messages_total", "Messages acknowledged.")
	storedBytesDesc    = topicDesc("quire_broker_stored_bytes_total", "Bytes of batches acknowledged.")
	readMessagesDesc   = topicDesc("quire_broker_read_messages_total", "Messages in the batches read for consumers.")
	readBytesDesc      = topicDesc("quire_broker_read_bytes_total", "Bytes of batches read for consumers.")
	retainedDesc       = topicDesc("quire_broker_retained_bytes",
		"The size of one copy of the partitions that this broker owns.")
)

func topicDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, []string{"topic"}, nil)
}

// Collector returns the set's metrics by topic.
func (s *Set) Collector() prometheus.Collector { return topicCollector{s} }

type topicCollector struct{ set *Set }

func (topicCollector) Describe(out chan<- *prometheus.Desc) {
	out <- storedMessagesDesc
	out <- storedBytesDesc
	out <- readMessagesDesc
	out <- readBytesDesc
	out <- retainedDesc
}

func (c topicCollector) Collect(out chan<- prometheus.Metric) {
	retained := make(map[*traffic]int64)
	for _, p := range c.set.owned.Values() {
		retained[p.traffic] += p.log.bytes()
	}
	for topic, t := range c.set.traffic.All() {
		count := func(desc *prometheus.Desc, total *atomic.Int64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(total.Load()), topic)
		}
		count(storedMessagesDesc, &t.storedMessages)
		count(storedBytesDesc, &t.storedBytes)
		count(readMessagesDesc, &t.readMessages)
		count(readBytesDesc, &t.readBytes)
		out <- prometheus.MustNewConstMetric(retainedDesc, prometheus.GaugeValue, float64(retained[t]), topic)
	}
}
