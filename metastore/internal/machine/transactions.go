package machine

// This file has the rules of transactions. One command decides a transaction, moves its cursors and gives each of its
// participants the outcome. The partitions' owners then store markers, and remove the participants.
//
// A producer's epoch rises as each transaction ends, so a late command or batch names only the transaction that it was
// meant for. An older Kafka client keeps its epoch. Its transactions are told apart by number, and may not overlap in
// a partition.

import (
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// lastEpoch is the highest that a producer id is given. Kafka's clients take the one above it for an overflow.
const lastEpoch = math.MaxInt16 - 1

func (d *decision) initTransactor(c *metaapi.InitTransactor) refusal {
	if err := limits.CheckName("transactor", c.Name); err != nil {
		return invalid("%v", err)
	}
	old := d.state.Transactor(c.Name)
	switch {
	case old == nil:
		return d.createTransactor(c)
	case c.Resume != nil:
		return d.resumeTransactor(*old, c.Resume)
	case old.Nonce == c.Nonce:
		return nil
	case old.Taken > c.After:
		return refuse(metaapi.Code_STALE_EPOCH, "transactional id %q has been taken meanwhile", c.Name)
	}
	t, number := *old, d.issue()
	d.abortAndRenew(&t) //mutant:fence-transactor
	t.First, t.Nonce, t.TimeoutMs, t.Number, t.Taken = t.Current, c.Nonce, c.TimeoutMs, number, number
	d.change(metaapi.Change{Transactor: &t})
	return nil
}

func (d *decision) createTransactor(c *metaapi.InitTransactor) refusal {
	if d.state.Totals().Transactors >= d.capacity.Transactors {
		idle := d.state.LongestIdle()
		if idle == nil {
			return refuse(metaapi.Code_OVER_CAPACITY,
				"the cluster has its limit of %d open transactions", d.capacity.Transactors)
		}
		d.change(metaapi.Change{RemovedTransactor: &idle.Name})
	}
	t := &metaapi.Transactor{Name: c.Name, Nonce: c.Nonce, TimeoutMs: c.TimeoutMs, Number: d.issue()}
	t.Current, t.Taken = d.issueProducer(), t.Number
	// An earlier record of this id may have had commits, under lower producer ids.
	none := &metaapi.ProducerEpoch{Producer: t.Current.Producer, Epoch: -1}
	t.First, t.Ended, t.LastCommit = t.Current, none, none
	d.change(metaapi.Change{Transactor: t})
	return nil
}

func (d *decision) issueProducer() *metaapi.ProducerEpoch {
	d.issuedProducers++
	return &metaapi.ProducerEpoch{Producer: d.editCluster().Producers}
}

// resumeTransactor gives a Kafka client the epoch after its own. It has that already if this is a repeat, or if its
// transaction has timed out.
func (d *decision) resumeTransactor(t metaapi.Transactor, from *metaapi.ProducerEpoch) refusal {
	switch {
	case from.Equals(t.Current):
		d.abortAndRenew(&t)
		t.Ended, t.Committed = from, t.Committed && t.Ended.Equals(from)
		d.change(metaapi.Change{Transactor: &t})
	case !from.Equals(t.Ended) || isFenced(&t, from):
		return errFenced(&t)
	}
	return nil
}

func isFenced(t *metaapi.Transactor, writer *metaapi.ProducerEpoch) bool {
	return meta.CompareEpochs(writer, t.First) < 0
}

func errFenced(t *metaapi.Transactor) refusal {
	return refuse(metaapi.Code_PRODUCER_FENCED, "another producer has taken transactional id %q", t.Name)
}

// transactor returns a copy of the record that has given out an epoch.
func (d *decision) transactor(name string, writer *metaapi.ProducerEpoch) (*metaapi.Transactor, refusal) {
	t := d.state.Transactor(name)
	if t == nil || writer == nil || meta.CompareEpochs(writer, t.Current) > 0 {
		return nil, refuse(metaapi.Code_TRANSACTOR_NOT_FOUND, "transactional id %q is not known to have that producer", name)
	}
	return new(*t), nil
}

func (d *decision) addToTransaction(c *metaapi.AddToTransaction) refusal {
	t, refusal := d.transactor(c.Name, c.Writer)
	switch {
	case refusal != nil:
		return refusal
	case isFenced(t, c.Writer):
		return errFenced(t)
	case !c.Writer.Equals(t.Current):
		return refuse(metaapi.Code_TRANSACTION_ENDED, "that transaction of %q has timed out, or has been ended", t.Name)
	case !t.Open && c.OnlyIfOpen:
		return invalid("%q has no open transaction", t.Name)
	case !t.Open:
		t.Open, t.Number, t.Time = true, d.issue(), c.Time
	}
	for _, p := range c.Partitions {
		if refusal := d.addParticipant(t, meta.PartitionKey(*p)); refusal != nil {
			return refusal
		}
	}
	if c.Offsets != nil {
		if refusal := d.addPendingOffsets(t, c.Offsets); refusal != nil {
			return refusal
		}
	}
	if !t.Equals(d.state.Transactor(t.Name)) {
		d.change(metaapi.Change{Transactor: t})
	}
	d.result = t.Number
	return nil
}

func (d *decision) addParticipant(t *metaapi.Transactor, key meta.PartitionKey) refusal {
	topic := d.state.Topic(key.Topic)
	sameEpoch := func(p *metaapi.Participant) bool { return p.Writer.Equals(t.Current) }
	switch {
	case d.state.Participant(key, t.Number) != nil:
		return nil
	case topic == nil || key.Partition < 0 || key.Partition >= topic.Partitions:
		return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %d takes no writes", key.Partition, key.Topic)
	case topic.Buffered:
		return invalid("topic %q is buffered, and only a synced topic can be written in a transaction", topic.Name)
	case t.Ended.Equals(t.Current) && slices.ContainsFunc(d.state.Participants(key), sameEpoch): //mutant:marker-pending
		// An owner that has yet to hear of the last transaction's end would take this one's batches for that one's.
		return refuse(metaapi.Code_MARKER_PENDING,
			"partition %d of %s has yet to finish the last transaction of %q", key.Partition, topic.Name, t.Name)
	}
	d.change(metaapi.Change{Participant: &metaapi.Participant{
		Topic: key.Topic, Partition: key.Partition,
		Writer: t.Current, Transactor: t.Name, Number: t.Number, State: metaapi.TransactionState_OPEN,
	}})
	return nil
}

func (d *decision) addPendingOffsets(t *metaapi.Transactor, c *metaapi.CommitOffsets) refusal {
	// A client from before KIP-447 names no member. Only its transactional id fences it.
	if c.Generation >= 0 || c.Member != "" {
		if refusal := checkCommitter(d.state.GroupNamed(c.GroupName), c); refusal != nil {
			return refusal
		}
	}
	g, refusal := d.findOrCreateGroup(c.GroupName)
	if refusal != nil {
		return refusal
	}
	after, replaced := d.issue(), make(map[meta.PartitionKey]bool)
	var offsets []*metaapi.PendingOffset
	for _, commit := range c.Offsets {
		key := meta.PartitionKey{Topic: commit.Topic, Partition: commit.Partition}
		// The cursor is made now, so that the cluster's capacity never refuses a transaction's end.
		if cursor := d.cursor(g.ID, key); cursor != nil {
			d.putCursor(cursor)
			offsets, replaced[key] = append(offsets, &metaapi.PendingOffset{Group: g.ID, Commit: commit, After: after}), true
		}
	}
	for _, o := range t.Offsets {
		if o.Group != g.ID || !replaced[meta.PartitionKey{Topic: o.Commit.Topic, Partition: o.Commit.Partition}] {
			offsets = append(offsets, o)
		}
	}
	size := 0
	for _, o := range offsets {
		size += len(o.Commit.Metadata)
	}
	if len(offsets) > limits.TransactionCursors || size > limits.GroupBytes {
		return refuse(metaapi.Code_OVER_CAPACITY, "a transaction commits at most %d offsets, with %d MiB of metadata",
			limits.TransactionCursors, limits.GroupBytes>>20)
	}
	t.Offsets = offsets
	return nil
}

func (d *decision) endTransaction(c *metaapi.EndTransaction) refusal {
	t, refusal := d.transactor(c.Name, c.Writer)
	keepsEpoch := c.LatestNumber != nil
	switch {
	case refusal != nil:
		return refusal
	case !c.Writer.Equals(t.Current) || keepsEpoch && !t.Open: //mutant:late-end
		return d.recallOutcome(t, c.Writer, keepsEpoch)
	case keepsEpoch && t.Number > *c.LatestNumber: //mutant:late-kafka-end
		return refuse(metaapi.Code_LATER_TRANSACTION, "the open transaction of %q may not be the one that is meant", t.Name)
	}
	d.result = int64(d.decideTransaction(t, c.Commit && d.moveCursors(t, c)))
	if !keepsEpoch {
		d.renewEpoch(t)
	}
	d.change(metaapi.Change{Transactor: t})
	return nil
}

// recallOutcome gives as the result how the transaction of an epoch has ended. One that never began counts as aborted.
func (d *decision) recallOutcome(t *metaapi.Transactor, writer *metaapi.ProducerEpoch, keepsEpoch bool) refusal {
	sinceCommit := meta.CompareEpochs(writer, t.LastCommit)
	// If the client keeps its epoch, a transaction may have followed that epoch's commit, and been aborted.
	forgotten := sinceCommit < 0 || sinceCommit == 0 && keepsEpoch && !writer.Equals(t.Ended)
	if forgotten && isFenced(t, writer) {
		return errFenced(t) // A producer that heard only that its id is unknown would take it back.
	}
	if forgotten {
		return refuse(metaapi.Code_TRANSACTOR_NOT_FOUND,
			"a later transaction of %q has ended, so the outcome of that one is no longer known", t.Name)
	}
	d.result = int64(metaapi.TransactionState_ABORTED)
	if sinceCommit == 0 && (t.Committed || !writer.Equals(t.Ended)) {
		d.result = int64(metaapi.TransactionState_COMMITTED)
	}
	return nil
}

// moveCursors moves all of a transaction's cursors, or reports false and changes nothing.
func (d *decision) moveCursors(t *metaapi.Transactor, c *metaapi.EndTransaction) bool {
	// An older Kafka client names no member, so it may have added offsets while Quire clients read from those cursors.
	hasQuireMembers := func(o *metaapi.PendingOffset) bool {
		g := d.state.Group(o.Group)
		return g != nil && len(g.Members) > 0 && !meta.HasKafkaMembers(g)
	}
	isRefused := func(commit *metaapi.Commit) bool { return d.commit(commit) != nil } //mutant:transaction-cursors
	if slices.ContainsFunc(t.Offsets, hasQuireMembers) || slices.ContainsFunc(c.Cursors, isRefused) {
		d.changes = nil
		return false
	}
	for _, o := range t.Offsets {
		// As in Kafka, the offset that was sent last stands.
		if d.state.Group(o.Group) != nil {
			d.setCursor(o.Group, o.Commit, o.After, o.After, c.Time) //mutant:pending-offsets
		}
	}
	return true
}

// decideTransaction ends the transaction of the current epoch, which may have no participants.
func (d *decision) decideTransaction(t *metaapi.Transactor, commit bool) metaapi.TransactionState {
	state := metaapi.TransactionState_ABORTED
	if commit {
		state, t.LastCommit = metaapi.TransactionState_COMMITTED, t.Current
	}
	for _, p := range d.state.ParticipantsIn(t.Number) {
		// If the transaction never began, the number is still that of the one before it.
		if p.State == metaapi.TransactionState_OPEN {
			p = new(*p)
			p.State = state //mutant:participants-outcome
			d.change(metaapi.Change{Participant: p})
		}
	}
	t.Open, t.Offsets, t.Ended, t.Committed = false, nil, t.Current, commit
	return state
}

func (d *decision) renewEpoch(t *metaapi.Transactor) {
	if t.Current.Epoch == lastEpoch {
		t.Current = d.issueProducer()
	} else {
		t.Current = &metaapi.ProducerEpoch{Producer: t.Current.Producer, Epoch: t.Current.Epoch + 1}
	}
}

func (d *decision) abortAndRenew(t *metaapi.Transactor) {
	if t.Open {
		d.decideTransaction(t, false)
	}
	d.renewEpoch(t)
}

func (d *decision) expireTransaction(c *metaapi.ExpireTransaction) {
	if t := d.state.Transactor(c.Name); t != nil && t.Open && t.Number == c.Number {
		t = new(*t)
		d.abortAndRenew(t) //mutant:expire-transaction
		d.change(metaapi.Change{Transactor: t})
	}
}

// abortPendingOffsets aborts the open transactions that have a Kafka client's offsets for a group. A Quire member does
// not wait for those, so it would repeat their messages, and their commit would take its cursors back.
func (d *decision) abortPendingOffsets(group int64) {
	isOfGroup := func(o *metaapi.PendingOffset) bool { return o.Group == group }
	for t := range d.state.OpenTransactors() {
		if slices.ContainsFunc(t.Offsets, isOfGroup) {
			t = new(*t)
			d.abortAndRenew(t)
			d.change(metaapi.Change{Transactor: t})
		}
	}
}

func (d *decision) removeParticipants(p *metaapi.Partition, c *metaapi.RemoveParticipants) refusal {
	for _, number := range c.Numbers {
		if in := d.state.Participant(meta.KeyOf(p), number); in != nil && in.State != metaapi.TransactionState_OPEN {
			d.change(metaapi.Change{RemovedParticipant: in})
		}
	}
	return nil
}
