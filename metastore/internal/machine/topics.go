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
	topic.ID, topic.Layout, topic.Width = d.draw(), firstLayout, topic.Partitions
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
	case !t.Buffered && (t.SyncCount != 0 || t.SyncBytes != 0 || t.SyncIntervalMs != 0):
		return invalid("only a buffered topic has a sync count, size or interval")
	case t.Buffered && (t.SyncCount < 0 || t.SyncBytes < 0 || t.SyncIntervalMs < 1 || t.SyncIntervalMs > limits.SyncInterval.Milliseconds()):
		return invalid("a buffered topic cannot be synced after %d messages, %d bytes or %d ms", t.SyncCount, t.SyncBytes, t.SyncIntervalMs)
	}
	return nil
}

// checkReplicas counts bookies that are down, since they may come back.
func (d *decision) checkReplicas(t *metaapi.Topic) refusal {
	bookies := d.state.Nodes(metaapi.Role_BOOKIE)
	all, staying := len(bookies), len(slices.DeleteFunc(bookies, (*metaapi.Node).GetDraining))
	if staying >= int(t.Replicas) {
		return nil
	}
	aside := ""
	if staying < all {
		aside = fmt.Sprintf(", apart from %d being drained", all-staying)
	}
	return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "topic %q needs a bookie for each of its replicas (%d), and the cluster has %d%s",
		t.Name, t.Replicas, staying, aside)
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
	if topic.Buffered = *cmp.Or(c.Buffered, &topic.Buffered); !topic.Buffered {
		topic.SyncCount, topic.SyncBytes, topic.SyncIntervalMs = 0, 0, 0
	}
	topic.SyncCount = *cmp.Or(c.SyncCount, &topic.SyncCount)
	topic.SyncBytes = *cmp.Or(c.SyncBytes, &topic.SyncBytes)
	topic.SyncIntervalMs = *cmp.Or(c.SyncIntervalMs, &topic.SyncIntervalMs)
	if refusal := checkTopic(&topic); refusal != nil {
		return refusal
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
	for _, q := range d.state.Queues() {
		if q.DeadLetter == id {
			return invalid("topic %q takes the dead letters of queue %q; delete that first", topic.Name, q.Name)
		} else if q.Topic == id {
			d.deleteQueue(q.ID)
		}
	}
	var ledgers []*metaapi.Ledger
	for p := range topic.Width {
		ledgers = append(ledgers, d.state.Chain(meta.PartitionKey{Topic: id, Partition: p})...)
	}
	d.removeLedgers(ledgers)
	d.change(metaapi.Change{RemovedTopic: &id})
	return nil
}

func (d *decision) assign(c *metaapi.Assign) refusal {
	p, refusal := d.claimed(c.Claim)
	if refusal != nil {
		return refusal
	}
	owner := ""
	if TakesPartitions(d.state.Node(c.Owner)) {
		owner = c.Owner
	}
	d.startEpoch(*p, owner)
	return nil
}

// TakesPartitions reports whether a node, which may be nil, is a broker that may be given partitions.
func TakesPartitions(n *metaapi.Node) bool {
	return n != nil && n.Role == metaapi.Role_BROKER && n.Live && !n.Leaving && !n.Draining
}

func (d *decision) move(c *metaapi.Move) refusal {
	p, refusal := d.claimed(c.Claim)
	if refusal != nil {
		return refusal
	}
	switch n := d.state.Node(c.NextOwner); {
	case n == nil || n.Role != metaapi.Role_BROKER:
		return invalid("%q is not a broker", c.NextOwner)
	case !TakesPartitions(n):
		return invalid("the broker at %s %s, so it takes no partitions", n.Address, hindrance(n))
	case p.Owner == "":
		d.startEpoch(*p, c.NextOwner)
	case p.Owner != c.NextOwner || p.NextOwner != "":
		// An owner that has seen an heir has already stopped, so even to stay it must be named.
		p.NextOwner = c.NextOwner
		d.putPartition(p)
	}
	return nil
}

// startEpoch ends every claim to a partition. The old owner may have written
// more than anyone knows, so its ledgers must be recovered.
func (d *decision) startEpoch(p metaapi.Partition, owner string) {
	p.Owner, p.NextOwner, p.Epoch = owner, "", d.draw()
	d.putPartition(&p)
	for _, l := range d.state.Chain(meta.KeyOf(&p)) {
		if l.State == metaapi.LedgerState_OPEN {
			recovering := *l
			recovering.State = metaapi.LedgerState_RECOVERING
			d.change(metaapi.Change{Ledger: &recovering})
		}
	}
}
