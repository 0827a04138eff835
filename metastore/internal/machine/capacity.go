package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// decideWithinCapacity is decide, but refuses a command that would take the cluster past its capacity. It refuses only
// what is new: whatever is running can always do what it needs, even in a cluster that is past its capacity already.
func (d *decision) decideWithinCapacity(c *metaapi.Command) refusal {
	if refusal := d.decide(c); refusal != nil || d.state.Format() < 2 || !mayAdd(c) {
		return refusal
	}
	added, totals, most := d.countAdded(c), d.state.Totals(), d.capacity
	switch {
	case added.Partitions > 0 && totals.Ledgers >= most.Ledgers:
		return refuse(metaapi.Code_OVER_CAPACITY,
			"the cluster takes no new partitions while it has its limit of %d ledgers; "+
				"delete a topic, or shorten a retention", most.Ledgers)
	case added.Partitions > 0 && totals.Partitions+added.Partitions > most.Partitions:
		return overCapacity("partitions", totals.Partitions, added.Partitions, most.Partitions, "a topic")
	case added.Groups > 0 && totals.Groups+added.Groups > most.Groups:
		return overCapacity("groups", totals.Groups, added.Groups, most.Groups, "a group")
	case added.Cursors == 0 || totals.Cursors+added.Cursors <= most.Cursors:
	case c.StoreGeneration != nil:
		// To refuse a Kafka group's generation would stop all its members. Commits that need cursors are refused instead.
		d.changes = slices.DeleteFunc(d.changes, d.addsGroupCursor)
	default:
		return overCapacity("cursors", totals.Cursors, added.Cursors, most.Cursors, "a group or a queue")
	}
	return nil
}

func overCapacity(what string, has, added, most int, deletable string) refusal {
	return refuse(metaapi.Code_OVER_CAPACITY,
		"the cluster has %d %s, and %d more would pass its limit of %d; delete %s that is no longer needed",
		has, what, added, most, deletable)
}

// mayAdd reports whether a command is one by which users add partitions, groups or cursors. A plan makes cursors too,
// but those were allowed for when the member joined.
func mayAdd(c *metaapi.Command) bool {
	return c.CreateTopic != nil || c.Resize != nil || c.CreateQueue != nil || c.CreateGroup != nil || c.Join != nil ||
		c.StoreGeneration != nil || c.CommitOffsets != nil || c.Seek != nil || c.AddToTransaction != nil
}

// countAdded counts the records that a command's changes add, and the cursors that a member who joins will need.
func (d *decision) countAdded(c *metaapi.Command) (added meta.Totals) {
	var group int64
	for _, change := range d.changes {
		switch {
		case change.Partition != nil && d.state.Partition(meta.KeyOf(change.Partition)) == nil:
			added.Partitions++
		case d.addsGroupCursor(change), change.QueueCursor != nil:
			added.Cursors++
		case change.MemberChange != nil:
			group = change.MemberChange.Group
		case change.Group != nil:
			if group = change.Group.ID; d.state.Group(group) == nil {
				added.Groups = 1
			}
		}
	}
	if c.Join != nil && group != 0 {
		for _, id := range c.Join.Member.Topics {
			if topic := d.state.Topic(id); topic != nil {
				added.Cursors += max(int(topic.Partitions)-d.state.CountCursors(group, id), 0)
			}
		}
	}
	return added
}

func (d *decision) addsGroupCursor(change *metaapi.Change) bool {
	return change.Cursor != nil && d.state.Cursor(change.Cursor.Group, meta.CursorKey(change.Cursor)) == nil
}
