package partition

import (
	"context"
	"errors"
	"fmt"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/ledger"
)

// replayBytes is how much of a ledger a takeover reads at a time.
const replayBytes = 1 << 20

// takeOver closes what earlier owners left open, opens the log to readers, and
// rebuilds the producers' state. It reads a bounded amount, whatever is stored.
func (o *owner) takeOver(ctx context.Context) error {
	o.stallForTakeover()
	recovery := o.host.Ledgers.NewRecovery(o.claim)
	err := o.insist(ctx, func(ctx context.Context, chain []*metaapi.Ledger) error {
		return o.recoverChain(ctx, recovery, chain)
	})
	if err != nil {
		return err
	}
	partition, chain, err := o.ownChain()
	if err != nil {
		return err
	}
	if partition.Layout < o.layout {
		if err := o.propose(ctx, metaapi.Command{MakeCut: &metaapi.MakeCut{Claim: o.claim, Layout: o.layout}}); err != nil {
			return err
		}
	}
	o.lastLedger, o.stored.offset = partition.LastLedger, max(partition.NextOffset, partition.StartOffset)
	for _, l := range chain {
		o.time = max(o.time, l.Extent.LastTime)
	}
	o.log.open(partition.StartOffset, o.stored.offset, chain)
	o.chore(func() error { return o.keepTidy(ctx) })

	// Each attempt looks at the chain afresh, since retention may have trimmed it.
	err = o.insist(ctx, func(ctx context.Context, chain []*metaapi.Ledger) (err error) {
		o.stored.producers, err = o.loadProducers(ctx, chain) //mutant:load-producers
		return err
	})
	if err != nil {
		return err
	}
	o.host.Metrics.takeovers.Inc()
	return nil
}

// errDeposed is the error of looking at a mirror that has moved on to another epoch.
var errDeposed = errors.New("its epoch has passed")

// ownChain returns the partition's record and ledgers, as of this epoch.
func (p *Partition) ownChain() (partition *metaapi.Partition, chain []*metaapi.Ledger, err error) {
	p.host.Mirror.View(func(s *meta.State) { partition, chain = p.record(s), s.Chain(p.key()) })
	if partition.Epoch != p.claim.Epoch {
		return nil, nil, errDeposed
	}
	return partition, chain, nil
}

// insist repeats a step of the takeover until it works or the metastore refuses it.
func (o *owner) insist(ctx context.Context, step func(context.Context, []*metaapi.Ledger) error) error {
	for pause := (backoff.Backoff{}); ; {
		_, chain, err := o.ownChain()
		if err != nil {
			return err
		}
		err = step(ctx, chain)
		if _, refused := errors.AsType[*metaapi.MetaError](err); err == nil || refused {
			return err
		}
		o.stall(fault.New(fault.Unavailable, "%s is being taken over: %v", o.name, err))
		if !pause.Wait(ctx) {
			return ctx.Err()
		}
	}
}

func (o *owner) recoverChain(ctx context.Context, recovery *ledger.Recovery, chain []*metaapi.Ledger) error {
	for _, l := range chain {
		if l.State != metaapi.LedgerState_CLOSED {
			if err := o.recoverLedger(ctx, recovery, l); err != nil {
				return err
			}
		}
	}
	return nil
}

func (o *owner) recoverLedger(ctx context.Context, recovery *ledger.Recovery, l *metaapi.Ledger) error {
	limit, err := o.lengthLimit(ctx, l)
	if err != nil {
		return err
	}
	recovered, err := recovery.Recover(ctx, l, limit)
	if err != nil {
		return err
	}
	var last entry.Header
	if recovered.Length > 0 {
		if last, err = entry.Entry(recovered.Last).Open(); err != nil {
			return fmt.Errorf("ledger %d: %w", l.ID, err)
		}
		o.recovered = ending{l.ID, recovered.Length, last.LastSnapshot}
	}
	extent := extentOf(recovered.Length, last)
	extent.Doubtful = recovered.Doubtful
	err = o.propose(ctx, metaapi.Command{
		CloseLedger: &metaapi.CloseLedger{Claim: o.claim, Ledger: l.ID, Extent: extent, Holders: recovered.Holders},
	})
	if err == nil && recovered.Doubtful {
		o.host.Logger.Error("messages may have been lost; readers will be told of a gap", "partition", o.name, "ledger", l.ID)
	}
	return err
}

// An ending says which is the last snapshot in a given length of a ledger.
type ending struct{ ledger, length, snapshot int64 }

// extentOf describes a ledger by its length and last entry.
func extentOf(length int64, last entry.Header) *metaapi.Extent {
	return &metaapi.Extent{
		Length:      length,
		Bytes:       last.LedgerBytes,
		FirstOffset: last.LedgerOffset,
		EndOffset:   last.End(),
		FirstTime:   last.LedgerTime,
		LastTime:    last.Time,
	}
}

// loadProducers replays the chain from its last snapshot.
func (o *owner) loadProducers(ctx context.Context, chain []*metaapi.Ledger) (*dedup.Table, error) {
	for len(chain) > 0 && chain[len(chain)-1].Extent.Length == 0 {
		chain = chain[:len(chain)-1]
	}
	if len(chain) == 0 && o.stored.offset == 0 {
		return dedup.NewTable(0), nil
	}
	if len(chain) == 0 {
		return o.forgetProducers(), nil
	}
	l := chain[len(chain)-1]
	length := l.Extent.Length
	next := o.recovered.snapshot
	if o.recovered.ledger != l.ID || o.recovered.length != length {
		last, err := o.host.readEntries(ctx, l.ID, length-1, length, 0)
		if err != nil {
			return nil, err
		}
		if len(last) == 0 {
			return o.forgetProducers(), nil
		}
		next = last[0].LastSnapshot
	}

	var producers *dedup.Table
	for next < length {
		entries, err := o.host.readEntries(ctx, l.ID, next, length, replayBytes)
		if err != nil {
			return nil, err
		}
		if len(entries) == 0 || entries[0].id != next {
			return o.forgetProducers(), nil
		}
		for _, e := range entries {
			if e.Kind == entry.Batch {
				producers.Record(dedup.Describe(record.Batch(e.payload)), e.Offset, e.Time)
			} else if producers, err = dedup.Restore(e.payload); err != nil {
				return nil, fmt.Errorf("ledger %d: %w", l.ID, err)
			}
		}
		next += int64(len(entries))
	}
	return producers, nil
}

// forgetProducers stands in for a state that has expired or been lost. It
// refuses every producer that there has ever been, since any might be retrying.
func (o *owner) forgetProducers() (table *dedup.Table) {
	o.host.Mirror.View(func(s *meta.State) { table = dedup.NewTable(s.Cluster().Producers) })
	return table
}
