package lag

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/internal/telemetry"
)

// A series is what a metric's labels name.
type series struct{ group, topic string }

// A total is the lag of a series.
type total struct {
	series
	messages      int64
	age           time.Duration
	skipped       int64
	retentionUsed float64
}

func (t total) plus(other total) total {
	return total{
		t.series, t.messages + other.messages, max(t.age, other.age),
		t.skipped + other.skipped, max(t.retentionUsed, other.retentionUsed),
	}
}

func totals(readings []*reading, now int64) []total {
	sums := make(map[series]total)
	for _, r := range readings {
		t := total{series: r.series, messages: r.Messages, skipped: r.skipped}
		if r.Messages > 0 {
			t.age = time.Duration(now-r.Earliest) * time.Millisecond
			t.retentionUsed = group.RetentionUsed(r.settings, t.age, r.Bytes)
		}
		sums[r.series] = t.plus(sums[r.series])
	}
	return slices.Collect(maps.Values(sums))
}

// capped names the series that are longest behind, and folds the rest into one.
// Names break ties, so that the choice is steady while groups keep up.
func capped(all []total) []total {
	if len(all) <= telemetry.MaxNamedSeries {
		return all
	}
	slices.SortFunc(all, func(a, b total) int {
		return cmp.Or(cmp.Compare(b.age, a.age), cmp.Compare(a.group, b.group), cmp.Compare(a.topic, b.topic))
	})
	rest := total{series: series{telemetry.OtherLabel, telemetry.OtherLabel}}
	for _, t := range all[telemetry.MaxNamedSeries:] {
		rest = rest.plus(t)
	}
	return append(all[:telemetry.MaxNamedSeries], rest)
}
