package partition

// This file ends transactions in a partition. The metastore decides each, and the owner then writes its marker. The
// owner's task both admits a transaction's batches and writes its marker, so no batch follows the marker. Once the
// marker is acknowledged, the owner removes the partition's participant from the metastore.

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// participants has a partition's records in its transactions, in order of number. It never changes, and nil is empty.
type participants []*metaapi.Participant

func (in *participants) all() []*metaapi.Participant {
	if in == nil {
		return nil
	}
	return *in
}

func (in *participants) find(number int64) *metaapi.Participant {
	byNumber := func(p *metaapi.Participant, number int64) int { return cmp.Compare(p.Number, number) }
	if i, found := slices.BinarySearchFunc(in.all(), number, byNumber); found {
		return (*in)[i]
	}
	return nil
}

// outcome returns what the metastore has decided of a transaction that has no marker here. If the partition is not in
// that transaction, its marker has been lost, or the metastore has been restored.
func (in *participants) outcome(number int64) record.Outcome {
	switch p := in.find(number); {
	case p == nil:
		return record.Lost
	case p.State == metaapi.TransactionState_COMMITTED:
		return record.Committed
	case p.State == metaapi.TransactionState_ABORTED:
		return record.Aborted
	}
	return record.Undecided
}

func isOpen(p *metaapi.Participant) bool { return p.State == metaapi.TransactionState_OPEN }

func (in *participants) anyOpen() bool { return slices.ContainsFunc(in.all(), isOpen) }

// observeParticipants gives the partition its participants, while the mirror is locked. Readers see a transaction's
// outcome from then on, and do not wait for its marker.
func (p *Partition) observeParticipants(state *meta.State) {
	in := participants(state.Participants(p.key()))
	if slices.Equal(in, p.log.participants.Load().all()) {
		return
	}
	p.log.setParticipants(&in)
	if slices.ContainsFunc(in, func(p *metaapi.Participant) bool { return !isOpen(p) }) {
		p.owning.wakeNow()
	}
}

// markerState is what an appender has done about the partition's transactions.
type markerState struct {
	// seen is the participants that it has last acted on, if it has looked.
	seen   *participants
	looked bool
	// ended has the numbers of the participants that it has finished with, and that the metastore still has.
	ended map[int64]bool
	// published is the copy of the acknowledged transactions that the log has.
	published *dedup.Transactions
}

// A marker is the end of a transaction in the partition. It has no entry if the transaction has no messages here.
type marker struct {
	batch dedup.Batch
	entry entry.Entry
}

// sendMarkers ends each transaction that is no longer open in the metastore.
func (a *appender) sendMarkers() {
	in, m := a.log.participants.Load(), &a.markers
	if m.looked && in == m.seen {
		return
	}
	m.seen, m.looked = in, true
	for _, open := range slices.Clone(a.sentState.producers.Transactions.Open) {
		switch outcome := in.outcome(open.Number); {
		case outcome == record.Undecided:
		case a.sentState.nextOffset == a.ledger.OffsetLimit:
			return // The next ledger takes the rest.
		default:
			a.sendMarker(open, outcome) //mutant:send-marker
		}
	}
	ended := make(map[int64]bool)
	for _, p := range in.all() {
		if ended[p.Number] = !isOpen(p); ended[p.Number] && !m.ended[p.Number] {
			// This is acknowledged together with the transaction's marker, if it has one.
			done := &marker{batch: dedup.Batch{Transaction: p.Number}}
			a.inflights = append(a.inflights, inflight{length: a.sentLength, marker: done})
			a.owning.wakeNow() // If no entry is in flight, no bookie's answer will wake the loop.
		}
	}
	m.ended = ended
}

func (a *appender) sendMarker(open dedup.OpenTransaction, outcome record.Outcome) {
	if outcome == record.Lost {
		a.shared.Logger.Error("the outcome of a transaction has been lost; readers will be told of a gap",
			"partition", a.name, "producer", open.Producer, "first", open.First)
	}
	a.advanceTime()
	batch := record.NewMarker(open.Producer, open.Epoch, outcome, a.appendTime)
	m := &marker{dedup.Describe(batch, open.Number), entry.NewInTransaction(open.Number, batch)}
	header := a.send(entry.Batch, 1, m.entry)
	a.inflights = append(a.inflights, inflight{length: a.sentLength, header: header, marker: m})
	a.sentState.add(m.batch, header)
}

// ackedTransactions returns the acknowledged transactions for the log. It makes a new copy only if one has begun or
// ended.
func (a *appender) ackedTransactions() *dedup.Transactions {
	acked, last := &a.ackedState.producers.Transactions, a.markers.published
	if last == nil || last.Hidden != acked.Hidden || len(last.Open) != len(acked.Open) {
		a.markers.published = published(*acked)
	}
	return a.markers.published
}

// published returns a copy for the log, or nil if there has been no transaction.
func published(x dedup.Transactions) *dedup.Transactions {
	if !x.Any() {
		return nil
	}
	return new(x.Clone())
}

// reportMarkers removes the participants that the partition has finished with. The log must have their markers first,
// since a reader that finds neither a marker nor a participant takes the outcome for lost.
func (a *appender) reportMarkers(acked []inflight) {
	var numbers []int64
	for _, f := range acked {
		if f.marker != nil && !f.isEntry() {
			numbers = append(numbers, f.marker.batch.Transaction)
		}
	}
	if numbers != nil {
		remove := &metaapi.RemoveParticipants{Claim: a.claim, Numbers: numbers}
		a.shared.Mirror.SubmitLazily(a.epoch, &metaapi.Command{RemoveParticipants: remove})
	}
}
