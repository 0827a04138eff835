package dispatch

// This file says what the caller should read, takes in what it has read, and caches the messages' bodies.

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// OpenLimit is how many open messages pause reading. Reads that have begun may go on to twice that, which bounds
	// the dispatcher's memory and what the metastore holds of the queue.
	OpenLimit = 50_000
	// Reading also pauses while maxPinnedBytes hold bodies that are about to be used.
	maxPinnedBytes = 14 << 20
	// Other bodies are evicted beyond maxCachedBytes, and read again when they are needed. So messages that wait behind
	// a stuck key take little memory, however large they are.
	maxCachedBytes = 24 << 20
	// AddBatches ignores the batches that follow maxChunkBytes, since a small read may decompress to a large one.
	maxChunkBytes = 4 << 20

	// These are the memory that each thing is counted as taking beside its bytes.
	bodyOverhead   = 128
	headerOverhead = 48
	chunkOverhead  = 4 << 10
)

// WantsMessages reports whether new messages should be read.
func (d *Dispatcher) WantsMessages() bool {
	return d.unknownKeys == 0 && d.openCount() < OpenLimit && d.bodies.pinnedBytes < maxPinnedBytes
}

// NextRead returns the first offset of a partition that has not been read, and whether it may be.
func (d *Dispatcher) NextRead(partition int32) (offset int64, ok bool) {
	s := d.source(partition)
	return s.next, s.next < s.end
}

// NextReread returns the first offset of a partition whose body is needed and is not cached.
func (d *Dispatcher) NextReread(partition int32) (offset int64, ok bool) {
	// No new message is read until every inherited key is known, so rereads get the higher limit until then.
	if d.bodies.pinnedBytes >= maxPinnedBytes && d.unknownKeys == 0 || d.bodies.pinnedBytes >= maxCachedBytes {
		return 0, false
	}
	s := d.source(partition)
	return s.toReread.first(func(offset int64) bool {
		m := s.open.at(offset)
		return m != nil && m.body == nil && !m.inGap && (m.needsBody() || m.keyUnknown)
	})
}

// AddBatches takes in the result of a read. If fresh is true, the read began at NextRead and may open messages.
// Otherwise it only gives bodies to those that are open.
func (d *Dispatcher) AddBatches(partition int32, batches []*brokerapi.StoredBatch, fresh bool) (err error) {
	s := d.source(partition)
	c := &chunk{bytes: chunkOverhead}
	for _, batch := range batches {
		if err != nil || c.bytes >= maxChunkBytes {
			break
		}
		err = d.unpack(s, batch, c, fresh)
	}
	if c.open == 0 {
		return err
	}
	// Enqueuing a message pins its chunk, so this has to wait until the chunk's size is known.
	for _, m := range c.messages {
		if m.needsBody() {
			d.enqueue(m)
		}
		d.joinKeyQueue(m)
	}
	d.bodies.add(c)
	return err
}

// unpack opens a batch's new messages, and adds to a chunk the bodies that open messages lack.
func (d *Dispatcher) unpack(s *source, batch *brokerapi.StoredBatch, c *chunk, fresh bool) error {
	bodies := make([]body, 0, min(record.Batch(batch.Batch).Count(), OpenLimit))
	size := 0
	defer func() { c.bytes += max(size, len(batch.Batch)) }()
	for r, err := range record.Batch(batch.Batch).Records() {
		if err != nil {
			return err
		}
		b := body{Record: r, appendTime: batch.AppendTime, chunk: c}
		size += b.size()
		from, ours := origin{s.partition, r.Offset}, true
		if s.partition == meta.DeadLetters {
			from, ours = b.unwrapLetter(d.queue.Name)
		}
		isNew := fresh && r.Offset == s.next && r.Offset < s.end && d.openCount() < 2*OpenLimit
		var m *message
		switch {
		case !isNew:
			m = s.open.at(r.Offset)
		case ours:
			m = d.open(s, r.Offset)
		default:
			d.changes.addSkipped(s, r.Offset, r.Offset+1)
		}
		if isNew {
			s.next++
			s.skipInherited()
		}
		if m != nil && m.body == nil {
			bodies = append(bodies, b)
			m.body = &bodies[len(bodies)-1]
			m.origin, m.hasOrigin = from, true
			c.messages = append(c.messages, m)
			c.open++
		}
	}
	return nil
}

// joinKeyQueue puts a message whose body has just been read into its key's queue, if it needs one. A new message
// becomes ready, unless an earlier one has its key. An inherited message keeps its state.
func (d *Dispatcher) joinKeyQueue(m *message) {
	keyed := d.queue.Ordered && m.body.Key != nil //mutant:key-order
	switch {
	case m.keyUnknown:
		m.keyUnknown = false
		d.unknownKeys--
		if keyed {
			d.keyQueues.add(m, m.body.Key)
		}
	case m.state == behindKey && m.keyQueue == nil: // The message is new.
		first := true
		if keyed {
			first = d.keyQueues.add(m, m.body.Key)
		}
		if first {
			d.setState(m, ready)
		}
	}
}

// AddGap is AddBatches for a read that found a gap. It returns how many offsets that makes done.
func (d *Dispatcher) AddGap(partition int32, gap *brokerapi.Gap, fresh bool) (skipped int64) {
	if fresh {
		skipped = d.skipUnread(d.source(partition), gap)
	} else {
		skipped = d.finishUnreadable(d.source(partition), gap)
	}
	d.changes.gapOffsets += skipped
	return skipped
}

// skipUnread moves a source past a gap, and makes done the gap's offsets that were not inherited.
func (d *Dispatcher) skipUnread(s *source, gap *brokerapi.Gap) (skipped int64) {
	limit := min(gap.NextOffset, s.end)
	for gap.FirstOffset <= s.next && s.next < limit {
		next := limit
		if len(s.inherited) > 0 {
			next = min(limit, s.inherited[0].First)
		}
		d.changes.addSkipped(s, s.next, next)
		skipped += next - s.next
		s.next = next
		s.skipInherited()
	}
	return skipped
}

// finishUnreadable makes done the open messages in a gap whose bodies are not cached.
func (d *Dispatcher) finishUnreadable(s *source, gap *brokerapi.Gap) (finished int64) {
	for m := range s.open.all() {
		switch {
		case m.body != nil || m.offset < gap.FirstOffset || m.offset >= gap.NextOffset:
		case m.state == leased:
			// Its worker still has a copy, so its key is not free yet.
			m.inGap = true
		default:
			d.finish(m)
			finished++
		}
	}
	return finished
}

// A body is a message as its worker gets it.
type body struct {
	record.Record
	appendTime int64
	chunk      *chunk
}

func (b *body) size() int { return b.Size() + bodyOverhead + headerOverhead*len(b.Headers) }

// A chunk is the bodies of one read. They share memory, so they are evicted together.
type chunk struct {
	messages []*message
	bytes    int
	// open counts the messages that are not done, and pins those that need their bodies.
	open, pins int
}

// A bodyCache holds the chunks, oldest first. It evicts only those without pins.
type bodyCache struct {
	chunks             []*chunk
	bytes, pinnedBytes int
}

// add caches a chunk, and evicts the oldest unpinned chunks while the cache is over its limit. Eviction sets a chunk's
// open count to 0, so the list drops both the chunks evicted here and those that remove has evicted.
func (bc *bodyCache) add(c *chunk) {
	bc.bytes += c.bytes
	bc.chunks = slices.DeleteFunc(append(bc.chunks, c), func(c *chunk) bool {
		if bc.bytes > maxCachedBytes && c.pins == 0 {
			bc.evict(c)
		}
		return c.open == 0
	})
}

// remove drops the body of a message that is done.
func (bc *bodyCache) remove(m *message) {
	if m.body == nil {
		return
	}
	c := m.body.chunk
	m.body = nil
	if c.open--; c.open == 0 {
		bc.evict(c)
	}
}

func (bc *bodyCache) evict(c *chunk) {
	for _, m := range c.messages {
		m.body = nil
	}
	bc.bytes -= c.bytes
	*c = chunk{}
}

func (bc *bodyCache) pin(c *chunk) {
	if c.pins++; c.pins == 1 {
		bc.pinnedBytes += c.bytes
	}
}

func (bc *bodyCache) unpin(c *chunk) {
	if c.pins--; c.pins == 0 {
		bc.pinnedBytes -= c.bytes
	}
}
