package control

import "github.com/prometheus/client_golang/prometheus"

// Metrics counts what a node's controllers have done, over all its tenures. It
// is a prometheus.Collector.
type Metrics struct {
	deaths, moves, overruled               prometheus.Counter
	copied, copiedBytes, failures, dropped prometheus.Counter
	damaged, lost                          prometheus.Counter

	all []prometheus.Counter
}

// NewMetrics returns counters whose names begin with prefix.
func NewMetrics(prefix string) *Metrics {
	m := &Metrics{}
	counter := func(name, help string) prometheus.Counter {
		c := prometheus.NewCounter(prometheus.CounterOpts{Name: prefix + name, Help: help})
		m.all = append(m.all, c)
		return c
	}
	m.deaths = counter("node_failures_total", "Times that a node was taken for dead, and had not said that it was leaving.")
	m.moves = counter("partition_moves_total", "Heirs that the controller has named, to balance or drain brokers.")
	m.overruled = counter("overruled_owners_total", "Partitions taken from owners that did not hand over in time.")
	m.copied = counter("repaired_copies_total", "Copies of ledgers made whole, by repair, draining or rebalancing.")
	m.copiedBytes = counter("repaired_bytes_total", "The size of the copies made whole.")
	m.failures = counter("repair_failures_total", "Attempts to make a copy whole that failed.")
	m.dropped = counter("dropped_copies_total", "Copies of ledgers dropped as surplus.")
	m.damaged = counter("damaged_copies_total", "Reports of damage that were acted on.")
	m.lost = counter("lost_entries_total", "Entries that repair found every copy to lack.")
	return m
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(out chan<- *prometheus.Desc) {
	for _, c := range m.all {
		c.Describe(out)
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	for _, c := range m.all {
		c.Collect(out)
	}
}
