package machine

// This file has the rules that are particular to Kafka's clients. Their groups are ordinary groups, whose members all
// have Kafka's fields. The coordinator rebalances such a group in its memory, and stores each generation that results.

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// kafkaID returns the id of the brokers that advertise an address to Kafka clients. If there are none, live or dead, it
// returns the lowest id that is free.
func (d *decision) kafkaID(address string) int32 {
	taken := make(map[int32]bool)
	for _, n := range d.state.Nodes(metaapi.Role_BROKER) {
		if n.KafkaAddress == address && n.KafkaID != 0 {
			return n.KafkaID
		}
		taken[n.KafkaID] = true
	}
	id := int32(1)
	for taken[id] {
		id++
	}
	return id
}

func errOtherProtocol(g *metaapi.Group, protocol string) refusal {
	return refuse(metaapi.Code_GROUP_IN_USE,
		"group %q has members that are %s clients, such as %s; a group can change protocol only while it has none",
		g.Name, protocol, g.Members[0].ID)
}

func (d *decision) storeGeneration(c *metaapi.StoreGeneration) refusal {
	g, refusal := d.group(c.Group, &c.Epoch)
	switch {
	case refusal != nil:
		return refusal
	case g.Generation != c.After:
		return refuse(metaapi.Code_STALE_EPOCH, "group %q has changed since the generation was made", g.Name)
	case len(g.Members) > 0 && !meta.HasKafkaMembers(g):
		return errOtherProtocol(g, "Quire")
	case c.Kafka == nil || len(c.Members) == 0 || len(c.Members) > limits.Members ||
		slices.ContainsFunc(c.Members, func(m *metaapi.GroupMember) bool { return m.Kafka == nil }):
		return invalid("a generation has 1 to %d members, each with Kafka's fields", limits.Members)
	}
	holders := make(map[meta.PartitionKey]string)
	for _, share := range c.Shares {
		holders[meta.PartitionKey{Topic: share.Topic, Partition: share.Partition}] = share.Member
	}
	d.setHolders(g.ID, holders)
	for _, share := range c.Shares {
		key := meta.PartitionKey{Topic: share.Topic, Partition: share.Partition}
		if cursor := d.cursor(g.ID, key); cursor != nil && d.state.Cursor(g.ID, key) == nil {
			cursor.Holder, cursor.PlannedMember = holders[key], holders[key]
			d.putCursor(cursor)
		}
	}
	g.Kafka, g.Members = c.Kafka, c.Members
	g.Generation = d.issue()
	g.Planned = g.Generation
	d.change(metaapi.Change{Group: g})
	return nil
}

// setHolders records who holds each of the cursors that a Kafka group has. That is only for display, since a commit is
// fenced by its generation.
func (d *decision) setHolders(group int64, holders map[meta.PartitionKey]string) {
	for _, old := range d.state.Cursors(group) {
		c := *old
		c.Holder = holders[meta.CursorKey(old)]
		c.PlannedMember = c.Holder
		d.putCursor(&c)
	}
}

// expelKafkaMembers empties a group, and replaces its coordinator with one that knows no members. They join again, and
// only then read the cursors, which is the one way that Kafka's protocol has to move a running consumer.
func (d *decision) expelKafkaMembers(g *metaapi.Group) {
	g.LastTopics, g.Members = meta.Subscriptions(g), nil
	g.Epoch, g.Generation = d.issue(), d.issue()
	d.change(metaapi.Change{Group: g})
	d.setHolders(g.ID, nil)
}

func (d *decision) commitOffsets(c *metaapi.CommitOffsets) refusal {
	g := d.state.GroupNamed(c.GroupName)
	if refusal := checkCommitter(g, c); refusal != nil { //mutant:kafka-generation
		return refusal
	}
	g, refusal := d.findOrCreateGroup(c.GroupName)
	if refusal != nil {
		return refusal
	}
	stamp := d.issue()
	for _, commit := range c.Offsets {
		if !d.setCursor(g.ID, commit, c.After, stamp, c.Time) {
			return refuse(metaapi.Code_STALE_EPOCH, "a later commit or seek has moved a cursor of group %q", g.Name)
		}
	}
	return nil
}

// setCursor applies one offset of a Kafka client. It reports false if the cursor has been set since the sequence was at
// after.
func (d *decision) setCursor(group int64, commit *metaapi.OffsetCommit, after, stamp, time int64) bool {
	key := meta.PartitionKey{Topic: commit.Topic, Partition: commit.Partition}
	cursor := d.cursor(group, key)
	switch {
	case cursor == nil:
		return true // The topic has just been deleted, and the cursor would have gone with it.
	case cursor.LastSeek > after:
		return false
	case 0 <= cursor.Offset && cursor.Offset < commit.Offset:
		cursor.Skipped += meta.CountSkipped(cursor, d.state.Partition(key).StartOffset, commit.Offset, commit.Lost)
	}
	cursor.Offset, cursor.Metadata = max(commit.Offset, -1), commit.Metadata
	cursor.Time, cursor.LastSeek = time, stamp
	d.putCursor(cursor)
	return true
}

// checkCommitter fences a commit. The group may be nil.
//
// A member's generation may be later than the stored one, if the rebalance that gave it has not finished. No partition
// has then changed hands yet, so the commit is safe.
func checkCommitter(g *metaapi.Group, c *metaapi.CommitOffsets) refusal {
	var members []*metaapi.GroupMember
	if g != nil && meta.HasKafkaMembers(g) {
		members = g.Members
	}
	i := slices.IndexFunc(members, func(m *metaapi.GroupMember) bool {
		return m.ID == c.Member || c.Instance != "" && m.Kafka.Instance == c.Instance
	})
	switch {
	case c.Generation < 0 && (g == nil || len(g.Members) == 0):
		return nil
	case i < 0:
		return refuse(metaapi.Code_UNKNOWN_MEMBER, "%q is not a member of group %q", c.Member, c.GroupName)
	case members[i].ID != c.Member:
		return refuse(metaapi.Code_FENCED_INSTANCE, "another process has joined as instance %q", c.Instance)
	case c.Generation < g.Kafka.Generation:
		return refuse(metaapi.Code_OLD_GENERATION, "group %q is at generation %d", g.Name, g.Kafka.Generation)
	}
	return nil
}
