// Package dedup remembers what each producer has stored in a partition, so that
// a retry is never stored twice and a producer's batches keep their order.
//
// A table is bounded, so it forgets producers. It keeps the highest id that it
// has forgotten, and refuses any unknown id up to that. Clocks thus decide only
// who is forgotten, never whether a batch is a repeat. The exception is
// a Kafka client, which may come back under a forgotten id.
//
// A table also has the producers' transactions: those that are open, and those that the current ledger has aborted.
package dedup

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"sort"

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
	Epoch    int16
	// MayReturn lets a forgotten producer begin again at sequence 0.
	MayReturn bool
	// Marker is set if the batch ends its transaction.
	Marker record.Outcome
	// Transaction is the number of the batch's transaction, or 0.
	Transaction int64
}

// Describe reads a Batch from a record batch, which is in the transaction that has a number unless that is 0.
func Describe(b record.Batch, transaction int64) Batch {
	return Batch{
		Producer: b.Producer(), Sequence: b.Sequence(), Count: b.Count(), Epoch: b.Epoch(),
		Marker: b.Outcome(), Transaction: transaction,
	}
}

// A Table is a partition's producer state after some prefix of its batches.
type Table struct {
	// producers is in order of id. Most partitions have very few, and a map would take twice the memory.
	producers []producer
	// floor is the highest id that has been forgotten.
	floor int64

	Transactions Transactions
}

// A producer is a value, so that cloning the slice clones the table.
type producer struct {
	id, lastTime int64
	epoch        int16
	// recent holds the latest batches, newest first. An unused slot has a count of 0.
	recent [limits.ProducerWindow]storedBatch
}

type storedBatch struct {
	sequence, count int32
	offset          int64
}

// NewTable returns a table that has forgotten the producers up to floor, and
// has yet to see any other.
func NewTable(floor int64) *Table { return &Table{floor: floor} }

// Clone returns an independent copy.
func (t *Table) Clone() *Table {
	return &Table{producers: slices.Clone(t.producers), floor: t.floor, Transactions: t.Transactions.Clone()}
}

// search returns the index that a producer has, or would have.
func (t *Table) search(id int64) (index int, known bool) {
	i := sort.Search(len(t.producers), func(i int) bool { return t.producers[i].id >= id })
	return i, i < len(t.producers) && t.producers[i].id == id
}

// get returns a blank producer if the id is not known.
func (t *Table) get(id int64) (_ producer, known bool) {
	if i, known := t.search(id); known {
		return t.producers[i], true
	}
	return producer{}, false
}

// A Verdict says what to do with a batch.
type Verdict struct {
	Kind Kind
	// Offset is a Repeat's first offset.
	Offset int64
	// Expected is the sequence that an OutOfSequence batch should have had.
	Expected int32
	// Floor is set for an Expired batch. It is the highest id that the table has forgotten.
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
	Fenced
)

// Check judges a batch that would follow those recorded.
func (t *Table) Check(b Batch) Verdict {
	if b.Producer < 0 {
		return Verdict{Kind: Fresh}
	}
	p, known := t.get(b.Producer)
	returns := b.MayReturn && b.Sequence == 0
	switch {
	case !known && b.Producer <= t.floor && !returns:
		return Verdict{Kind: Expired, Floor: t.floor}
	case b.Epoch < p.epoch:
		return Verdict{Kind: Fenced}
	case b.Epoch > p.epoch:
		p = producer{}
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
	if b.Transaction != 0 {
		t.Transactions.record(b, offset)
	}
	if b.Producer < 0 || b.Marker != record.Undecided {
		return
	}
	i, known := t.search(b.Producer)
	if !known {
		t.producers = slices.Insert(t.producers, i, producer{id: b.Producer})
	}
	p := &t.producers[i]
	if b.Epoch > p.epoch {
		*p = producer{id: p.id, epoch: b.Epoch}
	}
	copy(p.recent[1:], p.recent[:])
	p.recent[0] = storedBatch{b.Sequence, b.Count, offset}
	p.lastTime = time
}

// Accepts reports whether an id may still store batches: it has been neither retired nor forgotten.
func (t *Table) Accepts(id int64) bool {
	if p, known := t.get(id); known {
		return p.recent[0].sequence != retired
	}
	return id > t.floor
}

// Retire makes the table refuse every new batch under an id. The id counts as idle from the given append time.
func (t *Table) Retire(id, time int64) {
	if t.Accepts(id) {
		t.Record(Batch{Producer: id, Sequence: retired, Count: 1}, -1, time)
	}
}

// Expire forgets producers, as of an append time. Equal tables forget the same ones.
func (t *Table) Expire(now int64) {
	t.forget(func(p producer) bool { return now-p.lastTime > idleTime.Milliseconds() })
	if excess := len(t.producers) - maxProducers; excess > 0 {
		byLastWrite := func(a, b producer) int { return cmp.Or(cmp.Compare(a.lastTime, b.lastTime), cmp.Compare(a.id, b.id)) }
		firstKept := slices.SortedFunc(slices.Values(t.producers), byLastWrite)[excess]
		t.forget(func(p producer) bool { return byLastWrite(p, firstKept) < 0 })
	}
}

// forget spares the producers that have an open transaction.
func (t *Table) forget(old func(producer) bool) {
	selects := func(p producer) bool { return old(p) && t.Transactions.OpenOf(p.id) == nil }
	for _, p := range t.producers {
		if selects(p) {
			t.floor = max(t.floor, p.id)
		}
	}
	t.producers = slices.DeleteFunc(t.producers, selects)
}

// A snapshot is a sequence of signed varints. Its entry has the version and checksum.
//
//	floor
//	for each producer, by id:  id, last append time, number of batches + epochFactor * epoch
//	  for each, newest first:  sequence, count, first offset
//
// If the partition has had transactions, transactionsFollow then stands in place of an id, and is followed by:
//
//	hidden offsets, number of open transactions
//	for each open one:     number, producer, epoch, first offset, messages
//	for each aborted one:  producer, first offset, marker's offset less that, outcome

const (
	epochFactor        = 16
	transactionsFollow = -1
)

var errMalformed = errors.New("producer snapshot is malformed")

// Snapshot encodes the table.
func (t *Table) Snapshot() []byte {
	data := binary.AppendVarint(nil, t.floor)
	put := func(fields ...int64) {
		for _, field := range fields {
			data = binary.AppendVarint(data, field)
		}
	}
	for _, p := range t.producers {
		recent := slices.DeleteFunc(p.recent[:], func(s storedBatch) bool { return s.count == 0 })
		put(p.id, p.lastTime, int64(len(recent))+epochFactor*int64(p.epoch))
		for _, s := range recent {
			put(int64(s.sequence), int64(s.count), s.offset)
		}
	}
	if x := t.Transactions; x.Any() {
		put(transactionsFollow, x.Hidden, int64(len(x.Open)))
		for _, o := range x.Open {
			put(o.Number, o.Producer, int64(o.Epoch), o.First, o.Messages)
		}
		for _, a := range x.aborted {
			put(a.producer, a.first, a.marker-a.first, int64(a.outcome))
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
		p := producer{id: next()}
		if p.id == transactionsFollow {
			x := &t.Transactions
			x.Hidden = next()
			for open := next(); ok && open > 0; open-- {
				x.Open = append(x.Open, OpenTransaction{next(), next(), int16(next()), next(), next()})
			}
			for ok && len(data) > 0 {
				producer, first := next(), next()
				x.aborted = append(x.aborted, abortedRange{producer, first, first + next(), record.Outcome(next())})
			}
			break
		}
		p.lastTime = next()
		both := next()
		batches := both % epochFactor
		p.epoch = int16(both / epochFactor)
		inOrder := len(t.producers) == 0 || t.producers[len(t.producers)-1].id < p.id
		if !inOrder || batches < 1 || batches > limits.ProducerWindow {
			return nil, errMalformed
		}
		for i := range batches {
			p.recent[i] = storedBatch{sequence: int32(next()), count: int32(next()), offset: next()}
			ok = ok && p.recent[i].count > 0
		}
		t.producers = append(t.producers, p)
	}
	if !ok {
		return nil, errMalformed
	}
	return t, nil
}
