package partition

import (
	"context"
	"errors"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A Backlog is what a partition holds from some offset on.
type Backlog struct {
	// Messages leaves out gaps.
	Messages int64
	// Bytes is about how much they take.
	Bytes int64
	// The messages lie from First up to End.
	First, End int64
	// Earliest is an append time that none of them is older than.
	Earliest int64
}

// Backlog measures from an offset. It reads only around lost entries, and
// reports false at once if the partition is changing hands.
func (p *Partition) Backlog(ctx context.Context, from int64) (Backlog, bool) {
	v := p.log.find(func(span) bool { return true })
	if !v.ready || v.refusal != nil {
		return Backlog{}, false
	}
	from = max(from, v.start)
	b := Backlog{First: v.end, End: v.end}
	if from >= v.end {
		return b, true
	}
	for _, s := range p.log.between(from, v.end) {
		first := max(s.FirstOffset, from)
		if b.Messages == 0 {
			b.First, b.Earliest = first, s.FirstTime
		}
		b.Messages += p.count(ctx, s, first, min(s.EndOffset, v.end))
		b.Bytes += s.bytesFrom(first)
	}
	return b, true
}

// bytesFrom estimates the size of a span from an offset on, taking its messages to be alike.
func (s span) bytesFrom(offset int64) int64 {
	share := float64(s.EndOffset-max(offset, s.FirstOffset)) / float64(s.EndOffset-s.FirstOffset)
	return int64(share * float64(s.Bytes))
}

// AppendTime returns that of a backlog's first message, which may take a search
// on a bookie.
func (p *Partition) AppendTime(ctx context.Context, b Backlog) (int64, error) {
	found := brokerapi.Offsets{EndOffset: b.End}
	switch p.measure(ctx, &found, b.First); {
	case found.Error != nil:
		return 0, found.Error
	case found.Backlog == 0:
		return 0, errors.New("the backlog has expired")
	}
	return found.BacklogTime, nil
}
