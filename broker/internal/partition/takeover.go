package partition

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

// A takeover is the start of an epoch. It is part of the owner's task.
type takeover struct {
	*owner
	recovery *ledger.Recovery
	// recovered describes the last entry of the ledger that was recovered last, so that it need not be read again.
	recovered struct{ ledger, length, lastSnapshot int64 }
}

// takeOver closes the ledgers that earlier owners left open, opens the log to readers, and rebuilds the producers'
// state. It reads a bounded amount, however much is stored.
func (o *owner) takeOver() error {
	if err := o.serving.Err(); err != nil {
		return err
	}
	o.stallForTakeover()
	t := &takeover{owner: o, recovery: o.shared.Ledgers.NewRecovery(o.claim)}
	if err := t.retry(t.recoverChain); err != nil {
		return err
	}
	if err := t.retry(t.adoptRewritten); err != nil {
		return err
	}
	record, chain, err := o.chain()
	if err != nil {
		return err
	}
	if record.Layout < o.layout {
		cut := &metaapi.MakeCut{Claim: o.claim, Layout: o.layout}
		if err := o.propose(o.serving, metaapi.Command{MakeCut: cut}); err != nil {
			return err
		}
	}
	end := max(record.NextOffset, record.StartOffset)
	o.ackedState = partitionState{nextOffset: end, conditionalEnd: end}
	o.lastLedger = record.LastLedger
	for _, l := range chain {
		o.appendTime = max(o.appendTime, l.Extent.LastTime)
	}
	openLog := sync.OnceFunc(func() {
		o.log.open(record.StartOffset, end, chain)
		o.trimming.wakeInTurn()
	})
	// Only the producers' state says where an open transaction begins, and so how far readers may go.
	if !o.log.participants.Load().anyOpen() {
		openLog()
	}

	err = t.retry(func(ctx context.Context, chain []*metaapi.Ledger) (err error) {
		o.ackedState.producers, err = t.loadProducers(ctx, chain) //mutant:load-producers
		return err
	})
	if err == nil {
		o.log.setTransactions(published(o.ackedState.producers.Transactions))
		openLog()
		o.shared.Metrics.takeovers.Inc()
	}
	return err
}

// retry repeats a step until it works, the metastore refuses it or the owner stops serving. Each attempt gets the
// latest chain, since an earlier attempt may have closed ledgers, and the trimmer may have removed some.
func (t *takeover) retry(step func(context.Context, []*metaapi.Ledger) error) error {
	var pause backoff.Backoff
	for {
		_, chain, err := t.chain()
		if err != nil {
			return err
		}
		err = step(t.serving, chain)
		if _, refused := errors.AsType[*metaapi.MetaError](err); err == nil || refused {
			return err
		}
		t.stall(fault.New(fault.Unavailable, "%s is being taken over: %v", t.name, err))
		if !pause.Wait(t.serving) {
			return t.serving.Err()
		}
	}
}

func (t *takeover) recoverChain(ctx context.Context, chain []*metaapi.Ledger) error {
	for _, l := range chain {
		if l.State != metaapi.LedgerState_CLOSED {
			if err := t.recoverLedger(ctx, l); err != nil {
				return err
			}
		}
	}
	return nil
}

// recoverLedger fences a ledger, finds its end and closes it there.
func (t *takeover) recoverLedger(ctx context.Context, l *metaapi.Ledger) error {
	limit, err := t.lengthLimit(ctx, l)
	if err != nil {
		return err
	}
	recovered, err := t.recovery.Recover(ctx, l, limit)
	if err != nil {
		return err
	}
	var last entry.Header
	if recovered.Length > 0 {
		if last, err = entry.Entry(recovered.Last).Decode(); err != nil {
			return fmt.Errorf("ledger %d: %w", l.ID, err)
		}
		t.recovered.ledger, t.recovered.length, t.recovered.lastSnapshot = l.ID, recovered.Length, last.LastSnapshot
	}
	extent := extentOf(recovered.Length, last)
	extent.Doubtful = recovered.Doubtful
	command := &metaapi.CloseLedger{Claim: t.claim, Ledger: l.ID, Extent: extent, Holders: recovered.Holders}
	err = t.propose(ctx, metaapi.Command{CloseLedger: command})
	if err == nil && recovered.Doubtful {
		t.shared.Logger.Error("messages may have been lost; readers will be told of a gap",
			"partition", t.name, "ledger", l.ID)
	}
	return err
}

// loadProducers rebuilds the producers' state. If what it needs has expired or been lost, it returns a table that has
// forgotten every producer that there has ever been, since any of them might be retrying.
func (t *takeover) loadProducers(ctx context.Context, chain []*metaapi.Ledger) (*dedup.Table, error) {
	producers, err := t.replayChain(ctx, chain)
	if !errors.Is(err, errNoRecord) {
		return producers, err
	}
	t.shared.Mirror.View(func(s *meta.State) { producers = dedup.NewTable(s.Cluster().Producers) })
	// Readers pass over ledgers without messages, and take a transaction for committed if the next ledger does not list
	// it. So if only such ledgers are lost, the transactions that were open before them must stay open.
	isEmpty := func(l *metaapi.Ledger) bool { return l.Extent.FirstOffset == l.Extent.EndOffset }
	earlier, err := t.replayChain(ctx, slices.DeleteFunc(slices.Clone(chain), isEmpty))
	switch {
	case err == nil:
		producers.Transactions = earlier.Transactions
	case !errors.Is(err, errNoRecord):
		return nil, err
	}
	return producers, nil
}

// replayChain replays the last ledger that has entries, from its last snapshot.
func (t *takeover) replayChain(ctx context.Context, chain []*metaapi.Ledger) (*dedup.Table, error) {
	for _, l := range slices.Backward(chain) {
		switch length := l.Extent.Length; {
		case l.Rewritten:
			return nil, errNoRecord
		case length == 0:
		case l.ID == t.recovered.ledger && length == t.recovered.length:
			return t.shared.replay(ctx, l.ID, t.recovered.lastSnapshot, length)
		default:
			return t.shared.producersBefore(ctx, l.ID, length)
		}
	}
	if t.ackedState.nextOffset == 0 {
		return dedup.NewTable(0), nil
	}
	return nil, errNoRecord
}
