package client

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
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

// BeforeEnd is n messages before the partition's end, or Earliest if it holds
// fewer. The offsets of a gap do not count.
func BeforeEnd(n int64) Position { return Position{kind: beforeEnd, n: n} }

// AtTime is the first message appended in the millisecond of t or later, or
// Latest if there is none.
func AtTime(t time.Time) Position { return Position{kind: atTime, time: &t} }

// A span is where a position lies in a partition, and where that ended.
type span struct{ from, end int64 }

func (s span) check(topic string, partition int) error {
	switch {
	case s.from < 0:
		return errorf(ErrInvalid, "offset %d of topic %q partition %d is negative", s.from, topic, partition)
	case s.from > s.end:
		return errorf(ErrOffsetOutOfRange, "offset %d is past the end of topic %q partition %d, which is %d", s.from, topic, partition, s.end)
	}
	return nil
}

// choose returns the wanted partitions in order, or all if none is named. A
// topic's count includes those that are removed, which can still be read.
func choose(topic string, wanted []int, count int) ([]int, error) {
	if len(wanted) == 0 {
		return upTo(count), nil
	}
	for _, partition := range wanted {
		if partition < 0 || partition >= count {
			return nil, errorf(ErrInvalid, "topic %q has no partition %d: its partitions are 0 to %d", topic, partition, count-1)
		}
	}
	return distinct(wanted), nil
}

// locate finds a position in each of the given partitions, which must hold it.
func (c *Client) locate(ctx context.Context, topic Topic, partitions []int, p Position) ([]span, error) {
	spans, err := c.spans(ctx, topic, partitions, p)
	for i, s := range spans {
		if err := s.check(topic.Name, partitions[i]); err != nil {
			return nil, err
		}
	}
	return spans, err
}

// starts is locate for Earliest, for a caller that has no use for the ends. A start
// is on record, so a partition that cannot be served need hold up no other.
func (c *Client) starts(ctx context.Context, topic Topic, partitions []int) ([]span, error) {
	brief, cancel := context.WithTimeout(ctx, stall)
	defer cancel()
	spans, err := c.spans(brief, topic, partitions, Earliest())
	if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		return spans, err
	}
	d, err := c.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return nil, err
	}
	unserved := make(map[int]span)
	for _, p := range d.Partitions {
		if p.Err != nil && d.Topic.ID == topic.ID {
			unserved[p.ID] = span{p.Start, p.End}
		}
	}
	served := slices.DeleteFunc(slices.Clone(partitions), func(partition int) bool { _, ok := unserved[partition]; return ok })
	if spans, err = c.spans(ctx, topic, served, Earliest()); err != nil {
		return nil, err
	}
	for i, partition := range partitions {
		if s, ok := unserved[partition]; ok {
			spans = slices.Insert(spans, i, s)
		}
	}
	return spans, nil
}

// spans is locate, except that a position may lie past a partition's end.
func (c *Client) spans(ctx context.Context, topic Topic, partitions []int, p Position) ([]span, error) {
	if p.n < 0 {
		return nil, errorf(ErrInvalid, "offset or count %d is negative", p.n)
	}
	found, err := c.seek(ctx, topic, partitions, p.time)
	if err != nil {
		return nil, err
	}
	if p.kind == beforeEnd {
		return c.lastMessages(ctx, topic, partitions, found, p.n)
	}
	spans := make([]span, len(found))
	for i, o := range found {
		s := span{end: o.EndOffset}
		switch p.kind {
		case earliest:
			s.from = o.StartOffset
		case atOffset:
			s.from = p.n
		case atTime:
			s.from = o.Offset
		}
		spans[i] = s
	}
	return spans, nil
}

// lastMessages returns the spans of partitions' last n messages. Each starts n
// offsets back unless there is a gap among those, and is then found by bisection.
func (c *Client) lastMessages(ctx context.Context, topic Topic, partitions []int, found []*brokerapi.Offsets, n int64) ([]span, error) {
	// A span's start lies from low to high, and probe is the offset to try next.
	type search struct {
		*span
		partition        int
		low, high, probe int64
	}
	spans, open := make([]span, len(found)), make([]*search, len(found))
	for i, o := range found {
		high := max(o.StartOffset, o.EndOffset-n)
		spans[i], open[i] = span{high, o.EndOffset}, &search{&spans[i], partitions[i], o.StartOffset, high, high}
	}
	for n > 0 {
		if open = slices.DeleteFunc(open, func(s *search) bool { return s.low == s.high }); len(open) == 0 {
			break
		}
		answers, err := c.backlogs(ctx, convert(open, func(s *search) *brokerapi.SeekQuery {
			return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: int32(s.partition), BacklogFrom: new(s.probe)}
		}))
		if err != nil {
			return nil, err
		}
		for i, s := range open {
			if since := answers[i].EndOffset - s.end; answers[i].Backlog-since >= n {
				s.low = s.probe
			} else {
				s.high = s.probe - 1
			}
			s.from, s.probe = s.low, s.high-(s.high-s.low)/2
		}
	}
	return spans, nil
}

// backlogs asks how many messages follow offsets. A broker can count those that it cannot read.
func (c *Client) backlogs(ctx context.Context, queries []*brokerapi.SeekQuery) (answers []*brokerapi.Offsets, err error) {
	err = c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		if answers, err = b.Seek(ctx, &brokerapi.SeekRequest{Queries: queries}); err != nil {
			return err
		}
		if len(answers) != len(queries) {
			return errorf(ErrUnavailable, "a broker gave %d answers to %d queries", len(answers), len(queries))
		}
		for _, answer := range answers {
			if answer.Error != nil && answer.Backlog == 0 {
				return answer.Error
			}
		}
		return nil
	})
	return answers, err
}
