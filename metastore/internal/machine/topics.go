package machine

import (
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
		if existing.Token != given.Token {
			return refuse(metaapi.Code_TOPIC_EXISTS, "topic %q already exists", given.Name)
		}
		d.result = existing.ID
		return nil
	}
	if bookies := len(d.state.Nodes(metaapi.Role_BOOKIE)); bookies < int(given.Replicas) {
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "topic %q needs a bookie for each of its replicas (%d), and the cluster has %d",
			given.Name, given.Replicas, bookies)
	}

	topic := *given
	topic.ID, topic.Layout = d.draw(), firstLayout
	d.change(metaapi.Change{Topic: &topic})
	for id := range topic.Partitions {
		d.change(metaapi.Change{Partition: &metaapi.Partition{Topic: topic.ID, ID: id}})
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
	case t.MaxMessageBytes < 0 || t.MaxMessageBytes > limits.MessageBytes:
		return invalid("a topic's largest message is at most %d bytes, not %d", limits.MessageBytes, t.MaxMessageBytes)
	}
	return nil
}

func (d *decision) deleteTopic(id int64) {
	topic := d.state.Topic(id)
	if topic == nil {
		return
	}
	var ledgers []*metaapi.Ledger
	for p := range topic.Partitions {
		ledgers = append(ledgers, d.state.Chain(meta.PartitionKey{Topic: id, Partition: p})...)
	}
	d.removeLedgers(ledgers)
	d.change(metaapi.Change{RemovedTopic: &id})
}

func (d *decision) assign(c *metaapi.Assign) refusal {
	p, refusal := d.claimed(c.Claim)
	if refusal != nil {
		return refusal
	}
	owner := ""
	if n := d.state.Node(c.Owner); n != nil && n.Role == metaapi.Role_BROKER && n.Live && !n.Leaving {
		owner = n.ID
	}
	d.startEpoch(*p, owner)
	return nil
}

// startEpoch ends every claim to a partition. The old owner may have written
// more than anyone knows, so its ledgers must be recovered.
func (d *decision) startEpoch(p metaapi.Partition, owner string) {
	p.Owner, p.Heir, p.Epoch = owner, "", d.draw()
	d.putPartition(&p)
	for _, l := range d.state.Chain(meta.KeyOf(&p)) {
		if l.State == metaapi.LedgerState_OPEN {
			recovering := *l
			recovering.State = metaapi.LedgerState_RECOVERING
			d.change(metaapi.Change{Ledger: &recovering})
		}
	}
}
