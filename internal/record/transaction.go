package record

import (
	"encoding/binary"
	"math"
)

// An Outcome is how a transaction has ended. Snapshots store these values.
type Outcome int8

const (
	// Undecided is the outcome of a transaction that is open.
	Undecided Outcome = iota
	// Committed means that its messages are to be read.
	Committed
	// Aborted means that they are not.
	Aborted
	// Lost means that nobody knows any longer, so its messages are a gap. Kafka's clients see it as an abort.
	Lost
)

// IsTransactional reports whether the batch is of a transaction, as its messages or its marker.
func (b Batch) IsTransactional() bool { return b.attributes()&transactionalBit != 0 }

// IsMarker reports whether the batch ends a transaction. Kafka calls it a control batch.
func (b Batch) IsMarker() bool { return b.attributes()&controlBit != 0 }

// SetTransactional is SetProducer for a batch of a transaction.
func (b Batch) SetTransactional(id int64, epoch int16, sequence int32) {
	b.putInt16(atAttributes, int16(b.attributes()|transactionalBit))
	b.stamp(id, epoch, sequence)
}

// NewMarker returns the batch that ends a producer's transaction in a partition.
//
// Its one record is Kafka's. The key is a version of 0, and 1 for a commit or 0 for an abort. The value is a version of
// 0 and a coordinator's epoch. No client reads that epoch, and Quire keeps the outcome there.
func NewMarker(id int64, epoch int16, outcome Outcome, timestamp int64) Batch {
	key := make([]byte, 4)
	if outcome == Committed {
		key[3] = 1
	}
	value := binary.BigEndian.AppendUint32([]byte{0, 0}, uint32(outcome))
	var builder Builder
	builder.Add(Record{Timestamp: timestamp, Key: key, Value: value})
	b := builder.Build(Uncompressed)
	b.putInt16(atAttributes, controlBit)
	b.SetTransactional(id, epoch, -1)
	return b
}

// NewFiller returns a batch that takes a Kafka consumer from one offset to a later one, and gives it no message.
//
// Kafka would send a batch with no records, at which kafka-python 2.0 fails. That client and kafka-go also take a
// marker for a message. So this is a marker just below the first offset, which they skip, in a batch that reaches on.
func NewFiller(first, end int64) Batch {
	base := max(first-1, end-math.MaxInt32)
	b := NewMarker(-1, -1, Committed, 0)
	b.SetBaseOffset(base)
	b.putInt32(atLastDelta, int32(end-1-base))
	b.SetProducer(-1, -1)
	return b
}

// Outcome returns what a marker says, and Undecided for any other batch.
func (b Batch) Outcome() Outcome {
	if !b.IsMarker() {
		return Undecided
	}
	// Only the record's count of headers follows its value.
	return Outcome(b[len(b)-2])
}
