// Package lag exports how far each group is behind, when a broker is scraped.
//
// A broker answers for the partitions that it owns, from its mirror's cursors.
// So a scrape asks nothing of other brokers or of the metastore, and a group
// needs no members. Between scrapes nothing is done.
//
// Counting messages takes only memory. Dating one may take a search on a bookie,
// and a scrape has only so long for those. An age that it has not looked up is
// given as the greatest that it can be, so the worst lag is never hidden.
package lag

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// searchTime is how long one scrape may wait on bookies.
const searchTime = time.Second

// A Collector is a prometheus.Collector.
type Collector struct {
	mirror             *meta.Mirror
	now                func() time.Time
	partitions         *partition.Set
	messages, seconds  *prometheus.Desc
	skipped, retention *prometheus.Desc

	mu   sync.Mutex
	last map[place]*reading
}

// NewCollector returns the collector of a broker's partitions. now gives the cluster time.
func NewCollector(mirror *meta.Mirror, partitions *partition.Set, now func() time.Time) *Collector {
	labels := []string{"group", "topic"}
	return &Collector{
		mirror:     mirror,
		partitions: partitions,
		now:        now,
		messages: prometheus.NewDesc("quire_broker_group_lag_messages",
			"Messages that a group has yet to commit, in the partitions that this broker owns.", labels, nil),
		seconds: prometheus.NewDesc("quire_broker_group_lag_seconds",
			"The age of the oldest message that a group has yet to commit, in the partitions that this broker owns.", labels, nil),
		skipped: prometheus.NewDesc("quire_broker_group_skipped_messages",
			"An upper bound on the messages that expired or were lost before a group read them, since its last seek.", labels, nil),
		retention: prometheus.NewDesc("quire_broker_group_retention_used_ratio",
			"How much of the topic's retention, by age or size, a group's backlog takes. At 1, unread messages expire.", labels, nil),
	}
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	out <- c.messages
	out <- c.seconds
	out <- c.skipped
	out <- c.retention
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	// The clock starts before the lock is taken, so that scrapes that overlap do not add up.
	ctx, cancel := context.WithTimeout(context.Background(), searchTime)
	defer cancel()
	for _, t := range capped(c.measure(ctx)) {
		out <- prometheus.MustNewConstMetric(c.messages, prometheus.GaugeValue, float64(t.messages), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(c.seconds, prometheus.GaugeValue, t.age.Seconds(), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(c.skipped, prometheus.GaugeValue, float64(t.skipped), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(c.retention, prometheus.GaugeValue, t.retentionUsed, t.group, t.topic)
	}
}

func (c *Collector) measure(ctx context.Context) []total {
	c.mu.Lock()
	defer c.mu.Unlock()
	var groups []*metaapi.Group
	c.mirror.View(func(s *meta.State) { groups = s.Groups() })
	now, latest := c.now().UnixMilli(), make(map[place]*reading, len(c.last))
	var readings []*reading
	for _, g := range groups {
		for _, at := range c.places(g.ID) {
			key := place{g.ID, meta.KeyOf(at.Partition)}
			p := c.partitions.Get(key.partition)
			if p == nil || at.Unsubscribed {
				continue
			}
			if backlog, served := p.Backlog(ctx, at.Cursor.Offset); served {
				r := &reading{series: series{g.Name, at.Topic.Name}, Backlog: backlog, taken: now, lookUp: p.AppendTime}
				r.settings, r.skipped = at.Topic, at.Skipped(ctx, c.partitions, backlog.End)
				r.follow(c.last[key])
				latest[key], readings = r, append(readings, r)
			}
		}
	}
	c.last = latest
	date(ctx, readings)
	return totals(readings, now)
}

// places views one group at a time, so as not to keep the mirror from its updates.
func (c *Collector) places(id int64) (places []group.Place) {
	c.mirror.View(func(s *meta.State) {
		if g := s.Group(id); g != nil {
			places = group.SurveyOf(s, g).Places
		}
	})
	return places
}
