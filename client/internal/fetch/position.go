package fetch

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Position is a place in a partition, of which Locate finds the offset.
type Position struct {
	Kind Kind
	N    int64
	Time *time.Time
	// Uncommitted lets the end, or a time, lie behind an open transaction. Otherwise those stop where it begins.
	Uncommitted bool
}

// Earliest is the oldest message that a partition holds.
var Earliest Position

// A Kind says what a Position counts from. The zero value is the partition's start.
type Kind int

// A position may also be the offset N, N messages before the end, or the first message from Time on.
const (
	AtOffset Kind = iota + 1
	BeforeEnd
	AtTime
)

// Bounds holds the offset of a position in a partition, and the end that the partition had at the time.
type Bounds struct {
	From, End int64
	// uncommittedEnd is the next offset to be written, if an open transaction holds End back.
	uncommittedEnd int64
}

// Check fails if the partition does not reach From.
func (b Bounds) Check(topic string, partition int) error {
	switch end := max(b.End, b.uncommittedEnd); {
	case b.From < 0:
		return errs.New(errs.Invalid, "offset %d of topic %q partition %d is negative", b.From, topic, partition)
	case b.From > end:
		return errs.New(errs.OffsetOutOfRange, "offset %d is past the end of topic %q partition %d, which is %d",
			b.From, topic, partition, end)
	}
	return nil
}

// Choose returns the wanted partitions in order, or all if none is named. The count includes removed partitions, which
// can still be read.
func Choose(topic string, wanted []int, count int) ([]int, error) {
	if len(wanted) == 0 {
		return xslices.Range(count), nil
	}
	for _, partition := range wanted {
		if err := errs.CheckPartition(topic, partition, count); err != nil {
			return nil, err
		}
	}
	return xslices.Distinct(wanted), nil
}

// Locate finds a position in each of the given partitions, and fails if it is past the end of any.
func Locate(ctx context.Context, c *conn.Client, topic conn.Topic, partitions []int, p Position) ([]Bounds, error) {
	bounds, err := LocateUnchecked(ctx, c, topic, partitions, p)
	for i, b := range bounds {
		if err := b.Check(topic.Name, partitions[i]); err != nil {
			return nil, err
		}
	}
	return bounds, err
}

// LocateUnchecked is Locate, except that a position may lie past a partition's end.
func LocateUnchecked(
	ctx context.Context, c *conn.Client, topic conn.Topic, partitions []int, p Position,
) ([]Bounds, error) {
	if p.N < 0 {
		return nil, errs.New(errs.Invalid, "offset or count %d is negative", p.N)
	}
	found, err := offsets(ctx, c, topic, partitions, p)
	if err != nil {
		return nil, err
	}
	if p.Kind == BeforeEnd {
		return lastMessages(ctx, c, topic, partitions, found, p.N)
	}
	return xslices.Map(found, func(o *brokerapi.Offsets) Bounds {
		b := Bounds{o.StartOffset, o.EndOffset, o.GetUncommittedEnd()}
		switch p.Kind {
		case AtOffset:
			b.From = p.N
		case AtTime:
			b.From = o.Offset
		}
		return b
	}), nil
}

// LocateEarliest is Locate for Earliest, for a caller that has no use for the ends. If a partition is not being served,
// its start is taken from the metastore, so that it does not delay the others.
func LocateEarliest(ctx context.Context, c *conn.Client, topic conn.Topic, partitions []int) ([]Bounds, error) {
	brief, cancel := context.WithTimeout(ctx, conn.StallTimeout)
	defer cancel()
	bounds, err := LocateUnchecked(brief, c, topic, partitions, Earliest)
	if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		return bounds, err
	}
	var d *brokerapi.TopicDescription
	err = c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		d, err = b.DescribeTopic(ctx, topic.Name)
		return err
	})
	if err != nil {
		return nil, err
	}
	unserved := make(map[int]*Bounds)
	for _, p := range d.Partitions {
		if p.Error != nil && conn.TopicFrom(d.Topic).ID == topic.ID {
			unserved[int(p.ID)] = &Bounds{From: p.StartOffset, End: p.EndOffset}
		}
	}
	served := slices.DeleteFunc(slices.Clone(partitions), func(partition int) bool { return unserved[partition] != nil })
	if bounds, err = LocateUnchecked(ctx, c, topic, served, Earliest); err != nil {
		return nil, err
	}
	for i, partition := range partitions {
		if s := unserved[partition]; s != nil {
			bounds = slices.Insert(bounds, i, *s)
		}
	}
	return bounds, nil
}

// offsets returns the offsets of the given partitions, in order, and searches for an append time if there is one. A
// retry asks only about the partitions that failed.
func offsets(
	ctx context.Context, c *conn.Client, topic conn.Topic, partitions []int, p Position,
) ([]*brokerapi.Offsets, error) {
	common := brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID}
	if p.Time != nil {
		// Rounding down errs on the side of reading a message rather than missing it.
		common.Time = new(p.Time.UnixMilli())
	}
	if p.Uncommitted && p.N == 0 { // The last N messages are committed ones.
		common.Isolation = brokerapi.Isolation_UNCOMMITTED
	}
	found := make([]*brokerapi.Offsets, len(partitions))
	missing := xslices.Range(len(partitions))
	return found, c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		answers, err := seek(ctx, b, xslices.Map(missing, func(i int) *brokerapi.SeekQuery {
			query := common
			query.Partition = int32(partitions[i])
			return &query
		}))
		if err != nil {
			return err
		}
		var failed []int
		for i, answer := range answers {
			found[missing[i]] = answer
			if answer.Error != nil {
				failed = append(failed, missing[i])
				// The first error that a retry cannot cure is kept, or else the last.
				if err == nil || errs.Retriable(err) {
					err = answer.Error
				}
			}
		}
		missing = failed
		return err
	})
}

// lastMessages returns the bounds of partitions' last n messages. They start n offsets before the end, unless that
// range has a gap. In that case the start is found by bisection.
func lastMessages(
	ctx context.Context, c *conn.Client, topic conn.Topic, partitions []int, found []*brokerapi.Offsets, n int64,
) ([]Bounds, error) {
	// The offset sought lies from low to high, and guess is the offset to try next.
	type search struct {
		*Bounds
		partition        int32
		low, high, guess int64
	}
	bounds := make([]Bounds, len(found))
	var open []*search
	for i, o := range found {
		high := max(o.StartOffset, o.EndOffset-n)
		bounds[i] = Bounds{From: high, End: o.EndOffset}
		if n > 0 && high > o.StartOffset {
			open = append(open, &search{&bounds[i], int32(partitions[i]), o.StartOffset, high, high})
		}
	}
	for len(open) > 0 {
		var answers []*brokerapi.Offsets
		err := c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
			answers, err = seek(ctx, b, xslices.Map(open, func(s *search) *brokerapi.SeekQuery {
				return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: s.partition, BacklogFrom: new(s.guess)}
			}))
			for _, answer := range answers {
				if answer.Error != nil && answer.Backlog == 0 { // a broker can count messages that it cannot read
					return answer.Error
				}
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		for i, s := range open {
			if appended := answers[i].EndOffset - s.End; answers[i].Backlog-appended >= n {
				s.low = s.guess
			} else {
				s.high = s.guess - 1
			}
			s.From = s.low
			s.guess = s.high - (s.high-s.low)/2
		}
		open = slices.DeleteFunc(open, func(s *search) bool { return s.low == s.high })
	}
	return bounds, nil
}

func seek(ctx context.Context, b *brokerapi.BrokerClient, qs []*brokerapi.SeekQuery) ([]*brokerapi.Offsets, error) {
	answers, err := b.Seek(ctx, &brokerapi.SeekRequest{Queries: qs})
	if err == nil && len(answers) != len(qs) {
		return nil, errs.New(errs.Unavailable, "a broker gave %d answers to %d queries", len(answers), len(qs))
	}
	return answers, err
}
