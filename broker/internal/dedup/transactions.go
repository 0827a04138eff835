package dedup

import (
	"slices"
	"sort"

	"github.com/quire-mq/quire/internal/record"
)

// Transactions is what a partition knows of its transactions after some prefix of its batches. A producer has at most
// one open at a time.
type Transactions struct {
	// Open has those that have messages and no marker yet, the oldest first.
	Open []OpenTransaction
	// Hidden counts the markers so far, and the messages of the transactions that they did not commit.
	Hidden int64
	// aborted has those whose markers are in the current ledger and did not commit them, in the order of the markers.
	aborted []abortedRange
}

// An OpenTransaction has so many Messages in a partition, from the offset First on.
type OpenTransaction struct {
	Number, Producer int64
	Epoch            int16
	First, Messages  int64
}

// An abortedRange covers a producer's batches from one offset up to a marker.
type abortedRange struct {
	producer, first, marker int64
	outcome                 record.Outcome
}

// Any reports whether the partition has ever had a transaction.
func (x *Transactions) Any() bool { return x.Hidden > 0 || len(x.Open) > 0 }

// Clone returns an independent copy.
func (x *Transactions) Clone() Transactions {
	return Transactions{slices.Clone(x.Open), x.Hidden, slices.Clip(x.aborted)}
}

// Aborted counts the transactions that the current ledger has aborted.
func (x *Transactions) Aborted() int { return len(x.aborted) }

// ForgetAborted begins a new ledger.
func (x *Transactions) ForgetAborted() { x.aborted = nil }

// OpenOf returns a producer's open transaction, or nil.
func (x *Transactions) OpenOf(producer int64) *OpenTransaction {
	for i := range x.Open {
		if x.Open[i].Producer == producer {
			return &x.Open[i]
		}
	}
	return nil
}

func (x *Transactions) record(b Batch, offset int64) {
	open := x.OpenOf(b.Producer)
	if open == nil {
		x.Open = append(x.Open, OpenTransaction{Number: b.Transaction, Producer: b.Producer, Epoch: b.Epoch, First: offset})
		open = &x.Open[len(x.Open)-1]
	}
	switch b.Marker {
	case record.Undecided:
		open.Messages += int64(b.Count)
		return
	case record.Committed:
	default:
		x.aborted = append(x.aborted, abortedRange{b.Producer, open.First, offset, b.Marker}) //mutant:aborted-range
		x.Hidden += open.Messages
	}
	x.Hidden++
	x.Open = slices.DeleteFunc(x.Open, func(o OpenTransaction) bool { return o.Producer == b.Producer })
}

// Outcome returns how the transaction has ended that a producer had open at an offset. It must have been open in the
// current ledger.
func (x *Transactions) Outcome(producer, offset int64) record.Outcome {
	later := sort.Search(len(x.aborted), func(i int) bool { return x.aborted[i].marker >= offset })
	for _, a := range x.aborted[later:] {
		if a.producer == producer && a.first <= offset {
			return a.outcome
		}
	}
	if open := x.OpenOf(producer); open != nil && open.First <= offset {
		return record.Undecided
	}
	return record.Committed
}
