package partition

import (
	"context"
	"sync"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// An owner is the state that only a partition's own goroutine touches.
type owner struct {
	*Partition
	// tenure ends when the owner is to hand over.
	tenure context.Context

	// stored is the partition as acknowledged; sent, as it will be once every
	// entry in flight is.
	stored, sent position
	// time is the latest append time.
	time int64

	// recovered saves the takeover from reading a ledger's last entry twice.
	recovered ending
	// stalled is set from when the owner has no ledger until one has worked.
	stalled *stall
	// lastLedger is the latest that this owner knows it has in the chain. It is
	// not read from the mirror, so that a ledger opened by a delayed command is
	// adopted at the next roll, not left open.
	lastLedger int64
	// next gives the ledger that is being registered, if one is.
	next <-chan registration
	// chores are what writing does not wait for. One that the metastore refuses
	// ends the epoch.
	chores sync.WaitGroup
	doubt  context.CancelCauseFunc
}

// A position is a partition's state after some prefix of its entries.
type position struct {
	offset    int64
	producers *dedup.Table
	// conditionalEnd is an offset that every conditional batch is below. The ledgers do not say
	// which batches those were, so a new owner begins with the partition's end.
	conditionalEnd int64
}

func (p position) clone() position {
	p.producers = p.producers.Clone()
	return p
}

// add moves a position past a write, whose entry has the given header.
func (p *position) add(w *PendingAppend, header entry.Header) {
	p.producers.Record(w.batch, header.Offset, header.Time)
	p.offset = header.End()
	if w.readTo != nil {
		p.conditionalEnd = p.offset
	}
}

// serve is the life of an owner. It returns why that ended.
func serve(ctx, tenure context.Context, p *Partition) error {
	ctx, doubt := context.WithCancelCause(ctx)
	tenure, resign := context.WithCancel(tenure)
	defer resign()
	context.AfterFunc(ctx, resign)
	o := &owner{Partition: p, tenure: tenure, doubt: doubt}

	doubt(o.writeChain(ctx))
	o.resume()
	o.chores.Wait()
	return context.Cause(ctx)
}

func (o *owner) writeChain(ctx context.Context) error {
	if err := o.takeOver(o.tenure); err != nil {
		return err
	}
	if o.removed {
		return o.turnAway()
	}
	o.stored.conditionalEnd = o.stored.offset
	var next *metaapi.Ledger
	for pause := (backoff.Backoff{}); o.tenure.Err() == nil; {
		var err error
		if next == nil {
			if next, err = o.awaitLedger(ctx); err != nil {
				return err
			}
		}
		if err := o.awaitClock(); err != nil {
			return err
		}
		l := o.begin(next)
		err = o.write(ctx, l)
		o.stop(l)
		if err != nil {
			return err
		}
		if l.acked == l.length && o.tenure.Err() == nil {
			o.chore(func() error { return o.close(ctx, o.tenure, l) })
		} else if err := o.closePromptly(ctx, l); err != nil {
			return err
		}
		next = l.roll.successor
		o.host.Metrics.rolls.Inc()

		// A ledger that never worked suggests that the next will not either.
		if l.acked == 0 {
			pause.Wait(o.tenure)
		} else {
			pause = backoff.Backoff{}
		}
	}
	return o.tenure.Err()
}

func (o *owner) chore(do func() error) {
	o.chores.Go(func() {
		if err := do(); err != nil {
			o.doubt(err)
		}
	})
}

// awaitClock returns once the broker has the cluster time, with which to stamp entries.
func (o *owner) awaitClock() error {
	if o.host.Clock.IsReady() {
		return nil
	}
	o.stall(o.waitingFor("the metastore to tell it the time"))
	select {
	case <-o.host.Clock.Ready():
		return nil
	case <-o.tenure.Done():
		return o.tenure.Err()
	}
}

// tick brings the append time up to the cluster time, unless that has gone back.
func (o *owner) tick() { o.time = max(o.time, o.host.Clock.Now().UnixMilli()) }
