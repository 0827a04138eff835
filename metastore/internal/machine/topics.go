package machine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const firstLayout = 1

func (d *decision) createTopic(given *metaapi.Topic) refusal {
	if refusal := checkTopic(given); refusal != nil {
		return refusal
	}
	if existing := d.state.TopicNamed(given.Name); existing != nil {
		if existing.Nonce != given.Nonce {
			return refuse(metaapi.Code_TOPIC_EXISTS, "topic %q already exists", given.Name)
		}
		d.result = existing.ID
		return nil
	}
	if refusal := d.checkReplicas(given); refusal != nil {
		return refusal
	}

	topic := *given
	topic.ID = d.issue()
	topic.Layout = firstLayout
	topic.Width = topic.Partitions
	d.change(metaapi.Change{Topic: &topic})
	for id := range topic.Partitions {
		d.change(metaapi.Change{Partition: &metaapi.Partition{Topic: topic.ID, ID: id, Layout: firstLayout}})
	}
	d.result = topic.ID
	return nil
}

func checkTopic(t *metaapi.Topic) refusal {
	if t == nil {
		return invalid("the command has no topic")
	}
	if err := limits.CheckName("topic", t.Name); err != nil {
		return invalid("%v", err)
	}
	switch {
	case t.Partitions < 1 || t.Partitions > limits.Partitions:
		return invalid("a topic has from 1 to %d partitions, not %d", limits.Partitions, t.Partitions)
	case t.Replicas < 1 || t.Replicas > limits.Replicas:
		return invalid("a topic has from 1 to %d replicas, not %d", limits.Replicas, t.Replicas)
	case t.Quorum < 1 || t.Quorum > t.Replicas:
		return invalid("a topic's quorum is from 1 to its replicas (%d), not %d", t.Replicas, t.Quorum)
	case t.MaxMessageBytes < 0 || t.MaxMessageBytes > limits.MessageBytes+limits.DeadLetterBytes:
		return invalid("a topic's largest message is at most %d bytes, not %d", limits.MessageBytes, t.MaxMessageBytes)
	case t.RetentionMs < 0 || t.RetentionBytes < 0:
		return invalid("a topic's retention cannot be negative")
	case t.CompactIntervalMs < 0 || t.TombstoneRetentionMs < 0 ||
		t.Compact != (t.CompactIntervalMs > 0) || t.Compact && t.TombstoneRetentionMs == 0:
		return invalid("a compacted topic needs an interval and a tombstone retention, and no other has an interval")
	case !t.Buffered && (t.SyncCount != 0 || t.SyncBytes != 0 || t.SyncIntervalMs != 0):
		return invalid("only a buffered topic has a sync count, size or interval")
	case t.Buffered && (t.SyncCount < 0 || t.SyncBytes < 0 ||
		t.SyncIntervalMs < 1 || t.SyncIntervalMs > limits.SyncInterval.Milliseconds()):
		return invalid("a buffered topic cannot be synced after %d messages, %d bytes or %d ms",
			t.SyncCount, t.SyncBytes, t.SyncIntervalMs)
	}
	return nil
}

// checkReplicas counts bookies that are down, since they may come back.
func (d *decision) checkReplicas(t *metaapi.Topic) refusal {
	bookies := d.state.Nodes(metaapi.Role_BOOKIE)
	all := len(bookies)
	staying := len(slices.DeleteFunc(bookies, (*metaapi.Node).GetDraining))
	if staying >= int(t.Replicas) {
		return nil
	}
	aside := ""
	if staying < all {
		aside = fmt.Sprintf(", apart from %d being drained", all-staying)
	}
	return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES,
		"topic %q needs a bookie for each of its replicas (%d), and the cluster has %d%s", t.Name, t.Replicas, staying, aside)
}

func (d *decision) alterTopic(c *metaapi.AlterTopic) refusal {
	old := d.state.Topic(c.Topic)
	if old == nil {
		return refuse(metaapi.Code_STALE_EPOCH, "topic %d does not exist", c.Topic)
	}
	topic := *old
	if c.Replicas != nil && *c.Replicas != old.Replicas {
		topic.Replicas, topic.Quorum = *c.Replicas, *c.Replicas/2+1
	}
	topic.Quorum = *cmp.Or(c.Quorum, &topic.Quorum)
	topic.MaxMessageBytes = *cmp.Or(c.MaxMessageBytes, &topic.MaxMessageBytes)
	topic.RetentionMs = *cmp.Or(c.RetentionMs, &topic.RetentionMs)
	topic.RetentionBytes = *cmp.Or(c.RetentionBytes, &topic.RetentionBytes)
	topic.Buffered = *cmp.Or(c.Buffered, &topic.Buffered)
	topic.UsedByKafka = *cmp.Or(c.UsedByKafka, &topic.UsedByKafka)
	if !topic.Buffered {
		topic.SyncCount, topic.SyncBytes, topic.SyncIntervalMs = 0, 0, 0
	}
	topic.SyncCount = *cmp.Or(c.SyncCount, &topic.SyncCount)
	topic.SyncBytes = *cmp.Or(c.SyncBytes, &topic.SyncBytes)
	topic.SyncIntervalMs = *cmp.Or(c.SyncIntervalMs, &topic.SyncIntervalMs)
	topic.Compact = *cmp.Or(c.Compact, &topic.Compact)
	if !topic.Compact {
		topic.CompactIntervalMs = 0
	}
	topic.CompactIntervalMs = *cmp.Or(c.CompactIntervalMs, &topic.CompactIntervalMs)
	topic.TombstoneRetentionMs = *cmp.Or(c.TombstoneRetentionMs, &topic.TombstoneRetentionMs)
	if refusal := checkTopic(&topic); refusal != nil {
		return refusal
	}
	if topic.Compact && !old.Compact {
		if refusal := d.checkCompactable(old); refusal != nil {
			return refusal
		}
	}
	if topic.MaxMessageBytes < old.MaxMessageBytes && d.takesDeadLetters(topic.ID) {
		return invalid("topic %q takes a queue's dead letters, so its largest message size cannot be lowered", topic.Name)
	}
	// A topic that is short of bookies may still have its other settings changed.
	if topic.Replicas != old.Replicas {
		if refusal := d.checkReplicas(&topic); refusal != nil {
			return refusal
		}
	}
	if !topic.Equals(old) {
		d.change(metaapi.Change{Topic: &topic})
	}
	return nil
}

func (d *decision) deleteTopic(id int64) refusal {
	topic := d.state.Topic(id)
	if topic == nil {
		return nil
	}
	for _, q := range d.state.QueuesOf(id) {
		if q.DeadLetter == id {
			return invalid("topic %q takes the dead letters of queue %q; delete that first", topic.Name, q.Name)
		}
		d.deleteQueue(q.ID)
	}
	var ledgers []*metaapi.Ledger
	for p := range topic.Width {
		ledgers = append(ledgers, d.state.LedgersOf(meta.PartitionKey{Topic: id, Partition: p})...)
	}
	d.removeLedgers(ledgers)
	d.change(metaapi.Change{RemovedTopic: &id})
	return nil
}

func (d *decision) resize(c *metaapi.Resize) refusal {
	old := d.state.Topic(c.Topic)
	switch {
	case old == nil:
		return refuse(metaapi.Code_STALE_EPOCH, "topic %d does not exist", c.Topic)
	case old.Partitions == c.Partitions:
		return nil
	case old.Compact:
		return invalid("topic %q is compacted, and a resize would leave keys' old values in their old partitions", old.Name)
	case old.Layout != c.Layout:
		return refuse(metaapi.Code_STALE_EPOCH, "topic %q has been resized meanwhile", old.Name)
	}
	topic := *old
	topic.Partitions, topic.Width = c.Partitions, max(old.Width, c.Partitions)
	topic.Layout = d.nextLayout(old)
	if refusal := checkTopic(&topic); refusal != nil {
		return refusal
	}
	for id := range old.Width {
		if d.state.Partition(meta.PartitionKey{Topic: old.ID, Partition: id}).Layout != old.Layout {
			return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %q has yet to finish the last resize", id, old.Name)
		}
	}
	for id := topic.Partitions; id < old.Partitions; id++ {
		// A removed partition has no ledger to write a marker to.
		if in := d.state.Participants(meta.PartitionKey{Topic: old.ID, Partition: id}); len(in) > 0 {
			return invalid("partition %d of topic %q is in a transaction of %q; stop that producer, or try again",
				id, old.Name, in[0].Transactor)
		}
	}
	d.change(metaapi.Change{Topic: &topic})
	d.addPartitions(&topic, old.Partitions)
	return nil
}

// layoutEraShift is the position of the era in a layout. Every era fits in the bits above it.
const layoutEraShift = 31 - (63 - meta.EraShift)

// nextLayout returns a layout that the topic has never had. A restore may have undone resizes, and a producer that
// still routes by one of those must be refused.
func (d *decision) nextLayout(topic *metaapi.Topic) int32 {
	era := meta.Era(d.state.Cluster().Sequence)
	if d.state.Format() >= 2 && era > meta.Era(topic.ID) {
		return max(topic.Layout, int32(era<<layoutEraShift)) + 1
	}
	return topic.Layout + 1
}

// addPartitions adds a topic's partitions from the given id up, with a cursor in each for those that read the topic.
func (d *decision) addPartitions(topic *metaapi.Topic, from int32) {
	// A topic from a backup may once have had these partitions, in an earlier era. Their earlier offsets are then a gap,
	// so that no reader skips what they held without being told.
	var start, first int64
	if era := meta.Era(d.state.Cluster().Sequence); era > meta.Era(topic.ID) {
		first = era << meta.EraShift
	}
	if d.state.Format() < 2 {
		start = first
	}
	readers := slices.DeleteFunc(d.state.Groups(), func(g *metaapi.Group) bool {
		return !d.state.HasCursors(g.ID, topic.ID)
	})
	queues := slices.DeleteFunc(d.state.QueuesOf(topic.ID), func(q *metaapi.Queue) bool { return q.Topic != topic.ID })
	for id := from; id < topic.Partitions; id++ {
		key := meta.PartitionKey{Topic: topic.ID, Partition: id}
		p := d.state.Partition(key)
		if p == nil {
			p = &metaapi.Partition{Topic: topic.ID, ID: id, Layout: topic.Layout, StartOffset: start, NextOffset: first}
			d.change(metaapi.Change{Partition: p})
			for _, q := range queues {
				d.addQueueCursor(q.ID, id, start)
			}
		} else if p.StartOffset < p.NextOffset {
			// The partition still holds messages from before it was removed, so groups have been given it already.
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

func (d *decision) makeCut(p *metaapi.Partition, c *metaapi.MakeCut) refusal {
	if p.Layout >= c.Layout {
		return nil
	}
	if layout := d.state.Topic(p.Topic).Layout; c.Layout != layout {
		return invalid("the topic has layout %d, not %d", layout, c.Layout)
	}
	if unclosed := d.state.Unclosed(meta.KeyOf(p)); len(unclosed) > 0 {
		return invalid("ledger %d may yet take batches of the old layout", unclosed[0].ID)
	}
	p.Layout = c.Layout
	// An earlier cut at the same offset holds readers back at least as far.
	if len(p.Cuts) == 0 || p.Cuts[len(p.Cuts)-1].Offset < p.NextOffset {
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
