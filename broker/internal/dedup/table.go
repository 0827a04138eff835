// Package dedup remembers what each producer has stored in a partition, so that
// a retry is never stored twice and a producer's batches keep their order.
//
// A table is bounded, so it forgets producers. It keeps the highest id that it
// has forgotten, and refuses any unknown id up to that. Clocks thus decide only
// who is forgotten, never whether a batch is a repeat.
package dedup

import (
	"cmp"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// A producer is forgotten after idleTime without a write, or sooner if it is
	// not among the latest maxProducers.
	idleTime     = limits.ProducerIdle
	maxProducers = 10_000
	// retired is recorded as a producer's latest sequence to mark that its id takes no more batches. No real batch has
	// this sequence.
	retired = -2
)

// A Batch is what the table needs to know of a record batch.
type Batch struct {
	// Producer is negative for a batch that is not to be deduplicated.
	Producer int64
	Sequence int32
	Count    int32
}

// Describe reads a Batch from a record batch.
func Describe(b record.Batch) Batch {
	return Batch{Producer: b.Producer(), Sequence: b.Sequence(), Count: b.Count()}
}

// A Table is a partition's producer state after some prefix of its batches.
type Table struct {
	producers map[int64]producer
	// floor is the highest id that has been forgotten.
	floor int64
}

// A producer is a value, so that cloning the map clones the table.
type producer struct {
	lastTime int64
	// recent holds the latest batches, newest first. An unused slot has a count of 0.
	recent [limits.ProducerWindow]stored
}

type stored struct {
	sequence, count int32
	offset          int64
}

// NewTable returns a table that has forgotten the producers up to floor, and
// has yet to see any other.
func NewTable(floor int64) *Table {
	return &Table{producers: make(map[int64]producer), floor: floor}
}

// Clone returns an independent copy.
func (t *Table) Clone() *Table {
	return &Table{producers: maps.Clone(t.producers), floor: t.floor}
}

// A Verdict says what to do with a batch.
type Verdict struct {
	Kind Kind
	// Offset is a Repeat's first offset.
	Offset int64
	// Expected is the sequence that an OutOfSequence batch should have had.
	Expected int32
	// Floor is the highest id that may be Expired.
	Floor int64
}

// Kind is the sort of a Verdict.
type Kind int

// Only a Fresh batch is to be stored.
const (
	Fresh Kind = iota
	Repeat
	OutOfSequence
	Expired
)

// Check judges a batch that would follow those recorded.
func (t *Table) Check(b Batch) Verdict {
	if b.Producer < 0 {
		return Verdict{Kind: Fresh}
	}
	p, known := t.producers[b.Producer]
	if !known && b.Producer <= t.floor {
		return Verdict{Kind: Expired, Floor: t.floor}
	}
	expected := record.NextSequence(p.recent[0].sequence, p.recent[0].count)
	if b.Sequence == expected && p.recent[0].sequence != retired {
		return Verdict{Kind: Fresh}
	}
	for _, s := range p.recent {
		if s.sequence == b.Sequence && s.count == b.Count {
			return Verdict{Kind: Repeat, Offset: s.offset}
		}
	}
	return Verdict{Kind: OutOfSequence, Expected: expected}
}

// Record adds a Fresh batch, with its first offset and append time.
func (t *Table) Record(b Batch, offset, time int64) {
	if b.Producer < 0 {
		return
	}
	p := t.producers[b.Producer]
	copy(p.recent[1:], p.recent[:])
	p.recent[0] = stored{b.Sequence, b.Count, offset}
	p.lastTime = time
	t.producers[b.Producer] = p
}

// Accepts reports whether a batch under an id could yet be Fresh.
func (t *Table) Accepts(id int64) bool {
	p, known := t.producers[id]
	return known && p.recent[0].sequence != retired || !known && id > t.floor
}

// Retire makes the table refuse every new batch under an id. The id counts as idle from the given append time.
func (t *Table) Retire(id, time int64) {
	if t.Accepts(id) {
		t.Record(Batch{Producer: id, Sequence: retired, Count: 1}, -1, time)
	}
}

// Expire forgets producers, as of an append time. Equal tables forget the same ones.
func (t *Table) Expire(now int64) {
	for id, p := range t.producers {
		if now-p.lastTime > idleTime.Milliseconds() {
			t.forget(id)
		}
	}
	if excess := len(t.producers) - maxProducers; excess > 0 {
		idlest := slices.SortedFunc(maps.Keys(t.producers), func(a, b int64) int {
			return cmp.Or(cmp.Compare(t.producers[a].lastTime, t.producers[b].lastTime), cmp.Compare(a, b))
		})
		for _, id := range idlest[:excess] {
			t.forget(id)
		}
	}
}

func (t *Table) forget(id int64) {
	delete(t.producers, id)
	t.floor = max(t.floor, id)
}

// A snapshot is a sequence of signed varints. Its entry has the version and checksum.
//
//	floor
//	for each producer, by id:  id, last append time, number of batches
//	  for each, newest first:  sequence, count, first offset

var errMalformed = errors.New("producer snapshot is malformed")

// Snapshot encodes the table.
func (t *Table) Snapshot() []byte {
	data := binary.AppendVarint(nil, t.floor)
	put := func(fields ...int64) {
		for _, field := range fields {
			data = binary.AppendVarint(data, field)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(t.producers)) {
		p := t.producers[id]
		recent := slices.DeleteFunc(p.recent[:], func(s stored) bool { return s.count == 0 })
		put(id, p.lastTime, int64(len(recent)))
		for _, s := range recent {
			put(int64(s.sequence), int64(s.count), s.offset)
		}
	}
	return data
}

// Restore decodes a snapshot.
func Restore(data []byte) (*Table, error) {
	ok := true
	next := func() int64 {
		field, n := binary.Varint(data)
		if ok = ok && n > 0; ok {
			data = data[n:]
		}
		return field
	}
	t := NewTable(next())
	for ok && len(data) > 0 {
		id := next()
		p := producer{lastTime: next()}
		batches := next()
		if batches < 1 || batches > limits.ProducerWindow {
			return nil, errMalformed
		}
		for i := range batches {
			p.recent[i] = stored{sequence: int32(next()), count: int32(next()), offset: next()}
			ok = ok && p.recent[i].count > 0
		}
		t.producers[id] = p
	}
	if !ok {
		return nil, errMalformed
	}
	return t, nil
}
