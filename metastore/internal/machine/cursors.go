package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// cursor returns a copy of a cursor, or a new one, or nil if there is no such partition.
func (d *decision) cursor(group int64, key meta.PartitionKey) *metaapi.Cursor {
	if c := d.state.Cursor(group, key); c != nil {
		return new(*c)
	}
	p := d.state.Partition(key)
	if p == nil {
		return nil
	}
	return &metaapi.Cursor{Group: group, Topic: key.Topic, Partition: key.Partition, Offset: -1, Origin: new(p.StartOffset)}
}

func (d *decision) putCursor(c *metaapi.Cursor) {
	if !c.Equals(d.state.Cursor(c.Group, meta.CursorKey(c))) {
		d.change(metaapi.Change{Cursor: c})
	}
}

// grant gives a partition to a member, or to nobody. Every earlier grant ends.
func (d *decision) grant(c *metaapi.Cursor, member string) {
	if c.Holder, c.Grant = member, 0; member != "" {
		c.Grant = d.draw()
	}
}

func staleGrant(partition int32) refusal {
	return refuse(metaapi.Code_STALE_GRANT, "the member no longer holds partition %d under that grant", partition)
}

func (d *decision) commit(c *metaapi.Commit) refusal {
	old := d.state.Cursor(c.Group, meta.PartitionKey{Topic: c.Topic, Partition: c.Partition})
	switch {
	case old == nil || c.Grant == 0:
		return staleGrant(c.Partition)
	case c.Release && c.Grant == old.Released && c.Offset <= old.Offset:
		return nil
	case c.Grant != old.Grant: //mutant:grant
		return staleGrant(c.Partition)
	}
	cursor := *old
	if c.Offset > cursor.Offset {
		cursor.Skipped += meta.CountSkipped(old, d.state.Partition(meta.CursorKey(old)).StartOffset, c.Offset, c.Lost)
		cursor.Offset, cursor.Time = c.Offset, c.Time
	}
	if c.Release {
		cursor.Released = c.Grant //mutant:release
		d.grant(&cursor, cursor.Planned)
	}
	d.putCursor(&cursor)
	return nil
}

func (d *decision) seek(c *metaapi.Seek) refusal {
	g, refusal := d.groupOf(c.Group, c.GroupName)
	if refusal != nil {
		return refusal
	}
	for _, move := range c.Moves {
		cursor := d.cursor(g.ID, meta.PartitionKey{Topic: c.Topic, Partition: move.Partition})
		switch {
		case cursor == nil || move.Offset < 0:
			return invalid("cannot seek to offset %d of partition %d of topic %d", move.Offset, move.Partition, c.Topic)
		case cursor.LastSeek > c.After, move.Initial && (cursor.Offset >= 0 || cursor.Holder != ""):
			continue
		case move.Grant != 0 && move.Grant != cursor.Grant:
			return staleGrant(move.Partition)
		}
		cursor.Offset, cursor.LastSeek, cursor.Skipped = move.Offset, d.draw(), 0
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
			return refuse(metaapi.Code_GROUP_IN_USE, "member %s of group %q subscribes to %s; stop it first", m.ID, g.Name, topic.Name)
		}
	}
	if slices.ContainsFunc(d.state.Cursors(g.ID), func(cursor *metaapi.Cursor) bool { return cursor.Topic == topic.ID }) {
		d.change(metaapi.Change{RemovedCursors: c})
	}
	return nil
}
