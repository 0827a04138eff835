// Package backlog exports how far each group is behind and what each queue holds, when a broker is scraped.
//
// Between scrapes nothing is done. A scrape has limited time to wait for other nodes, and
// what it could not find out is never shown as a smaller backlog than there may be.
package backlog

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

// searchTimeout is how long one scrape may wait on bookies.
const searchTimeout = time.Second

var (
	messagesDesc = groupDesc("lag_messages",
		"Messages that a group has yet to commit, in the partitions that this broker owns.")
	secondsDesc = groupDesc("lag_seconds",
		"The age of the oldest message that a group has yet to commit, in the partitions that this broker owns.")
	groupSkippedDesc = groupDesc("skipped_messages",
		"An upper bound on the messages that expired or were lost before a group read them, since its last seek.")
	retentionDesc = groupDesc("retention_used_ratio",
		"How much of the topic's retention, by age or size, a group's backlog takes. At 1, unread messages expire.")
)

func groupDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("quire_broker_group_"+name, help, []string{"group", "topic"}, nil)
}

// A GroupCollector is a prometheus.Collector of groups' lag. Every exported field is required.
//
// It answers for the partitions that the broker owns, from the mirror's cursors. So it asks nothing of other brokers or
// of the metastore, and a group needs no members. Counting a backlog needs only memory, but finding its age may need a
// search on a bookie. An age that has not been looked up is given as the greatest that it can be.
type GroupCollector struct {
	Mirror     *meta.Mirror
	Clock      *clock.Clock
	Partitions *partition.Set

	mu sync.Mutex
	// previous holds the samples of the last scrape.
	previous map[cursorKey]*sample
}

type cursorKey struct {
	group     int64
	partition meta.PartitionKey
}

// Describe implements prometheus.Collector.
func (c *GroupCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{messagesDesc, secondsDesc, groupSkippedDesc, retentionDesc} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *GroupCollector) Collect(out chan<- prometheus.Metric) {
	// The timeout starts before the lock is taken, so that the times of overlapping scrapes do not add up.
	ctx, cancel := context.WithTimeout(context.Background(), searchTimeout)
	defer cancel()
	for _, t := range capGroups(c.measure(ctx)) {
		out <- prometheus.MustNewConstMetric(messagesDesc, prometheus.GaugeValue, float64(t.messages), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(secondsDesc, prometheus.GaugeValue, t.age.Seconds(), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(groupSkippedDesc, prometheus.GaugeValue, float64(t.skipped), t.group, t.topic)
		out <- prometheus.MustNewConstMetric(retentionDesc, prometheus.GaugeValue, t.retentionUsed, t.group, t.topic)
	}
}

func (c *GroupCollector) measure(ctx context.Context) []groupTotal {
	c.mu.Lock()
	defer c.mu.Unlock()
	var groups []*metaapi.Group
	c.Mirror.View(func(s *meta.State) { groups = s.Groups() })
	now := c.Clock.Now().UnixMilli()
	latest := make(map[cursorKey]*sample, len(c.previous))
	var samples []*sample
	for _, g := range groups {
		// Each group is viewed separately, so that the mirror is not kept from its updates for long.
		snapshot := group.SnapshotOf(c.Mirror, g.ID)
		if snapshot == nil {
			continue
		}
		for _, progress := range snapshot.Partitions {
			key := cursorKey{g.ID, meta.KeyOf(progress.Partition)}
			p := c.Partitions.Get(key.partition)
			if p == nil || progress.Unsubscribed {
				continue
			}
			if backlog, served := p.Backlog(ctx, progress.Cursor.Offset); served {
				s := &sample{
					series: series{g.Name, progress.Topic.Name}, Backlog: backlog, takenAt: now, appendTime: p.AppendTime,
					settings: progress.Topic, skipped: progress.Skipped(ctx, c.Partitions, backlog.End),
				}
				s.narrow(c.previous[key])
				latest[key] = s
				samples = append(samples, s)
			}
		}
	}
	c.previous = latest
	lookUpAges(ctx, samples)
	return groupTotals(samples, now)
}

// A sample is one cursor's backlog at one scrape. Its Earliest is a lower bound
// on the first message's append time, and is raised as more is learnt.
type sample struct {
	series
	partition.Backlog
	settings *metaapi.Topic
	skipped  int64
	// exact is true once Earliest is the first message's own append time.
	exact bool
	// takenAt is when the backlog was measured, in the milliseconds of an append time.
	takenAt    int64
	appendTime func(context.Context, partition.Backlog) (int64, error)
}

// narrow raises Earliest from the cursor's previous sample, if it has one. A group
// that is stuck then needs no second search, and one that keeps up needs none at all.
func (s *sample) narrow(previous *sample) {
	switch {
	case previous == nil || s.First < previous.First:
	case s.First >= previous.End:
		s.Earliest = max(s.Earliest, previous.takenAt)
	default:
		s.Earliest = max(s.Earliest, previous.Earliest)
		s.exact = previous.exact && s.First == previous.First
	}
}

// lookUpAges finds append times until ctx ends, beginning with the backlogs that
// may be oldest. It skips any that cannot be the oldest of its series.
func lookUpAges(ctx context.Context, samples []*sample) {
	slices.SortFunc(samples, func(a, b *sample) int { return cmp.Compare(a.Earliest, b.Earliest) })
	oldest := make(map[series]int64)
	for _, s := range samples {
		known, ok := oldest[s.series]
		if s.Messages == 0 || ok && known <= s.Earliest {
			continue
		}
		if !s.exact && ctx.Err() == nil {
			if at, err := s.appendTime(ctx, s.Backlog); err == nil {
				s.Earliest, s.exact = at, true
			}
		}
		if !ok || s.Earliest < known {
			oldest[s.series] = s.Earliest
		}
	}
}

// A series is what a metric's labels name.
type series struct{ group, topic string }

// A groupTotal is the lag of a series.
type groupTotal struct {
	series
	messages      int64
	age           time.Duration
	skipped       int64
	retentionUsed float64
}

func (t groupTotal) plus(other groupTotal) groupTotal {
	return groupTotal{
		t.series, t.messages + other.messages, max(t.age, other.age),
		t.skipped + other.skipped, max(t.retentionUsed, other.retentionUsed),
	}
}

func groupTotals(samples []*sample, now int64) []groupTotal {
	sums := make(map[series]groupTotal)
	for _, s := range samples {
		t := groupTotal{series: s.series, messages: s.Messages, skipped: s.skipped}
		if s.Messages > 0 {
			t.age = time.Duration(now-s.Earliest) * time.Millisecond
			t.retentionUsed = group.RetentionUsed(s.settings, t.age, s.Bytes)
		}
		sums[s.series] = t.plus(sums[s.series])
	}
	return slices.Collect(maps.Values(sums))
}

// capGroups keeps the series that are longest behind. Names break ties, so the choice is steady while groups keep up.
func capGroups(all []groupTotal) []groupTotal {
	other := groupTotal{series: series{telemetry.OtherLabel, telemetry.OtherLabel}}
	return capSeries(all, other, groupTotal.plus, func(a, b groupTotal) int {
		return cmp.Or(cmp.Compare(b.age, a.age), cmp.Compare(a.group, b.group), cmp.Compare(a.topic, b.topic))
	})
}

// capSeries bounds the series of a metric. It keeps the totals that come first in an order, and adds the rest to other.
func capSeries[T any](all []T, other T, plus func(a, b T) T, order func(a, b T) int) []T {
	if len(all) <= telemetry.MaxNamedSeries {
		return all
	}
	slices.SortFunc(all, order)
	for _, t := range all[telemetry.MaxNamedSeries:] {
		other = plus(other, t)
	}
	return append(all[:telemetry.MaxNamedSeries], other)
}
