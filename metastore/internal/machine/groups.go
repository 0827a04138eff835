package machine

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

func (d *decision) createGroup(name string) refusal {
	g, refusal := d.findOrCreateGroup(name)
	if refusal == nil {
		d.result = g.ID
	}
	return refusal
}

// findOrCreateGroup returns a copy of the group with a name, and creates the group if it is missing.
func (d *decision) findOrCreateGroup(name string) (*metaapi.Group, refusal) {
	err := limits.CheckName("group", name)
	if d.state.Format() < 2 {
		err = cmp.Or(limits.CheckPlainName("group", name), err)
	}
	if err != nil {
		return nil, invalid("%v", err)
	}
	g := d.state.GroupNamed(name)
	if g == nil {
		g = &metaapi.Group{ID: d.issue(), Name: name}
		d.change(metaapi.Change{Group: g})
	}
	return new(*g), nil
}

// groupOf returns a copy of a command's group. If the command gives a name, a missing group is created.
func (d *decision) groupOf(id int64, name string) (*metaapi.Group, refusal) {
	if name != "" {
		return d.findOrCreateGroup(name)
	}
	return d.group(id, nil)
}

func (d *decision) deleteGroup(id int64) refusal {
	switch g := d.state.Group(id); {
	case g == nil:
	case len(g.Members) > 0:
		return refuse(metaapi.Code_GROUP_IN_USE,
			"group %q has members, such as %s; stop them, and wait %v for any that did not leave to expire",
			g.Name, g.Members[0].ID, time.Duration(g.Members[0].SessionMs)*time.Millisecond)
	default:
		d.change(metaapi.Change{RemovedGroup: &id})
	}
	return nil
}

// group returns a copy of a group, or refuses if the group is missing. It also checks the epoch, if one is given.
func (d *decision) group(id int64, epoch *int64) (*metaapi.Group, refusal) {
	switch g := d.state.Group(id); {
	case g == nil:
		return nil, refuse(metaapi.Code_STALE_EPOCH, "the group has been deleted")
	case epoch != nil && *epoch != g.Epoch:
		return nil, refuse(metaapi.Code_STALE_EPOCH, "group %q has another coordinator", g.Name)
	default:
		return new(*g), nil
	}
}

func (d *decision) assignGroup(c *metaapi.AssignGroup) refusal {
	g, refusal := d.group(c.Group, &c.Epoch)
	if refusal != nil {
		return refusal
	}
	g.Epoch = d.issue()
	g.Coordinator = ""
	if meta.TakesPartitions(d.state.Node(c.Coordinator)) {
		g.Coordinator = c.Coordinator
	}
	d.change(metaapi.Change{Group: g})
	return nil
}

func (d *decision) join(c *metaapi.Join) refusal {
	g, refusal := d.groupOf(c.Group, c.GroupName)
	if refusal != nil {
		return refusal
	}
	m := c.Member
	if m == nil || m.ID == "" || m.Kafka != nil {
		return invalid("a member needs an id, and cannot be a Kafka client")
	}
	old := meta.MemberOf(g, m.ID)
	switch {
	case meta.HasKafkaMembers(g):
		return errOtherProtocol(g, "Kafka")
	case m.Equals(old):
		return nil
	case old == nil && len(g.Members) >= limits.Members:
		return invalid("group %q is at the limit of %d members", g.Name, limits.Members)
	case old == nil && len(g.Members) > 0 && d.state.Format() >= 2:
		d.change(metaapi.Change{MemberChange: &metaapi.MemberChange{Group: g.ID, Generation: d.issue(), Joined: m}})
		return nil
	case old == nil:
		d.abortPendingOffsets(g.ID)
		g.Members = append(slices.Clip(g.Members), m)
	default:
		g.Members = slices.Clone(g.Members)
		g.Members[slices.Index(g.Members, old)] = m
		d.revokeGrants(g, m.ID, m.Topics)
	}
	if old == nil || !slices.Equal(old.Topics, m.Topics) || old.Plans != m.Plans {
		g.Generation = d.issue()
	}
	d.change(metaapi.Change{Group: g})
	return nil
}

func (d *decision) leave(c *metaapi.Leave) refusal {
	if d.state.Group(c.Group) == nil {
		return nil
	}
	g, refusal := d.group(c.Group, c.Epoch)
	if refusal != nil {
		return refusal
	}
	m := meta.MemberOf(g, c.Member)
	if m == nil || m.Incarnation != c.Incarnation {
		return nil
	}
	g.Generation = d.issue()
	if len(g.Members) > 1 && d.state.Format() >= 2 {
		d.change(metaapi.Change{MemberChange: &metaapi.MemberChange{Group: g.ID, Generation: g.Generation, Left: &m.ID}})
	} else {
		g.Members = slices.DeleteFunc(slices.Clone(g.Members), m.Equals)
		if len(g.Members) == 0 {
			g.LastTopics = m.Topics
		}
		d.change(metaapi.Change{Group: g})
	}
	d.revokeGrants(g, m.ID, nil)
	return nil
}

// revokeGrants ends a member's grants, and takes it out of the plan for all topics but those to keep.
func (d *decision) revokeGrants(g *metaapi.Group, member string, keep []int64) {
	for _, old := range d.state.Cursors(g.ID) {
		c := *old
		if c.PlannedMember == member && !slices.Contains(keep, c.Topic) {
			c.PlannedMember = ""
		}
		if c.Holder == member {
			d.grant(&c, c.PlannedMember)
		}
		d.putCursor(&c)
	}
}

func (d *decision) plan(c *metaapi.Plan) refusal {
	g, refusal := d.group(c.Group, &c.Epoch)
	if refusal != nil {
		return refusal
	}
	if g.Generation != c.Generation {
		return refuse(metaapi.Code_STALE_EPOCH, "group %q has changed since the plan was made", g.Name)
	}
	for _, share := range c.Shares {
		// The topic may have been deleted since the plan was made.
		cursor := d.cursor(g.ID, meta.PartitionKey{Topic: share.Topic, Partition: share.Partition})
		if cursor == nil {
			continue
		}
		m := meta.MemberOf(g, share.Member)
		if share.Member != "" && (m == nil || !slices.Contains(m.Topics, share.Topic)) {
			return invalid("%q is not a member that subscribes to topic %d", share.Member, share.Topic)
		}
		cursor.PlannedMember = share.Member
		if cursor.Holder == "" {
			d.grant(cursor, share.Member)
		}
		d.putCursor(cursor)
	}
	g.Generation = d.issue()
	g.Planned = g.Generation
	d.change(metaapi.Change{Group: g})
	return nil
}

// cursor returns a copy of a cursor, or a new one, or nil if there is no such partition.
func (d *decision) cursor(group int64, key meta.PartitionKey) *metaapi.Cursor {
	if c := d.state.Cursor(group, key); c != nil {
		return new(*c)
	}
	p := d.state.Partition(key)
	if p == nil {
		return nil
	}
	return &metaapi.Cursor{Group: group, Topic: p.Topic, Partition: p.ID, Offset: -1, Origin: new(p.StartOffset)}
}

func (d *decision) putCursor(c *metaapi.Cursor) {
	if !c.Equals(d.state.Cursor(c.Group, meta.CursorKey(c))) {
		d.change(metaapi.Change{Cursor: c})
	}
}

// grant gives a partition to a member, or to nobody. Every earlier grant ends.
func (d *decision) grant(c *metaapi.Cursor, member string) {
	c.Holder, c.Grant = member, 0
	if member != "" {
		c.Grant = d.issue()
	}
}

func staleGrant(partition int32) refusal {
	return refuse(metaapi.Code_STALE_GRANT, "the member no longer holds partition %d under that grant", partition)
}

// commit moves a group's cursor forward. A repeat of a commit that released the partition succeeds, though its grant
// has ended.
func (d *decision) commit(c *metaapi.Commit) refusal {
	old := d.state.Cursor(c.Group, meta.PartitionKey{Topic: c.Topic, Partition: c.Partition})
	switch {
	case old == nil || c.Grant == 0:
		return staleGrant(c.Partition)
	case c.Release && c.Grant == old.ReleasedGrant && c.Offset <= old.Offset:
		return nil
	case c.Grant != old.Grant: //mutant:grant
		return staleGrant(c.Partition)
	}
	cursor := *old
	if c.Offset > cursor.Offset {
		cursor.Skipped += meta.CountSkipped(old, d.state.Partition(meta.CursorKey(old)).StartOffset, c.Offset, c.Lost)
		cursor.Offset, cursor.Time, cursor.Metadata = c.Offset, c.Time, ""
	}
	if c.Release {
		cursor.ReleasedGrant = c.Grant //mutant:release
		d.grant(&cursor, cursor.PlannedMember)
	}
	d.putCursor(&cursor)
	return nil
}

func (d *decision) seek(c *metaapi.Seek) refusal {
	g, refusal := d.groupOf(c.Group, c.GroupName)
	if refusal != nil {
		return refusal
	}
	expel := meta.HasKafkaMembers(g)
	if expel && slices.ContainsFunc(c.Moves, func(m *metaapi.CursorMove) bool { return m.Initial || m.Grant != 0 }) {
		return errOtherProtocol(g, "Kafka") // The seek is that of a Quire client, which means to be a member.
	}
	if expel {
		d.expelKafkaMembers(g)
	}
	for _, move := range c.Moves {
		cursor := d.cursor(g.ID, meta.PartitionKey{Topic: c.Topic, Partition: move.Partition})
		switch {
		case cursor == nil || move.Offset < 0:
			return invalid("cannot seek to offset %d of partition %d of topic %d", move.Offset, move.Partition, c.Topic)
		case cursor.LastSeek > c.After:
			continue // A later seek has moved the cursor, or this seek is a repeat.
		case move.Initial && (cursor.Offset >= 0 || cursor.Holder != ""):
			continue // An initial offset is only for a cursor that has no offset and no holder.
		case move.Grant != 0 && move.Grant != cursor.Grant:
			return staleGrant(move.Partition)
		}
		cursor.Offset, cursor.Skipped, cursor.Metadata = move.Offset, 0, ""
		cursor.LastSeek = d.issue()
		if expel {
			cursor.Holder, cursor.PlannedMember = "", ""
		}
		d.grant(cursor, cursor.Holder)
		d.putCursor(cursor)
	}
	return nil
}

func (d *decision) deleteCursors(c *metaapi.TopicCursors) refusal {
	g, topic := d.state.Group(c.Group), d.state.Topic(c.Topic)
	if g == nil || topic == nil {
		return nil
	}
	for _, m := range g.Members {
		if slices.Contains(m.Topics, topic.ID) {
			return refuse(metaapi.Code_GROUP_IN_USE, "member %s of group %q subscribes to %s; stop it first",
				m.ID, g.Name, topic.Name)
		}
	}
	if d.state.HasCursors(g.ID, c.Topic) {
		d.change(metaapi.Change{RemovedCursors: c})
	}
	return nil
}
