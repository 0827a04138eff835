package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
)

func newGroup() *cobra.Command {
	return commandGroup("group", "List, describe, seek and delete consumer groups",
		newGroupList(), newGroupDescribe(), newGroupSeek(), newGroupDelete())
}

func newGroupList() *cobra.Command {
	return listCommand[groupList]("List the groups", (*client.Client).ListGroups, summarizeGroup)
}

func newGroupDescribe() *cobra.Command {
	cmd := command("describe GROUP", "Show a group's members, its lag, and why it is not advancing")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeGroup(ctx, args[0])
		if err != nil {
			return err
		}
		d := describeGroup(found)
		if err := d.fillStarts(ctx, c); err != nil {
			return err
		}
		return show(d)
	})
	return cmd
}

func newGroupSeek() *cobra.Command {
	cmd := command("seek GROUP TOPIC --to POSITION", "Move a group's cursors in a topic, forwards or back")
	cmd.Example = `  quire group seek billing orders --to earliest
  quire group seek billing orders --to 15m
  quire group seek billing orders --to 42 --partition 3`
	var to positionValue
	var partition int
	positionFlag(cmd, &to, "to", "where to go in each partition")
	partitionFlag(cmd, &partition, "move only this partition's cursor")
	create := cmd.Flags().Bool("create", false, "make the group if it does not exist")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		group, topic := args[0], args[1]
		if to.text == "" {
			return usagef("--to is required")
		}
		// A mistyped name would otherwise make a new group, and seem to have worked.
		if !*create {
			if _, err := c.DescribeGroup(ctx, group); errors.Is(err, client.ErrGroupNotFound) {
				return fmt.Errorf("%w; to make it, add --create", err)
			} else if err != nil {
				return err
			}
		}
		cursors, err := c.SeekGroup(ctx, group, topic, to.Position, partitionList(partition)...)
		if errors.Is(err, client.ErrOffsetOutOfRange) && partition == anyPartition {
			return fmt.Errorf("%w; --to is for every partition, so to move only one add --partition", err)
		}
		if err != nil {
			return err
		}
		return show(cursorList(convert(cursors, func(at client.Cursor) cursor {
			return cursor{at.Topic, at.Partition, at.Offset}
		})))
	})
	return cmd
}

func newGroupDelete() *cobra.Command {
	cmd := command("delete GROUP", "Delete a group that has no members, and its cursors")
	ignoredYesFlag(cmd)
	topic := cmd.Flags().String("topic", "", "delete only its cursors in this `TOPIC`, which no member may be reading")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		// An empty name, as from an unset variable, must not delete the whole group.
		if cmd.Flags().Changed("topic") {
			return deleteCursors(ctx, c, args[0], *topic)
		}
		if err := c.DeleteGroup(ctx, args[0]); err != nil {
			return err
		}
		return sayf("deleted group %s", args[0])
	})
	return cmd
}

func deleteCursors(ctx context.Context, c *connection, group, topic string) error {
	// Deleting no cursors succeeds too. The look-up only chooses the message, so that a mistyped topic shows.
	lookup, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	before, lookupErr := c.DescribeGroup(lookup, group)
	if err := c.DeleteCursors(ctx, group, topic); err != nil {
		return invalidAsUsage(err)
	}
	hadCursor := func(p client.GroupPartition) bool { return p.Topic == topic && p.Committed != client.NoOffset }
	if lookupErr == nil && !slices.ContainsFunc(before.Partitions, hadCursor) {
		return sayf("group %s had no cursors in %s", group, topic)
	}
	return sayf("deleted the cursors of group %s in %s", group, topic)
}

type groupList []groupSummary

type groupSummary struct {
	Name    string   `json:"name"`
	Members int      `json:"members"`
	Topics  []string `json:"topics"`
}

func summarizeGroup(g client.Group) groupSummary {
	return groupSummary{g.Name, g.Members, orEmpty(g.Topics)}
}

func (l groupList) text(p *page) {
	p.row("GROUP", "MEMBERS", "TOPICS")
	for _, g := range l {
		p.row(g.Name, g.Members, strings.Join(g.Topics, ","))
	}
}

type cursorList []cursor

type cursor struct {
	Topic     string `json:"topic"`
	Partition int    `json:"partition"`
	Committed int64  `json:"committed"`
}

func (l cursorList) text(p *page) {
	p.row("TOPIC", "PARTITION", "COMMITTED")
	for _, c := range l {
		p.row(c.Topic, c.Partition, c.Committed)
	}
}

type groupDescription struct {
	Name        string           `json:"name"`
	Coordinator string           `json:"coordinator"`
	Leader      string           `json:"leader"`
	Members     []groupMember    `json:"members"`
	Partitions  []groupPartition `json:"partitions"`
	Protocol    string           `json:"protocol"`
}

type groupMember struct {
	ID     string   `json:"id"`
	Topics []string `json:"topics"`
}

// unknownLag stands for the lag of a partition whose owner did not answer.
const unknownLag = -1

type groupPartition struct {
	cursor
	HasCursor  bool    `json:"has_cursor"`
	End        int64   `json:"end"`
	Lag        int64   `json:"lag"`
	LagSeconds float64 `json:"lag_seconds"`
	Member     string  `json:"member"`
	Note       string  `json:"note"`
	Skipped    int64   `json:"skipped"`
	Subscribed bool    `json:"subscribed"`
}

func describeGroup(g client.GroupDescription) groupDescription {
	members := convert(g.Members, func(m client.GroupMember) groupMember { return groupMember{m.ID, orEmpty(m.Topics)} })
	partitions := convert(g.Partitions, describeGroupPartition)
	return groupDescription{g.Name, g.Coordinator, g.Leader, members, partitions, g.Protocol}
}

func describeGroupPartition(p client.GroupPartition) groupPartition {
	d := groupPartition{
		cursor: cursor{p.Topic, p.Partition, p.Committed}, HasCursor: p.Committed != client.NoOffset,
		End: p.End, Lag: p.Lag, LagSeconds: seconds(p.LagTime), Member: p.Member, Note: p.Note,
		Skipped: p.Skipped, Subscribed: p.Subscribed,
	}
	if p.Lag < 0 {
		d.Lag, d.LagSeconds = unknownLag, unknownLag
	}
	return d
}

// fillStarts gives a partition without a cursor its earliest offset, which is where its lag is counted from, so that a
// script can do sums with every row.
func (d groupDescription) fillStarts(ctx context.Context, c *connection) error {
	starts := make(map[string]map[int]int64)
	for i, p := range d.Partitions {
		if p.HasCursor {
			continue
		}
		if starts[p.Topic] == nil {
			topic, err := c.DescribeTopic(ctx, p.Topic)
			if err != nil {
				return err
			}
			starts[p.Topic] = make(map[int]int64)
			for _, part := range topic.Partitions {
				starts[p.Topic][part.ID] = part.Start
			}
		}
		start, listed := starts[p.Topic][p.Partition]
		if !listed {
			start = p.End // It was removed, and has been emptied.
		}
		d.Partitions[i].Committed = start
	}
	return nil
}

func (d groupDescription) text(p *page) {
	held := make(map[string]int)
	var lag int64
	for _, part := range d.Partitions {
		held[part.Member]++
		if part.Subscribed {
			lag += max(part.Lag, 0)
		}
	}
	p.linef("group %s: %s, %s behind, coordinator %s",
		d.Name, counted(len(d.Members), "member"), counted(lag, "message"), cmp.Or(d.Coordinator, "none"))
	p.linef("")
	if len(d.Members) > 0 {
		p.row("MEMBER", "PARTITIONS", "TOPICS")
		for _, m := range d.Members {
			p.row(m.ID, held[m.ID], strings.Join(m.Topics, ","))
		}
		p.linef("")
	}
	p.row("TOPIC", "PARTITION", "MEMBER", "COMMITTED", "END", "LAG", "LAG-TIME", "NOTE")
	for _, part := range d.Partitions {
		var committed, lag, age string
		if part.HasCursor {
			committed = fmt.Sprint(part.Committed)
		}
		if part.Lag != unknownLag {
			lag, age = fmt.Sprint(part.Lag), roundedSeconds(part.LagSeconds)
		}
		p.row(part.Topic, part.Partition, part.Member, committed, part.End, lag, age, part.Note)
	}
}
