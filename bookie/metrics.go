package bookie

import (
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
)

const metricPrefix = "quire_bookie_"

type metrics struct {
	syncTime                                             prometheus.Histogram
	written, appended, copied, readBytes, damaged, ioErr prometheus.Counter

	registry   prometheus.Registerer
	registered []prometheus.Collector
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: metricPrefix + name, Help: help})
	}
	return &metrics{
		syncTime: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    metricPrefix + "sync_duration_seconds",
			Help:    "Time to sync one group of the journal.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 16),
		}),
		written:   counter("written_bytes_total", "Bytes written to the journal."),
		appended:  counter("appended_entries_total", "Entries confirmed to brokers."),
		copied:    counter("copied_entries_total", "Entries fetched from other bookies and stored."),
		readBytes: counter("read_bytes_total", "Bytes of entries returned by reads."),
		damaged:   counter("damaged_reads_total", "Reads refused because the entry is damaged."),
		ioErr:     counter("failed_reads_total", "Reads that the disk failed."),
	}
}

func (m *metrics) register(registry prometheus.Registerer, s *Server) error {
	if registry == nil {
		return nil
	}
	gauge := func(name, help string, value func() int64) prometheus.Collector {
		opts := prometheus.GaugeOpts{Name: metricPrefix + name, Help: help}
		return prometheus.NewGaugeFunc(opts, func() float64 { return float64(value()) })
	}
	m.registry = registry
	for _, c := range []prometheus.Collector{
		m.syncTime, m.written, m.appended, m.copied, m.readBytes, m.damaged, m.ioErr,
		gauge("disk_used_bytes", "Bytes in segments and their indexes.", func() int64 { return s.journal.Usage().Bytes }),
		gauge("disk_free_bytes", "Bytes that the data directory's disk can still take.", s.free.Load),
		gauge("segments", "Segments in the journal.", func() int64 { return int64(s.journal.Usage().Segments) }),
		gauge("ledgers", "Ledgers of which the bookie has a copy.", func() int64 { return int64(s.journal.Usage().Ledgers) }),
		gauge("read_only", "1 if the bookie takes no appends because its disk has failed, else 0.", func() int64 {
			if s.journal.ReadOnly() != nil {
				return 1
			}
			return 0
		}),
	} {
		if err := registry.Register(c); err != nil {
			return fmt.Errorf("cannot register the bookie's metrics: %w", err)
		}
		m.registered = append(m.registered, c)
	}
	return nil
}

// unregister lets another bookie take this one's place in the registry.
func (m *metrics) unregister() {
	for _, c := range m.registered {
		m.registry.Unregister(c)
	}
}

func (m *metrics) committed(bytes int, sync time.Duration) {
	m.written.Add(float64(bytes))
	m.syncTime.Observe(sync.Seconds())
}

func (m *metrics) read(entries [][]byte) {
	bytes := 0
	for _, data := range entries {
		bytes += len(data)
	}
	m.readBytes.Add(float64(bytes))
}

func (m *metrics) failedRead(code bookieapi.Code) {
	switch code {
	case bookieapi.Code_DAMAGED:
		m.damaged.Inc()
	case bookieapi.Code_UNAVAILABLE:
		m.ioErr.Inc()
	}
}
