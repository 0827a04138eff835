package dispatch

import (
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// OpenLimit is how many open messages pause reading. Reads already begun may go on to
	// twice that, which bounds the board and what the metastore holds of it.
	OpenLimit = 50_000
	// chunkBytes is where the rest of a read is left, since batches may decompress to much.
	chunkBytes = 4 << 20
)

// NextReread returns where a partition has the first body that is wanted and is not in hand.
func (b *Dispatcher) NextReread(partition int32) (offset int64, ok bool) {
	s := b.source(partition)
	if b.shelf.pinned >= readyBytes && b.unplaced == 0 || b.shelf.pinned >= shelfBytes {
		return 0, false
	}
	return s.missing.least(func(offset int64) bool {
		m := s.open.at(offset)
		return m != nil && m.body == nil && !m.gone && (m.wanted() || m.unplaced)
	})
}

// WantsMessages reports whether new messages should be read.
func (b *Dispatcher) WantsMessages() bool {
	return b.unplaced == 0 && b.opened() < OpenLimit && b.shelf.pinned < readyBytes
}

// NextRead returns the first offset of a partition that has not been read, and whether it may be.
func (b *Dispatcher) NextRead(partition int32) (offset int64, ok bool) {
	s := b.source(partition)
	return s.next, s.next < s.end
}

// AddBatches takes in batches. With fresh, they were read from Next and may open messages;
// otherwise they only give bodies to those that are open.
func (b *Dispatcher) AddBatches(partition int32, batches []*brokerapi.StoredBatch, fresh bool) (err error) {
	s, c := b.source(partition), &chunk{bytes: chunkOverhead}
	for _, batch := range batches {
		if err != nil || c.bytes >= chunkBytes {
			break
		}
		err = b.unpack(s, batch, c, fresh)
	}
	if c.live == 0 {
		return err
	}
	// Only now is the chunk's size known, which pinning it counts.
	for _, m := range c.messages {
		if m.wanted() {
			b.enlist(m)
		}
		b.place(m)
	}
	b.shelf.add(c)
	return err
}

func (b *Dispatcher) unpack(s *source, batch *brokerapi.StoredBatch, c *chunk, fresh bool) error {
	bodies, size := make([]body, 0, min(record.Batch(batch.Batch).Count(), OpenLimit)), 0
	defer func() { c.bytes += max(size, len(batch.Batch)) }()
	for r, err := range record.Batch(batch.Batch).Records() {
		if err != nil {
			return err
		}
		offset, content := r.Offset, body{Record: r, appendTime: batch.AppendTime, chunk: c}
		size += content.size()
		isNew := fresh && offset == s.next && offset < s.end && b.opened() < 2*OpenLimit
		from, ours := origin{s.partition, offset}, true
		if s.partition == meta.DeadLetters {
			from, ours = content.unseal(b.queue.Name)
		}
		var m *message
		switch {
		case !isNew:
			m = s.open.at(offset)
		case ours:
			m = b.open(s, offset)
		default:
			b.changes.pass(s, offset, offset+1)
		}
		if isNew {
			s.next++
			s.skip()
		}
		if m != nil && m.body == nil {
			m.origin, m.hasOrigin, bodies = from, true, append(bodies, content)
			m.body, c.messages, c.live = &bodies[len(bodies)-1], append(c.messages, m), c.live+1
		}
	}
	return nil
}

// place puts a message in its key's line, if it is in none and has just got its body.
func (b *Dispatcher) place(m *message) {
	keyed := b.queue.Ordered && m.body.Key != nil //mutant:key-order
	switch {
	case m.unplaced:
		if m.unplaced, b.unplaced = false, b.unplaced-1; keyed {
			b.lines.join(m, m.body.Key)
		}
	case m.state == behind && m.line == nil && (!keyed || b.lines.join(m, m.body.Key)):
		b.move(m, ready)
	}
}

// AddGap takes in a gap, as Take does batches, and returns how many offsets it is done with.
func (b *Dispatcher) AddGap(partition int32, gap *brokerapi.Gap, fresh bool) (skipped int64) {
	s := b.source(partition)
	defer func() { b.changes.skipped += skipped }()
	if !fresh {
		for m := range s.open.all() {
			switch {
			case m.body != nil || m.offset < gap.FirstOffset || m.offset >= gap.NextOffset:
			case m.state == leased:
				// Its worker has a copy, so its key is not free.
				m.gone = true
			default:
				b.finish(m)
				skipped++
			}
		}
		return skipped
	}
	for limit := min(gap.NextOffset, s.end); gap.FirstOffset <= s.next && s.next < limit; s.skip() {
		first := s.next
		if s.next = limit; len(s.ahead) > 0 {
			s.next = min(limit, s.ahead[0].First)
		}
		b.changes.pass(s, first, s.next)
		skipped += s.next - first
	}
	return skipped
}
