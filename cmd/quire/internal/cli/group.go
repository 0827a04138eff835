package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

func newGroup() *cobra.Command {
	return family("group", "List, describe, seek and delete consumer groups",
		newGroupList(), newGroupDescribe(), newGroupSeek(), newGroupDelete())
}

// connectGroup is connect for a command whose arguments are a group and then as
// many topics as are named.
func connectGroup(cmd *cobra.Command, run func(context.Context, *connection, []string) error, topics ...string) {
	kinds := append([]string{"GROUP"}, topics...)
	cmd.Args = cobra.MatchAll(takes(kinds...), func(_ *cobra.Command, args []string) error {
		for i, arg := range args {
			if err := limits.CheckName(strings.ToLower(kinds[i]), arg); err != nil {
				return usageError{err}
			}
		}
		return nil
	})
	c := connect(cmd, run)
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) == 0 {
			return c.completer((*connection).existingGroups)(cmd, args, prefix)
		}
		return c.completeTopics(cmd, args, prefix)
	}
}

func newGroupList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the groups", Args: takes()}
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		groups, err := c.ListGroups(ctx)
		if err != nil {
			return err
		}
		list := make(groupList, len(groups))
		for i, g := range groups {
			list[i] = groupSummary{g.Name, g.Members, orEmpty(g.Topics)}
		}
		return show(list)
	})
	return cmd
}

type groupList []groupSummary

type groupSummary struct {
	Name    string   `json:"name"`
	Members int      `json:"members"`
	Topics  []string `json:"topics"`
}

func (l groupList) text(p *page) {
	p.row("GROUP", "MEMBERS", "TOPICS")
	for _, g := range l {
		p.row(g.Name, g.Members, strings.Join(g.Topics, ","))
	}
}

func newGroupSeek() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "seek GROUP TOPIC --to POSITION",
		Short: "Move a group's cursors in a topic, forwards or back",
		Example: `  quire group seek billing orders --to earliest
  quire group seek billing orders --to 15m
  quire group seek billing orders --to 42 --partition 3`,
	}
	var to position
	partition := anyPartition
	positionFlag(cmd, &to, "to", "where to go in each partition")
	cmd.Flags().Var(number{&partition, 0, math.MaxInt}, "partition", "move only this partition's cursor")
	create := cmd.Flags().Bool("create", false, "make the group if it does not exist")
	show := jsonFlag(cmd)
	connectGroup(cmd, func(ctx context.Context, c *connection, args []string) error {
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
		var only []int
		if partition != anyPartition {
			only = []int{partition}
		}
		cursors, err := c.SeekGroup(ctx, group, topic, to.Position, only...)
		if errors.Is(err, client.ErrOffsetOutOfRange) && only == nil {
			return fmt.Errorf("%w; --to is for every partition, so to move only one add --partition", err)
		}
		if err != nil {
			return err
		}
		moved := make(cursorList, len(cursors))
		for i, at := range cursors {
			moved[i] = cursor{at.Topic, at.Partition, at.Offset}
		}
		return show(moved)
	}, "TOPIC")
	return cmd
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

func newGroupDelete() *cobra.Command {
	cmd := &cobra.Command{Use: "delete GROUP", Short: "Delete a group that has no members, and its cursors"}
	cmd.Flags().BoolP("yes", "y", false, "accepted, as by topic delete; nothing is asked")
	topic := cmd.Flags().String("topic", "", "delete only its cursors in this `TOPIC`, which no member may be reading")
	connectGroup(cmd, func(ctx context.Context, c *connection, args []string) error {
		// An empty name, as from an unset variable, must not delete the whole group.
		if cmd.Flags().Changed("topic") {
			if err := c.DeleteCursors(ctx, args[0], *topic); err != nil {
				return blameUsage(err)
			}
			_, err := fmt.Printf("deleted the cursors of group %s in %s\n", args[0], *topic)
			return err
		}
		if err := c.DeleteGroup(ctx, args[0]); err != nil {
			return err
		}
		_, err := fmt.Println("deleted group", args[0])
		return err
	})
	return cmd
}
