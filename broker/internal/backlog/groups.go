// Package backlog exports how far each group is behind and what each queue holds, when a broker is scraped.
//
// Only a scrape starts a measurement. While measuring is slow, as in a large cluster, each scrape reports the one that
// the scrape before it started. A measurement has limited time to wait for other nodes, and what it could not find out
// is never shown as a smaller backlog than there may be.
package backlog

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

const (
	// searchTimeout is how long a measurement may wait on bookies to count backlogs, and again to find their ages.
	searchTimeout = time.Second
	// skippingWindow is how long a group counts as skipping after it has skipped a message.
	skippingWindow = time.Hour
	// groupsPerView bounds the groups that are listed in one view of the mirror.
	groupsPerView = 1024
)

var (
	messagesDesc = groupDesc("lag_messages",
		"Messages that a group has yet to commit, in the partitions that this broker owns.")
	secondsDesc = groupDesc("lag_seconds",
		"The age of the oldest message that a group has yet to commit, in the partitions that this broker owns.")
	groupSkippedDesc = groupDesc("skipped_messages",
		"An upper bound on the messages that expired or were lost before a group read them, since its last seek.")
	skippingDesc  = groupDesc("skipping", "1 if this broker has seen a group skip messages in the last hour, else 0.")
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

	measurer measurer[groupTotal]
	// previous holds the samples of the last measurement, and belongs to the one that is running.
	previous map[cursorKey]*sample
}

type cursorKey struct {
	group     int64
	partition meta.PartitionKey
}

// Describe implements prometheus.Collector.
func (c *GroupCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{messagesDesc, secondsDesc, groupSkippedDesc, skippingDesc, retentionDesc} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *GroupCollector) Collect(out chan<- prometheus.Metric) {
	totals, elapsed := c.measurer.get(c.Clock.Now, c.measure)
	for _, t := range totals {
		send := func(desc *prometheus.Desc, value float64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, t.group, t.topic)
		}
		if t.messages > 0 {
			t.age += elapsed
		}
		send(messagesDesc, float64(t.messages))
		send(secondsDesc, t.age.Seconds())
		send(groupSkippedDesc, float64(t.skipped))
		send(skippingDesc, float64(bit(t.skipping)))
		send(retentionDesc, t.retentionUsed)
	}
}

func (c *GroupCollector) measure(now int64) []groupTotal {
	samples := c.sample(now)
	// The search has a timeout of its own, so that a great many cursors do not leave it without time.
	ctx, cancel := context.WithTimeout(context.Background(), searchTimeout)
	defer cancel()
	lookUpAges(ctx, samples)
	return capGroups(groupTotals(samples, now))
}

// sample counts the backlog of every cursor in the partitions that this broker serves.
func (c *GroupCollector) sample(now int64) (samples []*sample) {
	ctx, cancel := context.WithTimeout(context.Background(), searchTimeout)
	defer cancel()
	latest := make(map[cursorKey]*sample, len(c.previous))
	for g := range c.groups {
		for p, progress := range group.OwnedProgress(c.Mirror, c.Partitions, g) {
			backlog, served := p.Backlog(ctx, progress.Cursor.Offset)
			if !served {
				continue
			}
			key := cursorKey{g.ID, meta.KeyOf(progress.Partition)}
			s := &sample{
				series: series{g.Name, progress.Topic.Name}, Backlog: backlog, takenAt: now, appendTime: p.AppendTime,
				settings: progress.Topic,
			}
			previous := c.previous[key]
			s.narrow(previous)
			if previous != nil {
				s.skipped = previous.skipped
			}
			s.skipped = s.skipped.after(progress.Skipped(ctx, c.Partitions, backlog.End), now)
			latest[key] = s
			samples = append(samples, s)
		}
	}
	c.previous = latest
	return samples
}

// groups yields every group, without holding the mirror's lock.
func (c *GroupCollector) groups(yield func(*metaapi.Group) bool) {
	var batch []*metaapi.Group
	for next, more := "", true; more; {
		batch, more = batch[:0], false
		c.Mirror.View(func(s *meta.State) {
			for g := range s.GroupsFrom(next) {
				if len(batch) == groupsPerView {
					next, more = g.Name, true
					break
				}
				batch = append(batch, g)
			}
		})
		for _, g := range batch {
			if !yield(g) {
				return
			}
		}
	}
}

// A sample is one cursor's backlog at one scrape. Its Earliest is a lower bound
// on the first message's append time, and is raised as more is learnt.
type sample struct {
	series
	partition.Backlog
	settings *metaapi.Topic
	skipped  growth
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
	behind := slices.DeleteFunc(slices.Clone(samples), func(s *sample) bool { return s.Messages == 0 })
	slices.SortFunc(behind, func(a, b *sample) int { return cmp.Compare(a.Earliest, b.Earliest) })
	oldest := make(map[series]int64)
	for _, s := range behind {
		known, ok := oldest[s.series]
		if ok && known <= s.Earliest {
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
	skipping      bool
}

func (t groupTotal) plus(other groupTotal) groupTotal {
	return groupTotal{
		t.series, t.messages + other.messages, max(t.age, other.age),
		t.skipped + other.skipped, max(t.retentionUsed, other.retentionUsed), t.skipping || other.skipping,
	}
}

func groupTotals(samples []*sample, now int64) []groupTotal {
	sums := make(map[series]groupTotal)
	for _, s := range samples {
		t := groupTotal{series: s.series, messages: s.Messages, skipped: s.skipped.count}
		t.skipping = s.skipped.grewWithin(skippingWindow, now)
		if s.Messages > 0 {
			t.age = time.Duration(now-s.Earliest) * time.Millisecond
			t.retentionUsed = group.RetentionUsed(s.settings, t.age, s.Bytes)
		}
		sums[s.series] = t.plus(sums[s.series])
	}
	return slices.Collect(maps.Values(sums))
}

// capGroups keeps the series that are skipping, and then those that are longest behind. Names break ties, so the choice
// is steady while groups keep up.
func capGroups(all []groupTotal) []groupTotal {
	other := groupTotal{series: series{telemetry.OtherLabel, telemetry.OtherLabel}}
	return capSeries(all, other, groupTotal.plus, func(a, b groupTotal) int {
		return cmp.Or(trueFirst(a.skipping, b.skipping), cmp.Compare(b.age, a.age),
			strings.Compare(a.group, b.group), strings.Compare(a.topic, b.topic))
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
	return slices.Concat(all[:telemetry.MaxNamedSeries], []T{other})
}
