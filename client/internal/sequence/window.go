// Package sequence decides what a producer sends to one partition, and what became of each batch. It does no I/O and
// reads no clock.
//
// Batches go out in rounds. A round sends the unacknowledged batches, oldest first, and then new batches as they come,
// until an attempt fails. Once the rest of its attempts are answered or abandoned, the next round begins.
//
// The invariants: batches complete in the order added; a batch is sent under a second producer id only if it can never
// be stored under the first, and is recalled or withdrawn on the same condition; bytes that have been sent are never
// changed; and the window never holds more batches than a partition remembers for deduplication.
package sequence

import (
	"errors"
	"iter"
	"slices"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// errForgotten is for a batch that was refused although a later one had been acknowledged, as can happen when
// acknowledgements do not wait for a quorum.
var errForgotten = errors.New("the partition has forgotten messages that it had taken")

// An Outcome is what became of a batch.
type Outcome int

// A batch is stored, is certainly not, or may be.
const (
	Stored Outcome = iota
	NotStored
	Unknown
)

// A Result is the final outcome of a batch. Offset goes with Stored, and Err with the other outcomes.
type Result struct {
	Outcome Outcome
	Offset  int64
	Err     error
}

// A Failure is how an attempt failed.
type Failure struct {
	Err error
	// OutcomeUnknown means that the attempt may have stored the batch, or may yet.
	OutcomeUnknown bool
	// NeverStored means that no attempt up to this one has stored the batch, or will. A later attempt may, since a
	// restore can bring back the layout that the batch was refused for.
	NeverStored bool
	// NeedsNewID means that the partition will not go on from this id and sequence. A new id must then exceed Floor.
	NeedsNewID bool
	Floor      int64
}

// An Attempt is one sending of a batch. Answer it once, with Ack or Fail.
type Attempt[T any] struct {
	Data    record.Batch
	Payload T
	// Oldest means that all earlier batches had been acknowledged when the attempt was made, so its failure is not a mere
	// consequence of theirs.
	Oldest bool
	// InDoubt means that an earlier attempt may have stored the batch.
	InDoubt bool
	// Replaces lists the earlier ids under which a late attempt may yet be stored. The partition must retire them, or that
	// attempt would be stored after this batch.
	Replaces []int64

	batch *batch[T]
	id    int64
	round int
	// number counts the batch's attempts, up to this one.
	number int
}

type batch[T any] struct {
	data    record.Batch
	payload T
	// sent is set once a connection may be reading data. stamped is set if data has the window's current producer id.
	sent, stamped bool

	attempts, unanswered int
	// inDoubt and neverStored record that an attempt failed with OutcomeUnknown, or with NeverStored.
	inDoubt, neverStored bool
	acked                bool
	offset               int64
}

// mayBeStored reports whether an attempt so far may have stored the batch, or may yet.
func (b *batch[T]) mayBeStored() bool { return !b.neverStored && (b.inDoubt || b.unanswered > 0) }

// A Window holds one partition's incomplete batches, each with a payload of the caller's.
type Window[T any] struct {
	complete func(T, Result)
	batches  []*batch[T]

	// id is the producer id in use. While needsID is set there is none, and id is the value that the next must exceed.
	id       int64
	needsID  bool
	sequence int32
	// abandonedIDs lists the ids that were abandoned while a batch was in doubt. An ack under the current id clears it.
	abandonedIDs []int64
	// transactional is set if id and epoch are a transaction's. Only the next transaction then replaces them.
	transactional bool
	epoch         int16

	round int
	// nextIndex is the index in batches of the next one that this round sends.
	nextIndex int
	// inFlight counts this round's unanswered attempts, and failed is set once any attempt of the round has failed.
	inFlight int
	failed   bool
	// oldestFailure is the failure of the oldest batch in this round, if any.
	oldestFailure Failure
}

// NewWindow returns a window that starts at sequence 0 of the given producer id, and calls complete once for each batch
// that is not recalled or withdrawn.
func NewWindow[T any](id int64, complete func(T, Result)) *Window[T] {
	return &Window[T]{id: id, complete: complete}
}

// Empty reports whether every batch has completed.
func (w *Window[T]) Empty() bool { return len(w.batches) == 0 }

// Full reports whether Add must wait.
func (w *Window[T]) Full() bool { return len(w.batches) >= limits.ProducerWindow }

// InFlight reports whether this round awaits an answer.
func (w *Window[T]) InFlight() bool { return w.inFlight > 0 }

// InDoubt reports whether an attempt that has ended may have stored the oldest batch.
func (w *Window[T]) InDoubt() bool {
	return !w.Empty() && w.batches[0].inDoubt && !w.batches[0].neverStored
}

// MayBeStored is like InDoubt, but also counts the attempts that have yet to end.
func (w *Window[T]) MayBeStored() bool { return !w.Empty() && w.batches[0].mayBeStored() }

// Add appends a batch, whose bytes the window then owns.
func (w *Window[T]) Add(data record.Batch, payload T) {
	w.batches = append(w.batches, &batch[T]{data: data, payload: payload})
}

// NeedsID reports whether batches wait for a producer id above floor.
func (w *Window[T]) NeedsID() (floor int64, needed bool) {
	return w.id, w.needsID && !w.Empty()
}

// SetID supplies the id that NeedsID asked for.
func (w *Window[T]) SetID(id int64) {
	w.id, w.needsID, w.sequence = id, false, 0
}

// SetTransaction makes the batches that have yet to be sent part of a transaction, whose sequences start at 0. If it is
// another than before, every batch of the earlier one must have completed.
func (w *Window[T]) SetTransaction(id int64, epoch int16) {
	if !w.transactional || id != w.id || epoch != w.epoch {
		w.SetID(id)
		w.transactional, w.epoch, w.abandonedIDs = true, epoch, nil
	}
}

// Next returns the next attempt to make, if one may be made now.
func (w *Window[T]) Next() (Attempt[T], bool) {
	for w.nextIndex < len(w.batches) && w.batches[w.nextIndex].acked {
		w.nextIndex++
	}
	if w.failed || w.needsID || w.nextIndex == len(w.batches) {
		return Attempt[T]{}, false
	}
	b := w.batches[w.nextIndex]
	if !b.stamped {
		if b.sent {
			b.data = slices.Clone(b.data)
		}
		if w.transactional {
			b.data.SetTransactional(w.id, w.epoch, w.sequence)
		} else {
			b.data.SetProducer(w.id, w.sequence)
		}
		w.sequence = record.NextSequence(w.sequence, b.data.Count())
		b.sent, b.stamped = true, true
	}
	b.attempts++
	a := Attempt[T]{
		Data: b.data, Payload: b.payload, Oldest: w.nextIndex == 0, InDoubt: b.mayBeStored(), Replaces: w.abandonedIDs,
		batch: b, id: w.id, round: w.round, number: b.attempts,
	}
	// If the earlier attempts are known not to have stored the batch, they leave no doubt. But this attempt may store
	// it, so neverStored no longer holds.
	b.inDoubt, b.neverStored = b.inDoubt && !b.neverStored, false
	b.unanswered++
	w.inFlight++
	w.nextIndex++
	return a, true
}

// Ack records that an attempt, of any round, was acknowledged.
func (w *Window[T]) Ack(a Attempt[T], offset int64) {
	a.batch.unanswered--
	a.batch.acked, a.batch.offset = true, offset
	if !w.needsID && a.id == w.id {
		w.abandonedIDs = nil
	}
	for !w.Empty() && w.batches[0].acked {
		w.oldestFailure = Failure{}
		w.completeAcked()
	}
	if w.Empty() {
		w.NewRound() // no answer still to come can matter
	} else if a.round == w.round {
		w.answered()
	}
}

// Fail records that an attempt failed. It reports whether it was the failure of the oldest batch in this round, which
// is the only one that says anything about the partition.
func (w *Window[T]) Fail(a Attempt[T], f Failure) bool {
	a.batch.unanswered--
	a.batch.inDoubt = a.batch.inDoubt || f.OutcomeUnknown
	a.batch.neverStored = a.batch.neverStored || f.NeverStored && a.number == a.batch.attempts
	if a.round != w.round {
		return false
	}
	// When a batch fails or arrives late, the partition refuses those behind it as out of sequence, so their failures say
	// nothing. Each is sent again, and either succeeds or in time fails as the oldest.
	oldest := a.Oldest && !a.batch.acked
	if oldest {
		w.oldestFailure = f
	}
	w.failed = true
	w.answered()
	return oldest
}

// NewRound starts a new round without waiting for answers. They count if they come.
func (w *Window[T]) NewRound() {
	w.round++
	w.nextIndex, w.inFlight, w.failed, w.oldestFailure = 0, 0, false, Failure{}
}

// FailAll completes every batch. Later ones go under a new id.
func (w *Window[T]) FailAll(reason error) {
	w.NewRound()
	w.abandonID(reason)
	for !w.Empty() {
		w.completeOldest(NotStored, reason)
	}
}

// RequireNewID makes later batches use a new producer id. The window must be empty. A transaction keeps its id,
// since no partition forgets the producer of one that is open.
func (w *Window[T]) RequireNewID() { w.needsID = w.needsID || !w.transactional }

// MarkNeverStored records that no batch in the window is stored or ever will be, whatever its attempts did.
func (w *Window[T]) MarkNeverStored() {
	for _, b := range w.batches {
		b.neverStored = true
	}
}

// Recall is for a resize. It empties the window and returns its payloads, oldest first, once it is certain that none of
// its batches is stored. Until then it returns nothing, and sending must go on. The next batches reuse the sequence
// numbers of the recalled ones, so they must be of a later layout. A partition that has taken a batch of the later
// layout refuses any late attempt at a recalled one.
func (w *Window[T]) Recall() []T {
	if w.Empty() || w.MayBeStored() {
		return nil
	}
	w.NewRound()
	if w.anyAcked() {
		w.abandonID(errForgotten)
	}
	return w.truncate(0)
}

// Withdraw is for a failover. It considers only the batches after the last one that may be stored. Of these, it removes
// the first that wanted selects, and all that follow. It returns their payloads, oldest first. A connection may still
// be reading their bytes.
func (w *Window[T]) Withdraw(wanted func(T) bool) []T {
	isWanted := func(b *batch[T]) bool { return wanted(b.payload) }
	if !slices.ContainsFunc(w.batches, isWanted) {
		return nil
	}
	// If the oldest batch is certainly not stored, the partition refuses the later ones as out of sequence. It would stop
	// refusing them if another batch reused the oldest one's sequence, so the id is abandoned before they are withdrawn.
	// A transaction cannot abandon its id, so those batches stay.
	if !w.transactional && !w.InFlight() && !w.anyAcked() && !w.batches[0].mayBeStored() && w.anyMayBeStored() {
		w.NewRound()
		w.abandonID(nil)
	}
	keep := len(w.batches)
	for i, b := range slices.Backward(w.batches) {
		if b.acked || b.mayBeStored() {
			break
		}
		if isWanted(b) {
			keep = i
		}
	}
	if keep == 0 {
		w.NewRound()
	}
	return w.truncate(keep)
}

// Payloads yields the payloads of the incomplete batches, oldest first.
func (w *Window[T]) Payloads() iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, b := range w.batches {
			if !yield(b.payload) {
				return
			}
		}
	}
}

// truncate keeps the oldest batches, and frees the sequences of the rest.
func (w *Window[T]) truncate(keep int) (removed []T) {
	for i, b := range w.batches[keep:] {
		if i == 0 && b.stamped {
			w.sequence = b.data.Sequence()
		}
		removed = append(removed, b.payload)
	}
	w.batches = slices.Delete(w.batches, keep, len(w.batches))
	w.nextIndex = min(w.nextIndex, keep)
	return removed
}

func (w *Window[T]) anyAcked() bool {
	return slices.ContainsFunc(w.batches, func(b *batch[T]) bool { return b.acked })
}

func (w *Window[T]) anyMayBeStored() bool {
	return slices.ContainsFunc(w.batches, (*batch[T]).mayBeStored)
}

// answered counts an answer in this round. If the round has failed, its last answer begins the next.
func (w *Window[T]) answered() {
	w.inFlight--
	if w.inFlight > 0 || !w.failed {
		return
	}
	oldestFailure := w.oldestFailure
	w.NewRound()
	switch {
	case !oldestFailure.NeedsNewID:
	case w.transactional:
		w.FailAll(oldestFailure.Err)
	default:
		w.abandonID(oldestFailure.Err)
		w.id = max(w.id, oldestFailure.Floor)
	}
}

// abandonID stops using the id, and completes the batches that may be stored under it. A partition takes sequences only
// in order, so once one batch is certainly not stored, no later one is, whatever became of its attempts. Those batches
// stay in the window, to be sent under the next id.
func (w *Window[T]) abandonID(reason error) {
	if !w.needsID && w.anyMayBeStored() {
		w.abandonedIDs = append(w.abandonedIDs[max(len(w.abandonedIDs)+1-limits.ReplacedProducers, 0):], w.id)
	}
	w.needsID = true
	for w.anyAcked() || w.MayBeStored() {
		w.completeOldest(Unknown, reason)
	}
	for i, b := range w.batches {
		// The batch is replaced, so that answers to the old attempts cannot touch it.
		w.batches[i] = &batch[T]{data: b.data, payload: b.payload, sent: b.sent}
	}
}

// completeOldest completes the oldest batch: as stored if it was acknowledged, or else with the given outcome.
func (w *Window[T]) completeOldest(otherwise Outcome, reason error) {
	if w.batches[0].acked {
		w.completeAcked()
		return
	}
	b := w.pop()
	w.complete(b.payload, Result{Outcome: otherwise, Err: reason})
}

// completeAcked completes the oldest batch, which has been acknowledged, as stored.
func (w *Window[T]) completeAcked() {
	b := w.pop()
	w.complete(b.payload, Result{Outcome: Stored, Offset: b.offset})
}

// pop removes the oldest batch from the window, and returns it.
func (w *Window[T]) pop() *batch[T] {
	b := w.batches[0]
	w.batches = slices.Delete(w.batches, 0, 1)
	w.nextIndex = max(w.nextIndex-1, 0)
	return b
}
