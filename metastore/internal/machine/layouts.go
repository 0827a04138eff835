package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func (d *decision) resize(c *metaapi.Resize) refusal {
	old := d.state.Topic(c.Topic)
	switch {
	case old == nil:
		return refuse(metaapi.Code_STALE_EPOCH, "topic %d does not exist", c.Topic)
	case old.Partitions == c.Partitions:
		return nil
	case old.Layout != c.Layout:
		return refuse(metaapi.Code_STALE_EPOCH, "topic %q has been resized meanwhile", old.Name)
	}
	topic := *old
	topic.Partitions, topic.Width, topic.Layout = c.Partitions, max(old.Width, c.Partitions), d.nextLayout(old)
	if refusal := checkTopic(&topic); refusal != nil {
		return refusal
	}
	for id := range old.Width {
		if d.state.Partition(meta.PartitionKey{Topic: old.ID, Partition: id}).Layout != old.Layout {
			return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %q has yet to finish the last resize", id, old.Name)
		}
	}
	d.change(metaapi.Change{Topic: &topic})
	d.addPartitions(&topic, old.Partitions)
	return nil
}

// layoutEraShift is the position of the era in a layout. Every era fits in the bits above it.
const layoutEraShift = 31 - (63 - meta.EraShift)

// nextLayout returns a layout that the topic has never had. A restore may have undone
// resizes, and a producer that still routes by one of those must be refused.
func (d *decision) nextLayout(topic *metaapi.Topic) int32 {
	era := meta.Era(d.state.Cluster().Sequence)
	if d.state.Format() >= 2 && era > meta.Era(topic.ID) {
		return max(topic.Layout, int32(era<<layoutEraShift)) + 1
	}
	return topic.Layout + 1
}

func (d *decision) addPartitions(topic *metaapi.Topic, from int32) {
	// A topic from a backup may once have had these partitions, in an earlier era.
	// Their earlier offsets are then a gap, so that no reader passes over what they held without being told.
	var start, first int64
	if era := meta.Era(d.state.Cluster().Sequence); era > meta.Era(topic.ID) {
		first = era << meta.EraShift
	}
	if d.state.Format() < 2 {
		start = first
	}
	readers := slices.DeleteFunc(d.state.Groups(), func(g *metaapi.Group) bool {
		return !slices.ContainsFunc(d.state.Cursors(g.ID), func(c *metaapi.Cursor) bool { return c.Topic == topic.ID })
	})
	queues := slices.DeleteFunc(d.state.Queues(), func(q *metaapi.Queue) bool { return q.Topic != topic.ID })
	for id := from; id < topic.Partitions; id++ {
		key := meta.PartitionKey{Topic: topic.ID, Partition: id}
		p := d.state.Partition(key)
		if p == nil {
			p = &metaapi.Partition{Topic: topic.ID, ID: id, Layout: topic.Layout, StartOffset: start, NextOffset: first}
			d.change(metaapi.Change{Partition: p})
			for _, q := range queues {
				d.beginQueue(q.ID, id, start)
			}
		} else if p.StartOffset < p.NextOffset {
			// It had not gone, so groups have been given it.
			continue
		}
		offset := min(p.StartOffset, p.NextOffset)
		for _, g := range readers {
			if d.state.Cursor(g.ID, key) == nil {
				cursor := &metaapi.Cursor{Group: g.ID, Topic: topic.ID, Partition: id, Offset: offset}
				d.change(metaapi.Change{Cursor: cursor})
			}
		}
	}
}

func (d *decision) makeCut(c *metaapi.MakeCut) refusal {
	p, refusal := d.claimed(c.Claim)
	if refusal != nil || p.Layout >= c.Layout {
		return refusal
	}
	if layout := d.state.Topic(p.Topic).Layout; c.Layout != layout {
		return invalid("the topic has layout %d, not %d", layout, c.Layout)
	}
	for _, l := range d.state.Chain(meta.KeyOf(p)) {
		if l.State != metaapi.LedgerState_CLOSED {
			return invalid("ledger %d may yet take batches of the old layout", l.ID)
		}
	}
	// An earlier cut at the same offset holds readers back at least as far.
	if p.Layout = c.Layout; len(p.Cuts) == 0 || p.Cuts[len(p.Cuts)-1].Offset < p.NextOffset {
		p.Cuts = append(slices.Clip(p.Cuts), &metaapi.Cut{Layout: c.Layout, Offset: p.NextOffset})
	}
	dropCuts(p)
	d.putPartition(p)
	return nil
}

// dropCuts forgets the cuts that no reader can still be behind.
func dropCuts(p *metaapi.Partition) {
	for len(p.Cuts) > 0 && p.Cuts[0].Offset <= p.StartOffset {
		p.Cuts = p.Cuts[1:]
	}
}
