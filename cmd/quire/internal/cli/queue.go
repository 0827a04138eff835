package cli

import (
	"context"
	"errors"
	"math"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

func newQueue() *cobra.Command {
	return family("queue", "Create, work on, list, describe, redrive and delete work queues",
		newQueueCreate(), newQueueWork(), newQueueList(), newQueueDescribe(), newQueueRedrive(), newQueueDelete())
}

// connectQueue is connect for a command whose first argument is a queue. Unless
// cmd says otherwise, that is its only one.
func connectQueue(cmd *cobra.Command, run func(context.Context, *connection, []string) error) *connection {
	if cmd.Args == nil {
		cmd.Args = takes("QUEUE")
	}
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, args []string) error { return limits.CheckName("queue", args[0]) })
	c := connect(cmd, run)
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return c.completer((*connection).existingQueues)(cmd, args, prefix)
	}
	return c
}

// existingQueues is existingTopics for queues.
func (c *connection) existingQueues(ctx context.Context) []string {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	queues, _ := c.ListQueues(ctx)
	names := make([]string, len(queues))
	for i, queue := range queues {
		names[i] = queue.Name
	}
	return names
}

// suggestQueue is suggestCreate for a missing queue.
func (c *connection) suggestQueue(err error, queue string) error {
	if !errors.Is(err, client.ErrQueueNotFound) {
		return err
	}
	return c.suggest(err, "quire queue create "+queue+" --topic TOPIC")
}

func newQueueCreate() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create QUEUE --topic TOPIC",
		Short: "Create a queue, which starts at its topic's earliest message",
		Example: `  quire queue create mail --topic orders
  quire queue create shipping --topic orders --ordered --max-attempts 3`,
	}
	// A setting that is not given stays zero, and so is left to the cluster.
	var want client.QueueSettings
	flags := cmd.Flags()
	flags.Var(name{&want.Topic, "topic"}, "topic", "the topic whose messages are the jobs")
	flags.BoolVar(&want.Ordered, "ordered", false, "give each key one message out at a time, through retries too")
	flags.Var(positive{(*units.Duration)(&want.Lease)}, "lease", "how long a worker may go unheard before its jobs count as failed attempts (default 30s)")
	flags.Var(number{&want.MaxAttempts, 1, math.MaxInt32}, "max-attempts", "how many attempts fail before a message is dead-lettered (default 10)")
	flags.Var(positive{(*units.Duration)(&want.Backoff)}, "backoff", "the wait before the first retry, which doubles for each later one (default 1s)")
	flags.Var(positive{(*units.Duration)(&want.MaxBackoff)}, "max-backoff", "the longest wait before a retry (default 5m)")
	flags.Var(name{&want.DeadLetter, "topic"}, "dead-letter", "where messages go after their last attempt; made if missing (default QUEUE.dead)")
	show := jsonFlag(cmd)
	c := connectQueue(cmd, func(ctx context.Context, c *connection, args []string) error {
		if want.Topic == "" {
			return usagef("--topic is required")
		}
		queue, err := c.CreateQueue(ctx, args[0], want)
		if err != nil {
			return blameUsage(c.suggestCreate(ctx, err, want.Topic))
		}
		return show(queueCreation{summarizeQueue(queue)})
	})
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	for _, flag := range []string{"topic", "dead-letter"} {
		_ = cmd.RegisterFlagCompletionFunc(flag, c.completer((*connection).existingTopics))
	}
	return cmd
}

func newQueueList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the queues", Args: takes()}
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		queues, err := c.ListQueues(ctx)
		if err != nil {
			return err
		}
		list := make(queueList, len(queues))
		for i, queue := range queues {
			list[i] = summarizeQueue(queue)
		}
		return show(list)
	})
	return cmd
}

func newQueueDescribe() *cobra.Command {
	cmd := &cobra.Command{Use: "describe QUEUE", Short: "Show a queue's counts, and which keys are blocked by what"}
	show := jsonFlag(cmd)
	connectQueue(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeQueue(ctx, args[0])
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		return show(describeQueue(found))
	})
	return cmd
}

func newQueueRedrive() *cobra.Command {
	cmd := &cobra.Command{Use: "redrive QUEUE", Short: "Return a queue's dead letters to it, with all their attempts anew"}
	connectQueue(cmd, func(ctx context.Context, c *connection, args []string) error {
		count, err := c.RedriveQueue(ctx, args[0])
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		return sayf("returned %s to queue %s", counted(count, "dead letter"), args[0])
	})
	return cmd
}

func newQueueDelete() *cobra.Command {
	cmd := &cobra.Command{Use: "delete QUEUE", Short: "Delete a queue, and leave its topic and its dead letters"}
	cmd.Flags().BoolP("yes", "y", false, "accepted, as by topic delete; nothing is asked")
	connectQueue(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.DeleteQueue(ctx, args[0]); err != nil {
			return err
		}
		return sayf("deleted queue %s", args[0])
	})
	return cmd
}
