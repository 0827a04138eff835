// Package dedup remembers what each producer has stored in a partition, so that
// a retry is never stored twice and a producer's batches keep their order.
//
// A table is bounded, so it forgets producers. It keeps the highest id that it
// has forgotten, and refuses any unknown id up to that. Clocks thus decide only
// who is forgotten, never whether a batch is a repeat.
package dedup

import (
	"cmp"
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
	// retired is no batch's sequence. As a producer's latest, it says that the id takes no more.
	retired = -2
)

// A Batch is what the table needs to know of one.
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
	floor     int64
}

// A producer is a value, so that cloning the map clones the table.
type producer struct {
	lastTime int64
	// recent holds the latest batches, newest first. Unused ones have no count.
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
	// Expected is the sequence that should have come in place of an OutOfSequence.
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

// Record notes a Fresh batch, with its first offset and append time.
func (t *Table) Record(b Batch, offset, time int64) {
	if b.Producer < 0 {
		return
	}
	p := t.producers[b.Producer]
	copy(p.recent[1:], p.recent[:])
	p.recent[0], p.lastTime = stored{b.Sequence, b.Count, offset}, time
	t.producers[b.Producer] = p
}

// Accepts reports whether a batch under an id could yet be Fresh.
func (t *Table) Accepts(id int64) bool {
	p, known := t.producers[id]
	return known && p.recent[0].sequence != retired || !known && id > t.floor
}

// Retire has the table take no new batch under an id, as of an append time.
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
