package client

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Group is a set of consumers that share topics and cursors.
type Group struct {
	Name string
	// Members is how many it has.
	Members int
	// Topics holds those that it subscribes to or has cursors in.
	Topics []string
}

// A GroupMember is one consumer of a group.
type GroupMember struct {
	ID     string
	Topics []string
}

// A GroupDescription is a group's members and its progress.
type GroupDescription struct {
	Name string
	// Coordinator is a broker's address, and Leader a member's id. Each is empty while there is none.
	Coordinator, Leader string
	// Members is in order of id.
	Members    []GroupMember
	Partitions []GroupPartition
	// Protocol is what the members speak: "quire" or "kafka". It is empty while there are none.
	Protocol string
}

// A GroupPartition is a group's progress in one partition.
type GroupPartition struct {
	Topic     string
	Partition int
	// Member holds the partition; it is empty if none does.
	Member string
	// Committed is the next offset to process, or NoOffset. End is the next to be written.
	Committed, End int64
	// Lag is how many messages are not committed, and LagTime how long ago the first was stored. Both are negative if the
	// partition's owner did not answer.
	Lag     int64
	LagTime time.Duration
	// Note is empty, or says why the cursor is not advancing, or that the group has missed messages or soon will.
	Note string
	// Skipped is an upper bound on the messages that expired or were lost before the group read them. A seek sets it to 0.
	Skipped int64
	// Subscribed is false once the group's members no longer read the topic.
	Subscribed bool
}

// ListGroups returns every group, in order of name.
func (c *Client) ListGroups(ctx context.Context) ([]Group, error) {
	groups, err := list(ctx, c.conn, pagedClient.ListGroups)
	return xslices.Map(groups, groupFrom), err
}

// DescribeGroup returns a group's members, and its progress in each partition.
func (c *Client) DescribeGroup(ctx context.Context, group string) (description GroupDescription, err error) {
	if err := errs.CheckName("group", group); err != nil {
		return GroupDescription{}, err
	}
	err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) error {
		d, err := b.DescribeGroup(ctx, group, false)
		if err == nil {
			partitions := xslices.Map(d.Partitions, groupPartitionFrom)
			description = GroupDescription{d.Name, d.Coordinator, d.Leader, membersFrom(d.Members), partitions, d.Protocol}
		}
		return err
	})
	return description, err
}

// SeekGroup moves a group's cursors in the given partitions of a topic, or in all if none is given, and returns them.
// They move together, forwards or back, and the group is made if need be. Members that hold the partitions lose them,
// not cleanly, and gain them again at the new offsets. After ErrUnavailable or cancellation the cursors may or may not
// have moved.
func (c *Client) SeekGroup(ctx context.Context, group, topic string, to Position, partitions ...int) ([]Cursor, error) {
	if err := errs.CheckName("group", group); err != nil {
		return nil, err
	}
	route, err := c.conn.UpToDate().LookupTopic(ctx, topic, 0)
	if err != nil {
		return nil, err
	}
	if partitions, err = fetch.Choose(topic, partitions, len(route.Owners)); err != nil {
		return nil, err
	}
	bounds, err := fetch.Locate(ctx, c.conn, conn.TopicFrom(route.Topic), partitions, to.inner)
	if err != nil {
		return nil, err
	}
	var cursors []Cursor
	var moves []*brokerapi.CursorMove
	for i, s := range bounds {
		cursors = append(cursors, Cursor{topic, partitions[i], s.From})
		moves = append(moves, &brokerapi.CursorMove{Partition: int32(partitions[i]), Offset: s.From})
	}
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.SeekGroup(ctx, group, topic, route.Topic.ID, moves, call)
	})
	if err != nil {
		return nil, err
	}
	return cursors, nil
}

// DeleteGroup deletes a group and its cursors. It fails with ErrGroupInUse while the group has members, and with
// ErrGroupNotFound only if that is not because of its own retries. After ErrUnavailable or cancellation the group may
// or may not exist.
func (c *Client) DeleteGroup(ctx context.Context, group string) error {
	if err := errs.CheckName("group", group); err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.DeleteGroup(ctx, group, call)
	})
}

// DeleteCursors deletes a group's cursors in one topic, and leaves the rest of the group as it is. It fails with
// ErrGroupInUse while a member subscribes to the topic.
func (c *Client) DeleteCursors(ctx context.Context, group, topic string) error {
	if err := cmp.Or(errs.CheckName("group", group), errs.CheckName("topic", topic)); err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.DeleteCursors(ctx, group, topic, 0, call)
	})
}

func groupFrom(g *brokerapi.GroupSummary) Group { return Group{g.Name, int(g.Members), g.Topics} }

func membersFrom(members []*brokerapi.Member) []GroupMember {
	list := xslices.Map(members, func(m *brokerapi.Member) GroupMember { return GroupMember{m.ID, m.Topics} })
	slices.SortFunc(list, func(a, b GroupMember) int { return cmp.Compare(a.ID, b.ID) })
	return list
}

func groupPartitionFrom(p *brokerapi.GroupPartition) GroupPartition {
	return GroupPartition{
		Topic: p.Topic, Partition: int(p.Partition), Member: p.Member, Committed: p.Committed, End: p.EndOffset,
		Lag: p.Lag, LagTime: milliseconds(p.LagMs), Note: p.Note,
		Skipped: p.Skipped, Subscribed: !p.Unsubscribed,
	}
}
