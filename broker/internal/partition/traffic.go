package partition

import (
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

// traffic is what has passed through a broker's partitions of one topic, or of
// all the topics that are too many to name.
type traffic struct {
	storedMessages, storedBytes, readMessages, readBytes atomic.Int64
}

// topicTraffic gives each topic its traffic. A topic keeps that until it is
// deleted, so that a partition's move does not reset a counter.
type topicTraffic struct {
	mu    sync.Mutex
	named map[string]*traffic
	other *traffic
}

func (t *topicTraffic) of(topic string) *traffic {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.named == nil {
		t.named = make(map[string]*traffic)
	}
	if t.named[topic] == nil && len(t.named) < telemetry.MaxNamedSeries {
		t.named[topic] = new(traffic)
	}
	if own := t.named[topic]; own != nil {
		return own
	}
	if t.other == nil {
		t.other = new(traffic)
	}
	return t.other
}

// prune makes room for new topics in place of deleted ones.
func (t *topicTraffic) prune(state *meta.State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for topic := range t.named {
		if state.TopicNamed(topic) == nil {
			delete(t.named, topic)
		}
	}
}

func (t *topicTraffic) labels() map[*traffic]string {
	t.mu.Lock()
	defer t.mu.Unlock()
	labels := make(map[*traffic]string, len(t.named)+1)
	for topic, own := range t.named {
		labels[own] = topic
	}
	if t.other != nil {
		labels[t.other] = telemetry.OtherLabel
	}
	return labels
}

// topicMetrics is a prometheus.Collector of the metrics that have a topic.
type topicMetrics struct {
	set                                                            *Set
	storedMessages, storedBytes, readMessages, readBytes, retained *prometheus.Desc
}

// Collector returns the set's metrics by topic.
func (s *Set) Collector() prometheus.Collector {
	desc := func(name, help string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, []string{"topic"}, nil)
	}
	return &topicMetrics{
		set:            s,
		storedMessages: desc("quire_broker_stored_messages_total", "Messages acknowledged."),
		storedBytes:    desc("quire_broker_stored_bytes_total", "Bytes of batches acknowledged."),
		readMessages:   desc("quire_broker_read_messages_total", "Messages in the batches read for consumers."),
		readBytes:      desc("quire_broker_read_bytes_total", "Bytes of batches read for consumers."),
		retained:       desc("quire_broker_retained_bytes", "The size of one copy of the partitions that this broker owns."),
	}
}

func (m *topicMetrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.storedMessages, m.storedBytes, m.readMessages, m.readBytes, m.retained} {
		out <- desc
	}
}

func (m *topicMetrics) Collect(out chan<- prometheus.Metric) {
	retained := make(map[*traffic]int64)
	for _, p := range m.set.all() {
		retained[p.traffic] += p.log.bytes()
	}
	for t, topic := range m.set.traffic.labels() {
		count := func(desc *prometheus.Desc, total *atomic.Int64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(total.Load()), topic)
		}
		count(m.storedMessages, &t.storedMessages)
		count(m.storedBytes, &t.storedBytes)
		count(m.readMessages, &t.readMessages)
		count(m.readBytes, &t.readBytes)
		out <- prometheus.MustNewConstMetric(m.retained, prometheus.GaugeValue, float64(retained[t]), topic)
	}
}
