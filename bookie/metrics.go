package bookie

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

const metricPrefix = "quire_bookie_"

type metrics struct {
	requests telemetry.RequestTimer
	syncTime prometheus.Histogram

	written, appended, copied, repaired, readBytes, damagedReads, failedReads prometheus.Counter

	registry   prometheus.Registerer
	registered []prometheus.Collector
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: metricPrefix + name, Help: help})
	}
	return &metrics{
		requests: telemetry.NewRequestTimer(metricPrefix),
		syncTime: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    metricPrefix + "sync_duration_seconds",
			Help:    "Time for one sync of the journal.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 16),
		}),
		written:      counter("written_bytes_total", "Bytes written to the journal and synced."),
		appended:     counter("appended_entries_total", "Entries confirmed to brokers."),
		copied:       counter("copied_entries_total", "Entries fetched from other bookies and stored."),
		repaired:     counter("repair_bytes_total", "Bytes of entries that repairs have read back or fetched."),
		readBytes:    counter("read_bytes_total", "Bytes of entries returned by reads."),
		damagedReads: counter("damaged_reads_total", "Reads refused because the entry is damaged."),
		failedReads:  counter("failed_reads_total", "Reads that the disk failed."),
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
	total := func(name, help string, count *atomic.Int64) prometheus.Collector {
		opts := prometheus.CounterOpts{Name: metricPrefix + name, Help: help}
		return prometheus.NewCounterFunc(opts, func() float64 { return float64(count.Load()) })
	}
	state := func(name, help string, reason func() error) prometheus.Collector {
		return gauge(name, help, func() int64 {
			if reason() != nil {
				return 1
			}
			return 0
		})
	}
	counts, usage := &s.journal.Counts, s.journal.Usage
	m.registry = registry
	for _, c := range []prometheus.Collector{
		m.requests, m.syncTime, m.written, m.appended, m.copied, m.repaired, m.readBytes, m.damagedReads, m.failedReads,
		total("compacted_bytes_total", "Bytes that compaction has rewritten.", &counts.CompactedBytes),
		total("erased_bytes_total", "Bytes that erasure has overwritten with zeros.", &counts.ErasedBytes),
		total("freed_segments_total", "Segments freed.", &counts.FreedSegments),
		total("scrubbed_bytes_total", "Bytes that the scrub has read.", &counts.ScrubbedBytes),
		total("scrubs_total", "Passes that the scrub has finished.", &counts.ScrubPasses),
		total("damaged_entries_total", "Entries that reads, repairs or the scrub have found damaged.",
			&counts.DamagedEntries),
		gauge("disk_used_bytes", "Bytes in the journal's files, with the space held back.",
			func() int64 { return usage().Bytes }),
		gauge("disk_free_bytes", "Bytes that the data directory's disk, and the limit on it, can still take.",
			func() int64 { return usage().Free }),
		gauge("segments", "Segments in the journal.", func() int64 { return int64(usage().Segments) }),
		gauge("ledgers", "Ledgers of which the bookie has a copy.", func() int64 { return int64(usage().Ledgers) }),
		gauge("damaged_ledgers", "Ledgers with damage that awaits repair.", func() int64 { return int64(usage().Damaged) }),
		gauge("unsynced_bytes", "Bytes of the journal that a power cut could lose: buffered entries that await a sync.",
			s.journal.Unsynced),
		gauge("era", "The highest era that the bookie has seen.", func() int64 { return s.journal.History().Era }),
		state("offline", "1 if the bookie has taken itself out of service because its disk keeps failing reads, else 0.",
			s.offline),
		state("read_only", "1 if the bookie takes no appends, because its disk has failed or it is out of space, else 0.",
			s.readOnly),
		state("out_of_space", "1 if the bookie takes no appends until space is freed, else 0.", s.journal.Shortage),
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

func (m *metrics) observeSync(bytes int64, took time.Duration) {
	m.written.Add(float64(bytes))
	m.syncTime.Observe(took.Seconds())
}

func (m *metrics) countFailedRead(code bookieapi.Code) {
	switch code {
	case bookieapi.Code_DAMAGED:
		m.damagedReads.Inc()
	case bookieapi.Code_UNAVAILABLE:
		m.failedReads.Inc()
	}
}
