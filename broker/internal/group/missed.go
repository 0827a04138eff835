package group

import (
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// nearExpiry is the share of a topic's retention at which a backlog is worth a note.
const nearExpiry = 0.75

// vastCount is less than the width of any gap whose true extent is unknown, which is about 2^32 or more.
const vastCount = 1 << 31

// Lost returns the lost ranges that a cursor may meet on its way to an offset.
func Lost(ctx context.Context, partitions *partition.Set, c *metaapi.Cursor, to int64) (lost []*metaapi.Range) {
	for _, gap := range partitions.Gaps(ctx, meta.CursorKey(c), c.Offset, to) {
		lost = append(lost, &metaapi.Range{First: gap.FirstOffset, Limit: gap.NextOffset})
	}
	return lost
}

// Skipped counts the offsets that the group has passed over as gaps, and those that
// it is bound to before it reaches the partition's end.
func (p Place) Skipped(ctx context.Context, partitions *partition.Set, end int64) int64 {
	return p.Cursor.Skipped + meta.CountSkipped(p.Cursor, p.Partition.StartOffset, end, Lost(ctx, partitions, p.Cursor, end))
}

// RetentionUsed returns the share of a topic's retention that a backlog takes, by its
// age or its size, whichever is more. At 1 its first message expires.
func RetentionUsed(t *metaapi.Topic, age time.Duration, bytes int64) (used float64) {
	if t.RetentionMs > 0 {
		used = float64(age.Milliseconds()) / float64(t.RetentionMs)
	}
	if t.RetentionBytes > 0 {
		used = max(used, float64(bytes)/float64(t.RetentionBytes))
	}
	return used
}

// ExplainMisses says in words what a group has missed in a partition and whether it
// soon will miss more, given its RetentionUsed. It returns nothing if all is well.
func ExplainMisses(skipped int64, used float64) (notes []string) {
	if skipped > 0 {
		notes = append(notes, fmt.Sprintf("up to %d messages expired or were lost before the group read them", skipped))
	}
	if skipped >= vastCount {
		notes[0] += " (a gap that a crash or a restore left counts at its full width, and may hide no message at all)"
	}
	if used >= nearExpiry {
		notes = append(notes, fmt.Sprintf("unread messages will soon expire: the backlog takes %.0f%% of the retention", 100*min(used, 1)))
	}
	return notes
}
