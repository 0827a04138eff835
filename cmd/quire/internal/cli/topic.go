package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/cmd/quire/internal/units"
	"github.com/quire-mq/quire/internal/limits"
)

func newTopic() *cobra.Command {
	return family("topic", "Create, list, describe and delete topics",
		newTopicCreate(), newTopicList(), newTopicDescribe(), newTopicDelete())
}

func newTopicCreate() *cobra.Command {
	var (
		want        = client.TopicSettings{Partitions: 1}
		maxMessage  = units.Size(limits.MessageBytes)
		ifNotExists bool
	)
	cmd := &cobra.Command{Use: "create TOPIC", Short: "Create a topic"}
	flags := cmd.Flags()
	flags.Var(number{&want.Partitions, 1, limits.Partitions}, "partitions", "how many partitions")
	flags.Var(number{&want.Replicas, 1, limits.Replicas}, "replicas", "how many bookies store each message (default 3; 1 on an all-in-one server)")
	flags.Var(quorum{number{&want.Quorum, 1, limits.Replicas}}, "quorum", "how many must have a message before it is acknowledged (default majority)")
	flags.Var(&maxMessage, "max-message-size", "the limit on a message's key, value and headers together")
	flags.BoolVar(&ifNotExists, "if-not-exists", false, "succeed if the topic exists, and leave it as it is")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if maxMessage < 1 || maxMessage > limits.MessageBytes {
			return usagef("--max-message-size must be from 1 byte to the limit of %s", units.Size(limits.MessageBytes))
		}
		want.MaxMessageBytes = int(maxMessage)
		topic, err := c.CreateTopic(ctx, args[0], want)
		switch {
		case errors.Is(err, client.ErrTopicExists) && ifNotExists:
			existing, err := c.DescribeTopic(ctx, args[0])
			if err != nil {
				return err
			}
			return show(creation{summarize(existing.Topic), false})
		case errors.Is(err, client.ErrInvalid):
			return usageError{err}
		case err != nil:
			return err
		}
		return show(creation{summarize(topic), true})
	})
	return cmd
}

// A quorum is a number, or the word for its default.
type quorum struct{ number }

func (q quorum) Set(text string) error {
	if strings.EqualFold(text, "majority") {
		*q.value = 0
		return nil
	}
	return q.number.Set(text)
}

type topicSummary struct {
	Name           string     `json:"name"`
	Partitions     int        `json:"partitions"`
	Replicas       int        `json:"replicas"`
	Quorum         int        `json:"quorum"`
	MaxMessageSize units.Size `json:"max_message_size"`
}

func summarize(t client.Topic) topicSummary {
	return topicSummary{t.Name, t.Partitions, t.Replicas, t.Quorum, units.Size(t.MaxMessageBytes)}
}

func (s topicSummary) settings() string {
	return fmt.Sprintf("%s, %s, quorum %d, messages up to %s",
		counted(s.Partitions, "partition"), counted(s.Replicas, "replica"), s.Quorum, s.MaxMessageSize)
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
	p.row("TOPIC", "PARTITIONS", "REPLICAS", "QUORUM", "MAX-MESSAGE")
	for _, t := range l {
		p.row(t.Name, t.Partitions, t.Replicas, t.Quorum, t.MaxMessageSize)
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
		d := topicDescription{topicSummary: summarize(found.Topic)}
		for _, p := range found.Partitions {
			partition := partitionDescription{ID: p.ID, Owner: p.Owner, Start: p.Start, End: p.End, Bookies: orEmpty(p.Bookies)}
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
	Partitions []partitionDescription `json:"partitions"`
}

type partitionDescription struct {
	ID      int      `json:"id"`
	Owner   string   `json:"owner"`
	Start   int64    `json:"start"`
	End     int64    `json:"end"`
	Bookies []string `json:"bookies"`
	Error   string   `json:"error,omitempty"`
}

func (d topicDescription) text(p *page) {
	p.linef("topic %s: %s\n", d.Name, d.settings())
	p.row("PARTITION", "OWNER", "START", "END", "BOOKIES")
	for _, part := range d.Partitions {
		p.row(part.ID, part.Owner, part.Start, part.End, strings.Join(part.Bookies, ","))
	}
	for _, part := range d.Partitions {
		if part.Error != "" {
			p.linef("partition %d shows the offsets last recorded: %s", part.ID, part.Error)
		}
	}
}

func newTopicDelete() *cobra.Command {
	cmd := &cobra.Command{Use: "delete TOPIC", Short: "Delete a topic and its messages"}
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if !*yes {
			if err := confirm(ctx, fmt.Sprintf("Delete topic %s and all its messages?", args[0])); err != nil {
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

// confirm asks the person at the terminal, and fails unless they agree.
func confirm(ctx context.Context, question string) error {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return usagef("there is no terminal to ask at; add --yes to go ahead")
	}
	fmt.Fprint(os.Stderr, question, " [y/N] ")
	answer, err := bufio.NewReader(stdio.NewReader(ctx, os.Stdin)).ReadString('\n')
	if err != nil {
		fmt.Fprintln(os.Stderr)
	} else if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	return errors.New("not confirmed; nothing was changed")
}
