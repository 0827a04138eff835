package partition

// This file copies what is to be kept of some closed ledgers to an output, and has that replace them. Until the
// metastore has the replacement the inputs are whole, and the end of the epoch removes the output.

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"time"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/ledger"
)

const (
	// A cleaner reads readBytes at a time, and has about writeBytes on their way to the bookies.
	readBytes  = 1 << 20
	writeBytes = 256 << 10
	// After working for busyTime a cleaner rests for as long, so that appends and reads have most of the broker. A batch
	// may take many times busyTime, so the cleaner also looks at the time after every restInterval messages.
	busyTime     = time.Millisecond
	maxRest      = 100 * time.Millisecond
	restInterval = 128
)

// rewrite replaces some neighbouring ledgers with one that has their messages from start on, if keep accepts them. keep
// accepts every message from removedBelow on.
func (c *cleaner) rewrite(
	ctx context.Context, inputs []*metaapi.Ledger, start int64, keep func(*record.Record) bool, removedBelow int64,
) error {
	o, err := c.openOutput(ctx, inputs, start)
	if err != nil {
		return err
	}
	defer o.writer.Stop()
	replace := &metaapi.ReplaceLedgers{Claim: c.claim, Output: o.ledger.ID, RemovedBelow: removedBelow}
	for _, l := range inputs {
		if replace.Inputs = append(replace.Inputs, l.ID); err == nil {
			err = c.copyKept(ctx, l, o, keep)
		}
	}
	if err == nil {
		err = o.seal(ctx, inputs, start)
	}
	if err != nil {
		abandon := &metaapi.Trim{Claim: c.claim, Ledgers: []int64{o.ledger.ID}}
		return errors.Join(err, c.propose(ctx, metaapi.Command{Trim: abandon}))
	}
	o.writer.Stop()
	replace.Extent, replace.Lost, replace.Holders = o.ledger.Extent, o.ledger.Lost, o.writer.Holders(ctx)
	c.shared.Metrics.rewrittenBytes.Add(float64(replace.Extent.Bytes))
	// Readers get the output only once the metastore has it, or the next owner might bring back what it has removed.
	c.log.setReplacing(true)
	defer c.log.setReplacing(false)
	if err := c.propose(ctx, metaapi.Command{ReplaceLedgers: replace}); err != nil {
		return fmt.Errorf("%w: %w", errNotReplaced, err)
	}
	c.log.replace(readable(o.ledger, replace.Extent))
	// A truncation may have passed the whole output meanwhile.
	c.trimming.wakeInTurn()
	return nil
}

// copyKept adds to an output what is kept of an input. Offsets that the input has lost stay lost.
func (c *cleaner) copyKept(
	ctx context.Context, input *metaapi.Ledger, o *output, keep func(*record.Record) bool,
) error {
	next := max(input.Extent.FirstOffset, o.last.LedgerOffset)
	for e, err := range c.batches(ctx, input, next) {
		if err != nil {
			return err
		}
		if e.Offset > next {
			o.addLost(e.Offset, e.Time)
		}
		if next = e.End(); e.payload == nil {
			continue
		}
		kept, err := record.Batch(e.payload).Filter(func(r *record.Record) bool {
			c.countMessage(ctx)
			if r.Offset < o.last.LedgerOffset || !keep(r) {
				return false
			}
			o.last.MaxTimestamp = max(o.last.MaxTimestamp, r.Timestamp)
			return true
		})
		if kept != nil {
			o.addKept(kept, e.Time)
		}
		if err == nil && o.unconfirmedBytes >= writeBytes {
			err = o.flush(ctx)
		}
		if err != nil {
			return err
		}
	}
	if end := readable(input, input.Extent).messageEnd(); next < end {
		o.addLost(end, input.Extent.LastTime)
	}
	return nil
}

// batches yields a closed ledger's entries that have a batch, from the one that holds an offset. A marker or an
// aborted batch comes without its payload. A batch whose outcome is lost is left out, like a lost entry. It rests
// between reads.
func (c *cleaner) batches(ctx context.Context, l *metaapi.Ledger, from int64) iter.Seq2[storedEntry, error] {
	return func(yield func(storedEntry, error) bool) {
		var next int64
		var err error
		if from > l.Extent.FirstOffset {
			next, _, err = c.search(ctx, readable(l, l.Extent), func(h entry.Header) bool { return h.End() > from })
		}
		for more := true; more && err == nil; c.rest(ctx) {
			var entries []storedEntry
			entries, err = c.shared.readEntries(ctx, l.ID, next, l.Extent.Length, readBytes)
			for _, e := range entries {
				if next = e.id + 1; !e.HasBatch() || e.End() <= from {
					continue
				}
				outcome, err := c.outcomeOf(ctx, l.ID, e.payload)
				if outcome != record.Committed { //mutant:rewrite-aborted
					e.payload = nil
				}
				if outcome != record.Lost && (!yield(e, err) || err != nil) {
					return
				}
			}
			more = len(entries) > 0
		}
		if err != nil {
			yield(storedEntry{}, err)
		}
	}
}

// records yields the messages that some closed ledgers have from one offset up to another, and ends after an error.
func (c *cleaner) records(
	ctx context.Context, ledgers []*metaapi.Ledger, from, to int64,
) iter.Seq2[*record.Record, error] {
	return func(yield func(*record.Record, error) bool) {
		var r record.Record
		for _, l := range ledgers {
			if l.Extent.EndOffset <= from || l.Extent.FirstOffset >= to {
				continue
			}
			for e, err := range c.batches(ctx, l, from) {
				if err != nil {
					yield(nil, err)
					return
				}
				if e.payload == nil {
					continue
				}
				for r, err = range record.Batch(e.payload).Records() {
					c.countMessage(ctx)
					if err == nil && r.Offset < from {
						continue
					}
					if r.Offset >= to || !yield(&r, err) || err != nil {
						return
					}
				}
			}
		}
	}
}

func (c *cleaner) countMessage(ctx context.Context) {
	if c.messages++; c.messages%restInterval == 0 {
		c.rest(ctx)
	}
}

func (c *cleaner) rest(ctx context.Context) {
	if busy := time.Since(c.busySince); busy >= busyTime {
		backoff.Sleep(ctx, min(busy, maxRest))
		c.busySince = time.Now()
	}
}

// An output is a rewritten ledger that is being written.
type output struct {
	ledger *metaapi.Ledger
	writer *ledger.Writer
	format int32
	length int64
	// last is the header of the latest entry. Until there is one, it is empty at the ledger's first offset.
	last             entry.Header
	unconfirmedBytes int
}

func (c *cleaner) openOutput(ctx context.Context, inputs []*metaapi.Ledger, start int64) (*output, error) {
	first, end := max(inputs[0].Extent.FirstOffset, start), inputs[len(inputs)-1].Extent.EndOffset
	if end-first > math.MaxInt32 {
		return nil, fmt.Errorf("ledger %d has more offsets than an entry can span", inputs[0].ID)
	}
	if err := c.shared.Ledgers.CheckWritable(int(c.topic().Quorum)); err != nil {
		return nil, err
	}
	open := &metaapi.OpenLedger{Claim: c.claim, Output: true, OffsetLimit: end, Avoid: c.shared.Ledgers.Suspects()}
	c.shared.Mirror.View(func(s *meta.State) { open.After = meta.CleaningOf(c.record(s)).LastOutput })
	id, err := c.shared.Mirror.Propose(ctx, &metaapi.Command{OpenLedger: open})
	if err != nil {
		return nil, err
	}
	l := c.shared.ledgerRecord(id)
	if l == nil || l.State != metaapi.LedgerState_OPEN {
		return nil, errFenced
	}
	return &output{
		ledger: l, writer: c.shared.Ledgers.NewWriter(l, func() {}), format: c.shared.Mirror.Format(),
		last: entry.Header{Offset: first, LedgerOffset: first, MaxTimestamp: 1},
	}, nil
}

func (o *output) addKept(batch record.Batch, appendTime int64) {
	o.last.Removed += batch.End() - o.last.End() - int64(batch.Count())
	o.add(entry.Kept, batch, batch.End(), appendTime)
}

func (o *output) addLost(end, appendTime int64) {
	if lost := o.ledger.Lost; len(lost) > 0 && lost[len(lost)-1].Limit == o.length {
		lost[len(lost)-1].Limit++
	} else {
		o.ledger.Lost = append(o.ledger.Lost, &metaapi.Range{First: o.length, Limit: o.length + 1})
	}
	o.add(entry.Lost, nil, end, appendTime)
}

// add sends an entry that spans the offsets from the last one's end up to another.
func (o *output) add(kind entry.Kind, payload []byte, end, appendTime int64) {
	e, h := entry.New(o.format, payload), &o.last
	h.Kind, h.Offset, h.Count, h.Time = kind, h.End(), int32(end-h.End()), appendTime
	h.LedgerBytes += int64(len(e))
	if o.length == 0 {
		h.LedgerTime = appendTime
	}
	e.SetHeader(*h)
	o.writer.Append(e, 0)
	o.length++
	o.unconfirmedBytes += len(e)
}

// flush waits until every bookie that remains has synced the entries so far.
func (o *output) flush(ctx context.Context) error {
	if err := o.writer.AwaitMembers(ctx, o.length); err != nil {
		return err
	}
	o.unconfirmedBytes = 0
	if o.writer.Progress().Acked < o.length { //mutant:output-acked
		return fmt.Errorf("ledger %d has lost its quorum", o.ledger.ID)
	}
	return nil
}

// seal completes the output's record, and writes that and the partition's start as its last entry.
func (o *output) seal(ctx context.Context, inputs []*metaapi.Ledger, start int64) error {
	last := inputs[len(inputs)-1].Extent
	if o.length == 0 {
		o.last.LedgerTime, o.last.Time = last.LastTime, last.LastTime
	}
	e := extentOf(o.length+1, o.last)
	e.EndOffset, e.RemovedAtEnd = last.EndOffset, last.EndOffset-e.EndOffset
	e.Removed = o.last.Removed + e.RemovedAtEnd
	o.ledger.Extent, o.ledger.Layout = e, inputs[0].Layout
	sealed, err := rpc.Marshal(&metaapi.Seal{Ledger: o.ledger, StartOffset: start})
	if err != nil {
		return err
	}
	o.add(entry.Seal, sealed, o.last.End(), o.last.Time)
	return o.flush(ctx)
}
