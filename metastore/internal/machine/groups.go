package machine

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

func (d *decision) createGroup(name string) refusal {
	g, refusal := d.groupNamed(name)
	if refusal == nil {
		d.result = g.ID
	}
	return refusal
}

// groupNamed returns a copy of a group, which it makes if need be.
func (d *decision) groupNamed(name string) (*metaapi.Group, refusal) {
	if err := limits.CheckName("group", name); err != nil {
		return nil, invalid("%v", err)
	}
	g := d.state.GroupNamed(name)
	if g == nil {
		g = &metaapi.Group{ID: d.draw(), Name: name}
		d.change(metaapi.Change{Group: g})
	}
	return new(*g), nil
}

// groupOf returns a copy of the group that a command means, by its name if it gives one.
func (d *decision) groupOf(id int64, name string) (*metaapi.Group, refusal) {
	if name != "" {
		return d.groupNamed(name)
	}
	return d.group(id, nil)
}

func (d *decision) deleteGroup(id int64) refusal {
	switch g := d.state.Group(id); {
	case g == nil:
	case len(g.Members) > 0:
		return refuse(metaapi.Code_GROUP_IN_USE, "group %q has members, such as %s; stop them, and wait %v for any that did not leave to expire",
			g.Name, g.Members[0].ID, time.Duration(g.Members[0].SessionMs)*time.Millisecond)
	default:
		d.change(metaapi.Change{RemovedGroup: &id})
	}
	return nil
}

// group returns a copy of a group, if it is there and at the epoch, where one is given.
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
	if g.Coordinator, g.Epoch = "", d.draw(); TakesPartitions(d.state.Node(c.Coordinator)) {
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
	if m == nil || m.ID == "" {
		return invalid("a member needs an id")
	}
	old := meta.MemberOf(g, m.ID)
	switch {
	case m.Equals(old):
		return nil
	case old == nil && len(g.Members) >= limits.Members:
		return invalid("group %q is at the limit of %d members", g.Name, limits.Members)
	case old == nil:
		g.Members = append(slices.Clip(g.Members), m)
	default:
		g.Members = slices.Clone(g.Members)
		g.Members[slices.Index(g.Members, old)] = m
		d.evict(g, m.ID, m.Topics)
	}
	if old == nil || !slices.Equal(old.Topics, m.Topics) || old.Plans != m.Plans {
		g.Generation = d.draw()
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
	if m := meta.MemberOf(g, c.Member); m != nil && m.Incarnation == c.Incarnation {
		g.Members = slices.DeleteFunc(slices.Clone(g.Members), m.Equals)
		if len(g.Members) == 0 {
			g.LastTopics = m.Topics
		}
		g.Generation = d.draw()
		d.change(metaapi.Change{Group: g})
		d.evict(g, m.ID, nil)
	}
	return nil
}

// evict ends a member's grants, and takes it out of the plan for all but some topics.
func (d *decision) evict(g *metaapi.Group, member string, keep []int64) {
	for _, old := range d.state.Cursors(g.ID) {
		c := *old
		if c.Planned == member && !slices.Contains(keep, c.Topic) {
			c.Planned = ""
		}
		if c.Holder == member {
			d.grant(&c, c.Planned)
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
		// Its topic may have been deleted since.
		cursor := d.cursor(g.ID, meta.PartitionKey{Topic: share.Topic, Partition: share.Partition})
		if cursor == nil {
			continue
		}
		if m := meta.MemberOf(g, share.Member); share.Member != "" && (m == nil || !slices.Contains(m.Topics, share.Topic)) {
			return invalid("%q is not a member that subscribes to topic %d", share.Member, share.Topic)
		}
		if cursor.Planned = share.Member; cursor.Holder == "" {
			d.grant(cursor, share.Member)
		}
		d.putCursor(cursor)
	}
	g.Generation = d.draw()
	g.Planned = g.Generation
	d.change(metaapi.Change{Group: g})
	return nil
}
