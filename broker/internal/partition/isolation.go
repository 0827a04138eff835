package partition

// This file keeps readers from the messages of transactions that have not committed.
//
// The producers' state at the end of a ledger is that ledger's index. It lists the transactions that the ledger has
// aborted, and those that it has left open. A transaction that is in neither list has committed. One that is open is
// looked up in the next ledger, or in the metastore after the last. A rewritten ledger has only committed messages.

import (
	"context"
	"errors"
	"slices"
	"sort"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// maxIndexes bounds the earlier ledgers whose indexes a partition keeps.
	maxIndexes = 8
	// maxOutcomes bounds the transactions whose outcomes it keeps.
	maxOutcomes = 256
)

var errReplaced = errors.New("its ledger has just been trimmed or rewritten")

// isolate leaves in a result only those of a ledger's batches that a reader may see. If that is none, the result
// becomes a gap.
func (p *Partition) isolate(ctx context.Context, ledger int64, result *brokerapi.Fetched, at *brokerapi.Position) {
	isTransactional := func(b *brokerapi.StoredBatch) bool { return record.Batch(b.Batch).IsTransactional() }
	if !slices.ContainsFunc(result.Batches, isTransactional) {
		return
	}
	var visible []*brokerapi.StoredBatch
	// The reader is given, or taken past, the offsets below next. Those from hiddenFrom on are not shown.
	hiddenFrom, next := at.Offset, at.Offset
	for _, stored := range result.Batches {
		batch := record.Batch(stored.Batch)
		if batch.BaseOffset() >= result.EndOffset {
			break
		}
		outcome, err := p.outcomeOf(ctx, ledger, batch)
		if err != nil {
			result.Batches, result.Error = nil, p.errUnreadable(err)
			return
		}
		if outcome == record.Lost {
			if next == at.Offset {
				result.Gap = lostGap(next, batch.End())
			}
			break
		}
		next = batch.End()
		shown := outcome == record.Committed //mutant:read-committed
		if shown || batch.IsMarker() && at.Isolation == brokerapi.Isolation_COMMITTED_WITH_MARKERS {
			if hidden := batch.BaseOffset() - hiddenFrom; hidden > stored.RemovedBefore {
				stored = new(*stored) // The cache shares it.
				stored.RemovedBefore = hidden
			}
			visible, hiddenFrom = append(visible, stored), next
		}
	}
	if result.Batches = visible; visible == nil && result.Gap == nil {
		result.Gap = &brokerapi.Gap{FirstOffset: at.Offset, NextOffset: next, Reason: brokerapi.GapReason_COMPACTED}
	}
}

// outcomeOf returns the outcome of a ledger's batch that is below the stable offset. A batch that is in no transaction
// counts as committed, and a marker as aborted.
func (p *Partition) outcomeOf(ctx context.Context, ledger int64, batch record.Batch) (record.Outcome, error) {
	switch {
	case !batch.IsTransactional():
		return record.Committed, nil
	case batch.IsMarker():
		return record.Aborted, nil
	}
	return p.outcomeAt(ctx, ledger, batch.Producer(), batch.End()-1)
}

// outcomeAt returns the outcome of the transaction that a producer had open at an offset of a ledger. It fails if that
// ledger has left the log, since the one that replaced it knows nothing of the aborted batches.
func (p *Partition) outcomeAt(ctx context.Context, ledger, producer, offset int64) (outcome record.Outcome, _ error) {
	// number is set once the transaction is known to go on past a ledger.
	var number int64
	defer func() { p.log.addOutcome(number, outcome) }()
	for from := offset; ; {
		v := p.log.viewIndex(from)
		switch {
		case v.Extent == nil || from == offset && v.id != ledger || from > offset && v.rewritten:
			return record.Undecided, errReplaced
		case v.rewritten:
			return record.Committed, nil
		}
		err := p.loadIndex(ctx, &v)
		if err == nil && from < v.FirstOffset {
			err = p.checkOpenAtStart(ctx, v.id, producer, number)
		}
		if errors.Is(err, errNoRecord) {
			return record.Lost, nil
		}
		if err != nil {
			return record.Undecided, err
		}
		if outcome = v.index.Outcome(producer, offset); outcome != record.Undecided {
			return outcome, nil
		}
		open := v.index.OpenOf(producer)
		if v.isLast {
			return v.participants.outcome(open.Number), nil
		}
		number, from = open.Number, v.EndOffset
		if outcome = p.log.findOutcome(number); outcome != record.Undecided {
			return outcome, nil
		}
	}
}

// loadIndex reads a view's index from its ledger, unless the log had it.
func (p *Partition) loadIndex(ctx context.Context, v *indexView) error {
	if v.index != nil {
		return nil
	}
	producers, err := p.shared.producersBefore(ctx, v.id, v.Length)
	if err != nil {
		return err
	}
	v.index = new(producers.Transactions)
	p.log.addIndex(ledgerIndex{v.id, v.index})
	return nil
}

// checkOpenAtStart is for a ledger that follows a gap. It returns errNoRecord if a transaction's marker was in the gap,
// since the ledger's index would then show an abort as a commit.
func (p *Partition) checkOpenAtStart(ctx context.Context, ledger, producer, number int64) error {
	producers, err := p.shared.snapshotAt(ctx, ledger, 0)
	if err != nil {
		return err
	}
	if open := producers.Transactions.OpenOf(producer); open == nil || open.Number != number {
		return errNoRecord
	}
	return nil
}

type ledgerIndex struct {
	ledger int64
	index  *dedup.Transactions
}

// An indexView is a ledger, and what the log knew of transactions at the same moment.
type indexView struct {
	readableLedger
	// index is nil if it must be read from the ledger, which is then no longer written.
	index        *dedup.Transactions
	isLast       bool
	participants *participants
}

// viewIndex returns the first ledger that ends after an offset. If there is none, the result's Extent is nil.
func (l *log) viewIndex(offset int64) indexView {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := sort.Search(len(l.ledgers), func(i int) bool { return l.ledgers[i].EndOffset > offset })
	if i == len(l.ledgers) {
		return indexView{}
	}
	v := indexView{readableLedger: l.ledgers[i], isLast: i == len(l.ledgers)-1, participants: l.participants.Load()}
	if v.id == l.writing {
		v.index = l.transactions
	}
	for _, kept := range l.indexes {
		if kept.ledger == v.id {
			v.index = kept.index
		}
	}
	return v
}

func (l *log) addIndex(index ledgerIndex) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.indexes) == maxIndexes {
		l.indexes = slices.Delete(l.indexes, 0, 1)
	}
	l.indexes = append(l.indexes, index)
}

// findOutcome returns Undecided unless the log has kept the outcome of the transaction that has a number.
func (l *log) findOutcome(number int64) record.Outcome {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.outcomes[number]
}

// addOutcome does nothing if the number is 0.
func (l *log) addOutcome(number int64, outcome record.Outcome) {
	if number == 0 || outcome == record.Undecided {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outcomes == nil || len(l.outcomes) == maxOutcomes {
		l.outcomes = make(map[int64]record.Outcome)
	}
	l.outcomes[number] = outcome
}

func (l *log) setParticipants(in *participants) {
	l.update(func() {
		l.participants.Store(in)
		l.findUndecided()
	})
}

// setTransactions gives the log the state that a takeover has read.
func (l *log) setTransactions(transactions *dedup.Transactions) {
	l.update(func() {
		l.transactions = transactions
		l.findUndecided()
	})
}

func (l *log) findUndecided() {
	if l.undecided = nil; l.transactions == nil {
		return
	}
	in := l.participants.Load()
	for i, open := range l.transactions.Open {
		if in.outcome(open.Number) == record.Undecided {
			l.undecided = &l.transactions.Open[i]
			return
		}
	}
}

func (l *log) hasTransactions() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.transactions != nil
}

// hiddenIfEndsAt returns how many offsets the partition has hidden, if it ends at an offset and has every marker.
func (l *log) hiddenIfEndsAt(offset int64) (hidden int64, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.transactions == nil || offset != l.end || len(l.transactions.Open) > 0 {
		return 0, false
	}
	return l.transactions.Hidden, true
}

// describeOpen names the transaction that holds readers up. It returns nil if that has just ended.
func (p *Partition) describeOpen(open *dedup.OpenTransaction) (d *brokerapi.OpenTransaction) {
	p.shared.Mirror.View(func(s *meta.State) {
		in := s.Participant(p.key(), open.Number)
		if in == nil || !isOpen(in) {
			return
		}
		t := s.Transactor(in.Transactor)
		age := max(p.shared.Clock.Now().UnixMilli()-t.Time, 0)
		d = &brokerapi.OpenTransaction{ID: t.Name, FirstOffset: open.First, AgeMs: age, TimeoutMs: t.TimeoutMs}
	})
	return d
}
