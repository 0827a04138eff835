package machine

// This file has the rules of truncation and compaction. For both, a partition's owner copies what is to be kept of some
// ledgers to an output, which then replaces them in one command.

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// Tombstone horizons are kept about one part in horizonsPerRetention of their retention apart, and number at most
	// maxHorizons. To join two only keeps some null values for longer.
	horizonsPerRetention = 8
	maxHorizons          = 4 * horizonsPerRetention
)

// editCleaning gives a copy of a partition its own record of rewrites, and returns that.
func editCleaning(p *metaapi.Partition) *metaapi.Cleaning {
	p.Cleaning = new(meta.CleaningOf(p))
	return p.Cleaning
}

func (d *decision) removeOutput(p *metaapi.Partition) {
	if output := d.state.Output(meta.KeyOf(p)); output != nil {
		d.removeLedgers([]*metaapi.Ledger{output})
	}
}

func (d *decision) replaceLedgers(p *metaapi.Partition, c *metaapi.ReplaceLedgers) refusal {
	output, refusal := d.ledgerOf(p, c.Output)
	switch {
	case output == nil || output.State == metaapi.LedgerState_CLOSED:
		return refusal
	case !output.Rewritten:
		return invalid("ledger %d is not an output", c.Output)
	case c.RemovedBelow > 0 && !d.state.Topic(p.Topic).Compact:
		return invalid("the topic is no longer compacted")
	case c.RemovedBelow > max(d.state.QueueFloor(meta.KeyOf(p)), p.StartOffset):
		return invalid("a queue has yet to finish the messages below offset %d", c.RemovedBelow)
	}
	if refusal := d.checkClose(output, c.Extent, c.Holders); refusal != nil {
		return refusal
	}
	inputs, refusal := d.inputsOf(p, c)
	if refusal != nil {
		return refusal
	}
	d.removeLedgers(inputs)
	if len(inputs) > 0 {
		output.Layout = inputs[0].Layout
	}
	output.Lost = c.Lost
	if whole := d.close(output, c.Extent, c.Holders); whole < output.Quorum { //mutant:output-quorum
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "only %d bookies surely hold ledger %d", whole, output.ID)
	}
	return nil
}

// inputsOf returns the inputs that have not been trimmed. It checks that the output has exactly their offsets, apart
// from those below the start, and that the rewritten ledgers will still come first in the chain.
func (d *decision) inputsOf(p *metaapi.Partition, c *metaapi.ReplaceLedgers) (inputs []*metaapi.Ledger, _ refusal) {
	first, end := max(c.Extent.FirstOffset, p.StartOffset), c.Extent.EndOffset
	next := first
	for l := range d.state.ClosedPrefix(meta.KeyOf(p)) {
		from, to := max(l.Extent.FirstOffset, p.StartOffset), l.Extent.EndOffset
		isInput := slices.Contains(c.Inputs, l.ID)
		if isInput {
			inputs = append(inputs, l)
		}
		switch {
		case from >= to:
		case isInput && from == next:
			next = to
		case isInput || from < end && (to > first || !l.Rewritten):
			return nil, invalid("ledger %d does not fit the offsets that ledger %d is to replace", l.ID, c.Output)
		}
	}
	if next != max(end, first) {
		return nil, invalid("ledger %d ends at offset %d, and its inputs at %d", c.Output, end, next)
	}
	return inputs, nil
}

func (d *decision) adoptLedger(p *metaapi.Partition, c *metaapi.AdoptLedger) refusal {
	if c.Seal == nil || c.Seal.Ledger == nil || c.Seal.Ledger.Extent == nil {
		return invalid("the command has no closed ledger")
	}
	l, e := *c.Seal.Ledger, c.Seal.Ledger.Extent
	known := d.state.Ledger(l.ID) != nil || meta.Issued(d.state.Cluster(), l.ID)
	if known || e.EndOffset <= p.StartOffset || e.EndOffset > p.NextOffset || l.Layout > p.Layout {
		return nil
	}
	var replaced []*metaapi.Ledger
	for _, other := range d.state.Chain(meta.KeyOf(p)) {
		switch o := other.Extent; {
		case o == nil:
			return invalid("ledger %d is not closed", other.ID)
		case o.FirstOffset == o.EndOffset || o.FirstOffset >= e.EndOffset || other.Rewritten && o.EndOffset <= e.FirstOffset:
		case o.EndOffset > e.EndOffset || other.Rewritten && other.ID > l.ID:
			return nil
		default:
			// Rewrites go from the oldest ledger on, so one that lies wholly before this had been replaced or trimmed too.
			replaced = append(replaced, other)
		}
	}
	l.Topic, l.Partition, l.State, l.Rewritten, l.Copies = p.Topic, p.ID, metaapi.LedgerState_CLOSED, true, nil
	for _, held := range c.Seal.Ledger.Copies {
		if d.isBookie(held.Bookie) && meta.CopyOn(&l, held.Bookie) == nil {
			l.Copies = append(l.Copies, &metaapi.Copy{Bookie: held.Bookie, Stamp: d.issue()})
		}
	}
	d.removeLedgers(replaced)
	d.setCopies(&l, l.Copies)
	cleaning := editCleaning(p)
	cleaning.LastOutput, p.StartOffset = max(cleaning.LastOutput, l.ID), max(p.StartOffset, c.Seal.StartOffset)
	dropCuts(p)
	d.putPartition(p)
	return nil
}

func (d *decision) endCompaction(p *metaapi.Partition, c *metaapi.EndCompaction) refusal {
	cleaning := editCleaning(p)
	horizons := slices.DeleteFunc(slices.Clone(cleaning.Horizons), func(h *metaapi.TombstoneHorizon) bool {
		return h.Offset <= c.ExpiredTo
	})
	if c.HasTombstones && c.CompactedTo > cleaning.CompactedTo {
		spacing := d.state.Topic(p.Topic).TombstoneRetentionMs / horizonsPerRetention
		if n := len(horizons); n == maxHorizons || n >= 2 && c.Time-horizons[n-2].Time < spacing {
			horizons = horizons[:n-1]
		}
		horizons = append(horizons, &metaapi.TombstoneHorizon{Offset: c.CompactedTo, Time: c.Time})
	}
	if c.CompactedTo > cleaning.CompactedTo && !c.Partial {
		cleaning.CompactedAt = c.Time
	}
	cleaning.CompactedTo, cleaning.Horizons = max(cleaning.CompactedTo, c.CompactedTo), horizons
	d.putPartition(p)
	return nil
}

// truncate also makes the topic's queues start afresh, since their coordinators may have read the dropped messages.
func (d *decision) truncate(c *metaapi.TopicOffsets) refusal {
	refusal := d.editPartitions(c, func(p *metaapi.Partition, offset int64) {
		// Retention may have hidden the messages already, and yet have left them in a ledger.
		if offset > meta.CleaningOf(p).TruncatedTo {
			editCleaning(p).TruncatedTo = offset
			p.StartOffset = max(p.StartOffset, offset)
			dropCuts(p)
		}
	})
	if refusal == nil && len(d.changes) > 0 {
		for _, q := range d.state.QueuesOf(c.Topic) {
			d.reviseQueue(*q)
		}
	}
	return refusal
}

func (d *decision) wantCompaction(c *metaapi.TopicOffsets) refusal {
	return d.editPartitions(c, func(p *metaapi.Partition, offset int64) {
		if offset > meta.CleaningOf(p).WantedTo {
			editCleaning(p).WantedTo = offset
		}
	})
}

// editPartitions records what edit makes of a copy of each partition that a command names.
func (d *decision) editPartitions(c *metaapi.TopicOffsets, edit func(*metaapi.Partition, int64)) refusal {
	named := make(map[int32]bool)
	for _, at := range c.Offsets {
		p := d.state.Partition(meta.PartitionKey{Topic: c.Topic, Partition: at.Partition})
		switch {
		case p == nil:
			return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %d does not exist", at.Partition, c.Topic)
		case named[at.Partition]:
			return invalid("partition %d is named twice", at.Partition)
		}
		named[at.Partition], p = true, new(*p)
		edit(p, at.Offset)
		d.putPartition(p)
	}
	return nil
}

// checkCompactable says why compaction cannot be turned on for a topic, or returns nil.
func (d *decision) checkCompactable(t *metaapi.Topic) refusal {
	if d.takesDeadLetters(t.ID) {
		return invalid("topic %q takes a queue's dead letters, so it cannot be compacted", t.Name)
	}
	for _, p := range d.state.PartitionsOf(t.ID) {
		if len(p.Cuts) > 0 || p.Layout != t.Layout {
			return invalid("topic %q still has messages from before a resize, so a key may have values in two partitions; "+
				"it can be compacted once those have expired or been truncated", t.Name)
		}
	}
	return nil
}
