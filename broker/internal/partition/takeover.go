package partition

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

// A takeover is the start of an epoch. It runs on the owner's goroutine.
type takeover struct {
	*owner
	recovery *ledger.Recovery
	// recovered describes the last entry of the ledger that was recovered last, so that it need not be read again.
	recovered struct{ ledger, length, lastSnapshot int64 }
}

// takeOver closes the ledgers that earlier owners left open, opens the log to readers, and rebuilds the producers'
// state. It reads a bounded amount, however much is stored.
func (o *owner) takeOver() error {
	o.stallForTakeover()
	t := &takeover{owner: o, recovery: o.shared.Ledgers.NewRecovery(o.claim)}
	if err := t.retry(t.recoverChain); err != nil {
		return err
	}
	record, chain, err := o.chain()
	if err != nil {
		return err
	}
	if record.Layout < o.layout {
		cut := &metaapi.MakeCut{Claim: o.claim, Layout: o.layout}
		if err := o.propose(o.term, metaapi.Command{MakeCut: cut}); err != nil {
			return err
		}
	}
	end := max(record.NextOffset, record.StartOffset)
	o.stored = partitionState{nextOffset: end, conditionalEnd: end}
	o.lastLedger = record.LastLedger
	for _, l := range chain {
		o.appendTime = max(o.appendTime, l.Extent.LastTime)
	}
	o.log.open(record.StartOffset, end, chain)
	trimmer := &trimmer{Partition: o.Partition}
	o.inBackground(func() error { return trimmer.run(o.term) })

	err = t.retry(func(ctx context.Context, chain []*metaapi.Ledger) (err error) {
		o.stored.producers, err = t.loadProducers(ctx, chain) //mutant:load-producers
		return err
	})
	if err == nil {
		o.shared.Metrics.takeovers.Inc()
	}
	return err
}

// retry repeats a step until it works, the metastore refuses it or the term ends. Each attempt gets the latest chain,
// since an earlier attempt may have closed ledgers, and the trimmer may have removed some.
func (t *takeover) retry(step func(context.Context, []*metaapi.Ledger) error) error {
	var pause backoff.Backoff
	for {
		_, chain, err := t.chain()
		if err != nil {
			return err
		}
		err = step(t.term, chain)
		if _, refused := errors.AsType[*metaapi.MetaError](err); err == nil || refused {
			return err
		}
		t.stall(fault.New(fault.Unavailable, "%s is being taken over: %v", t.name, err))
		if !pause.Wait(t.term) {
			return t.term.Err()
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
	return producers, nil
}

// replayChain replays the last ledger that has entries, from its last snapshot.
func (t *takeover) replayChain(ctx context.Context, chain []*metaapi.Ledger) (*dedup.Table, error) {
	for _, l := range slices.Backward(chain) {
		switch length := l.Extent.Length; {
		case length == 0:
		case l.ID == t.recovered.ledger && length == t.recovered.length:
			return t.shared.replay(ctx, l.ID, t.recovered.lastSnapshot, length)
		default:
			return t.shared.producersBefore(ctx, l.ID, length)
		}
	}
	if t.stored.nextOffset == 0 {
		return dedup.NewTable(0), nil
	}
	return nil, errNoRecord
}
