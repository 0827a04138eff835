package client

import (
	"context"
	"time"
)

// A Position is a place in a partition at which to start reading. The zero
// value is Earliest.
type Position struct {
	kind positionKind
	n    int64
	time *time.Time
}

type positionKind int

const (
	earliest positionKind = iota
	atOffset
	beforeEnd
	atTime
)

// Earliest is the oldest message that the partition holds.
func Earliest() Position { return Position{} }

// Latest is the partition's end: only later messages are read.
func Latest() Position { return BeforeEnd(0) }

// AtOffset is the given offset. One that is no longer held yields a Gap, and one
// past the end is ErrOffsetOutOfRange.
func AtOffset(offset int64) Position { return Position{kind: atOffset, n: offset} }

// BeforeEnd is n offsets before the partition's end, or Earliest if that is later.
func BeforeEnd(n int64) Position { return Position{kind: beforeEnd, n: n} }

// AtTime is the first message appended in the millisecond of t or later, or
// Latest if there is none.
func AtTime(t time.Time) Position { return Position{kind: atTime, time: &t} }

// A span is where a position lies in a partition, and where that ended.
type span struct{ from, end int64 }

// locate finds a position in each of the given partitions.
func (c *Client) locate(ctx context.Context, topic Topic, partitions []int, p Position) ([]span, error) {
	if p.n < 0 {
		return nil, errorf(ErrInvalid, "offset or count %d is negative", p.n)
	}
	for _, partition := range partitions {
		if err := topic.checkPartition(partition); err != nil {
			return nil, err
		}
	}
	found, err := c.seek(ctx, topic, partitions, p.time)
	if err != nil {
		return nil, err
	}
	spans := make([]span, len(found))
	for i, o := range found {
		s := span{end: o.EndOffset}
		switch p.kind {
		case earliest:
			s.from = o.StartOffset
		case atOffset:
			s.from = p.n
		case beforeEnd:
			s.from = max(o.StartOffset, o.EndOffset-p.n)
		case atTime:
			s.from = o.Offset
		}
		if s.from > s.end {
			return nil, errorf(ErrOffsetOutOfRange, "offset %d is past the end of topic %q partition %d, which is %d", s.from, topic.Name, partitions[i], s.end)
		}
		spans[i] = s
	}
	return spans, nil
}
