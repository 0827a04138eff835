package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

func newTopic() *cobra.Command {
	return family("topic", "Create, list, describe, alter, resize and delete topics",
		newTopicCreate(), newTopicList(), newTopicDescribe(), newTopicAlter(), newTopicResize(), newTopicDelete())
}

func newTopicCreate() *cobra.Command {
	cmd := &cobra.Command{Use: "create TOPIC", Short: "Create a topic"}
	want := client.TopicSettings{Partitions: 1}
	flags := cmd.Flags()
	flags.Var(number{&want.Partitions, 1, limits.Partitions}, "partitions", "how many partitions")
	topicFlags(flags, &want, true)
	ifNotExists := flags.Bool("if-not-exists", false, "succeed if the topic exists, and leave it as it is")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		topic, err := c.CreateTopic(ctx, args[0], want)
		switch {
		case errors.Is(err, client.ErrTopicExists) && *ifNotExists:
			existing, err := c.DescribeTopic(ctx, args[0])
			if err != nil {
				return err
			}
			return show(creation{summarize(existing.Topic), false})
		case err != nil:
			return blameUsage(err)
		}
		return show(creation{summarize(topic), true})
	})
	return cmd
}

type creation struct {
	topicSummary
	Created bool `json:"created"`
}

func (c creation) text(p *page) {
	if c.Created {
		p.linef("created topic %s: %s", c.Name, c.settings())
	} else {
		p.linef("topic %s exists: %s", c.Name, c.settings())
	}
}

func newTopicList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the topics", Args: takes()}
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		topics, err := c.ListTopics(ctx)
		if err != nil {
			return err
		}
		list := make(topicList, len(topics))
		for i, topic := range topics {
			list[i] = summarize(topic)
		}
		return show(list)
	})
	return cmd
}

type topicList []topicSummary

func (l topicList) text(p *page) {
	p.row("TOPIC", "PARTITIONS", "REPLICAS", "QUORUM", "DURABILITY", "MAX-MESSAGE", "RETENTION", "RETENTION-SIZE")
	for _, t := range l {
		p.row(t.Name, t.Partitions, t.Replicas, t.Quorum, t.Durability, t.MaxMessageSize, t.retention(), t.retentionSize())
	}
}

func newTopicDescribe() *cobra.Command {
	cmd := &cobra.Command{Use: "describe TOPIC", Short: "Show a topic's settings and partitions"}
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeTopic(ctx, args[0])
		if err != nil {
			return c.suggestCreate(ctx, err, args[0])
		}
		d := topicDescription{topicSummary: summarize(found.Topic), Unwritable: found.Unwritable}
		d.Holds = make([]retentionHold, len(found.Holds))
		for i, hold := range found.Holds {
			d.Holds[i] = retentionHold(hold)
		}
		for _, p := range found.Partitions {
			partition := partitionDescription{ID: p.ID, Owner: p.Owner, Start: p.Start, End: p.End, Bookies: orEmpty(p.Bookies), Removed: p.Removed}
			partition.Gaps = make([]gapDescription, len(p.Gaps))
			for i, g := range p.Gaps {
				partition.Gaps[i] = gapDescription{g.First, g.Next, g.Reason, g.Error()}
			}
			if p.Err != nil {
				partition.Error = p.Err.Error()
			}
			d.Partitions = append(d.Partitions, partition)
		}
		return show(d)
	})
	return cmd
}

type topicDescription struct {
	topicSummary
	Unwritable string                 `json:"unwritable"`
	Partitions []partitionDescription `json:"partitions"`
	Holds      []retentionHold        `json:"holds"`
}

type retentionHold struct {
	Queue string `json:"queue"`
	Bytes int64  `json:"bytes"`
}

type partitionDescription struct {
	ID      int              `json:"id"`
	Owner   string           `json:"owner"`
	Start   int64            `json:"start"`
	End     int64            `json:"end"`
	Bookies []string         `json:"bookies"`
	Removed bool             `json:"removed"`
	Gaps    []gapDescription `json:"gaps"`
	Error   string           `json:"error,omitempty"`
}

type gapDescription struct {
	First  int64            `json:"first"`
	Next   int64            `json:"next"`
	Reason client.GapReason `json:"reason"`
	text   string
}

func (d topicDescription) text(p *page) {
	if d.Unwritable != "" {
		p.linef("%s", d.Unwritable)
		p.linef("")
	}
	p.linef("topic %s: %s", d.Name, d.settings())
	p.linef("")
	p.row("PARTITION", "OWNER", "START", "END", "BOOKIES", "STATE")
	for _, part := range d.Partitions {
		state := "active"
		if part.Removed {
			state = "removed"
		} else if part.Error != "" {
			state = "unavailable"
		}
		p.row(part.ID, part.Owner, part.Start, part.End, strings.Join(part.Bookies, ","), state)
	}
	for _, part := range d.Partitions {
		if part.Error != "" {
			p.linef("partition %d shows the offsets last recorded: %s", part.ID, part.Error)
		}
		for _, g := range part.Gaps {
			p.linef("%s", g.text)
		}
	}
	for _, hold := range d.Holds {
		p.linef("queue %s keeps %s past the topic's retention, until it is worked on or deleted",
			hold.Queue, humanize.IBytes(uint64(hold.Bytes)))
	}
}

func newTopicAlter() *cobra.Command {
	cmd := &cobra.Command{Use: "alter TOPIC", Short: "Change a live topic's settings"}
	cmd.Long = cmd.Short + ".\n\nThose not given stay as they are, except that new replicas take a majority as their\nquorum. Replicas and retention apply to stored messages too. To change the\nnumber of partitions, use topic resize."
	var changes client.TopicSettings
	topicFlags(cmd.Flags(), &changes, false)
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if cmd.Flags().Changed("quorum") && changes.Quorum == 0 && changes.Replicas == 0 {
			found, err := c.DescribeTopic(ctx, args[0])
			if err != nil {
				return c.suggestCreate(ctx, err, args[0])
			}
			changes.Quorum = found.Topic.Replicas/2 + 1
		}
		if changes == (client.TopicSettings{}) {
			return usagef("give a setting to change, such as --replicas or --retention")
		}
		topic, err := c.AlterTopic(ctx, args[0], changes)
		if err != nil {
			return blameUsage(c.suggestCreate(ctx, err, args[0]))
		}
		return show(alteration{summarize(topic)})
	})
	return cmd
}

type alteration struct{ topicSummary }

func (a alteration) text(p *page) { p.linef("altered topic %s: %s", a.Name, a.settings()) }

func newTopicResize() *cobra.Command {
	cmd := &cobra.Command{Use: "resize TOPIC --partitions TOTAL", Short: "Add or remove a live topic's partitions"}
	cmd.Long = cmd.Short + ".\n\nNo messages move, and running producers and consumers follow. A removed partition\ntakes no writes, and can be read until retention has emptied it."
	var total int
	cmd.Flags().Var(number{&total, 1, limits.Partitions}, "partitions", "the `TOTAL` that take writes from now on")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if total == 0 {
			return usagef("--partitions is required")
		}
		topic, err := c.ResizeTopic(ctx, args[0], total)
		if err != nil {
			return c.suggestCreate(ctx, err, args[0])
		}
		return show(resizing{summarize(topic)})
	})
	return cmd
}

type resizing struct{ topicSummary }

func (r resizing) text(p *page) { p.linef("resized topic %s: %s", r.Name, r.settings()) }

func newTopicDelete() *cobra.Command {
	cmd := &cobra.Command{Use: "delete TOPIC", Short: "Delete a topic and its messages"}
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if !*yes {
			if err := confirm(ctx, fmt.Sprintf("Delete topic %s and all its messages, with any queues on it?", args[0])); err != nil {
				return err
			}
		}
		if err := c.DeleteTopic(ctx, args[0]); err != nil {
			return err
		}
		_, err := fmt.Println("deleted topic", args[0])
		return err
	})
	return cmd
}

// blameUsage makes settings that the cluster refuses a mistake in the call.
func blameUsage(err error) error {
	if errors.Is(err, client.ErrInvalid) {
		return usageError{err}
	}
	return err
}
