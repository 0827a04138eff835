package meta

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// Subscriptions returns the topics that a group's members read, in order. If it has
// none, they are those of the last, or empty if that is not known.
func Subscriptions(g *metaapi.Group) []int64 {
	if len(g.Members) == 0 {
		return g.LastTopics
	}
	var topics []int64
	for _, m := range g.Members {
		topics = append(topics, m.Topics...)
	}
	slices.Sort(topics)
	return slices.Compact(topics)
}

// CountSkipped counts the offsets that a cursor passes over as gaps on its way to an offset:
// those below the partition's start, and those in the lost ranges.
func CountSkipped(c *metaapi.Cursor, start, to int64, lost []*metaapi.Range) (count int64) {
	from := c.Offset
	if from < 0 && c.Origin != nil {
		from = *c.Origin
	}
	// A member that is told of expiry goes straight to the start. One that stops
	// short of it had fetched those messages in time.
	if 0 <= from && from < start && start <= to {
		count = start - from
	}
	for _, r := range lost {
		count += max(min(r.Limit, to)-max(r.First, from, start), 0)
	}
	return count
}
