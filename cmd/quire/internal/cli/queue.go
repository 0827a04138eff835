package cli

import (
	"context"
	"fmt"
	"math"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
)

func newQueue() *cobra.Command {
	return commandGroup("queue", "Create, work on, list, describe, redrive and delete work queues",
		newQueueCreate(), newQueueWork(), newQueueList(), newQueueDescribe(), newQueueRedrive(), newQueueDelete())
}

func newQueueCreate() *cobra.Command {
	cmd := command("create QUEUE --topic TOPIC", "Create a queue, which starts at its topic's earliest message")
	cmd.Example = `  quire queue create mail --topic orders
  quire queue create shipping --topic orders --ordered --max-attempts 3`
	// A setting that is not given stays zero, and so is left to the cluster.
	var want client.QueueSettings
	flags := cmd.Flags()
	flags.Var(nameValue{&want.Topic, "topic"}, "topic", "the topic whose messages are the jobs")
	flags.BoolVar(&want.Ordered, "ordered", false, "give each key one message out at a time, through retries too")
	flags.Var(positiveDuration(&want.Lease), "lease",
		"how long a worker may go unheard before its jobs count as failed attempts (default 30s)")
	flags.Var(number{&want.MaxAttempts, 1, math.MaxInt32}, "max-attempts",
		"how many attempts fail before a message is dead-lettered (default 10)")
	flags.Var(positiveDuration(&want.Backoff), "backoff",
		"the wait before the first retry, which doubles for each later one (default 1s)")
	flags.Var(positiveDuration(&want.MaxBackoff), "max-backoff", "the longest wait before a retry (default 5m)")
	flags.Var(nameValue{&want.DeadLetter, "topic"}, "dead-letter",
		"where messages go after their last attempt; made if missing (default QUEUE.dead)")
	show := jsonFlag(cmd)
	c := connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if want.Topic == "" {
			return usagef("--topic is required")
		}
		queue, err := c.CreateQueue(ctx, args[0], want)
		if err != nil {
			return invalidAsUsage(c.suggestTopic(ctx, err, want.Topic))
		}
		return show(queueCreation{summarizeQueue(queue)})
	})
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	for _, flag := range []string{"topic", "dead-letter"} {
		_ = cmd.RegisterFlagCompletionFunc(flag, c.complete("TOPIC"))
	}
	return cmd
}

func newQueueList() *cobra.Command {
	cmd := command("list", "List the queues")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		queues, err := c.ListQueues(ctx)
		if err != nil {
			return err
		}
		return show(queueList(convert(queues, summarizeQueue)))
	})
	return cmd
}

func newQueueDescribe() *cobra.Command {
	cmd := command("describe QUEUE", "Show a queue's counts, and which keys are blocked by what")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeQueue(ctx, args[0])
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		return show(describeQueue(found))
	})
	return cmd
}

func newQueueRedrive() *cobra.Command {
	cmd := command("redrive QUEUE", "Return a queue's dead letters to it, with all their attempts anew")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		count, err := c.RedriveQueue(ctx, args[0])
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		return sayf("returned %s to queue %s", counted(count, "dead letter"), args[0])
	})
	return cmd
}

func newQueueDelete() *cobra.Command {
	cmd := command("delete QUEUE", "Delete a queue, and leave its topic and its dead letters")
	ignoredYesFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.DeleteQueue(ctx, args[0]); err != nil {
			return err
		}
		return sayf("deleted queue %s", args[0])
	})
	return cmd
}

type queueSummary struct {
	Name         string `json:"name"`
	Topic        string `json:"topic"`
	Ordered      bool   `json:"ordered"`
	LeaseMs      int64  `json:"lease_ms"`
	MaxAttempts  int    `json:"max_attempts"`
	BackoffMs    int64  `json:"backoff_ms"`
	MaxBackoffMs int64  `json:"max_backoff_ms"`
	DeadLetter   string `json:"dead_letter"`
}

func summarizeQueue(q client.Queue) queueSummary {
	return queueSummary{
		Name: q.Name, Topic: q.Topic, Ordered: q.Ordered,
		LeaseMs: q.Lease.Milliseconds(), MaxAttempts: q.MaxAttempts,
		BackoffMs: q.Backoff.Milliseconds(), MaxBackoffMs: q.MaxBackoff.Milliseconds(), DeadLetter: q.DeadLetter,
	}
}

func (q queueSummary) settings() string {
	return fmt.Sprintf("topic %s, %s, lease %s, %s, backoff %s to %s, dead letters to %s",
		q.Topic, q.order(), exactMillis(q.LeaseMs), counted(q.MaxAttempts, "attempt"),
		exactMillis(q.BackoffMs), exactMillis(q.MaxBackoffMs), q.DeadLetter)
}

func (q queueSummary) order() string {
	if q.Ordered {
		return "ordered"
	}
	return "unordered"
}

type queueCreation struct{ queueSummary }

func (c queueCreation) text(p *page) { p.linef("created queue %s: %s", c.Name, c.settings()) }

type queueList []queueSummary

func (l queueList) text(p *page) {
	p.row("QUEUE", "TOPIC", "ORDER", "LEASE", "MAX-ATTEMPTS", "BACKOFF", "MAX-BACKOFF", "DEAD-LETTER")
	for _, q := range l {
		p.row(q.Name, q.Topic, q.order(), exactMillis(q.LeaseMs), q.MaxAttempts,
			exactMillis(q.BackoffMs), exactMillis(q.MaxBackoffMs), q.DeadLetter)
	}
}

type queueDescription struct {
	queueSummary
	Coordinator   string       `json:"coordinator"`
	Ready         int64        `json:"ready"`
	Leased        int64        `json:"leased"`
	Waiting       int64        `json:"waiting"`
	Dead          int64        `json:"dead"`
	OldestSeconds float64      `json:"oldest_seconds"`
	Skipped       int64        `json:"skipped"`
	BlockedCount  int64        `json:"blocked_count"`
	Blocked       []blockedKey `json:"blocked"`
	Note          string       `json:"note"`
}

// A blockedKey has one of Key and KeyBase64, as a message has in consume --json.
type blockedKey struct {
	Key            *string         `json:"key,omitempty"`
	KeyBase64      []byte          `json:"key_base64,omitempty"`
	Partition      int             `json:"partition"`
	Offset         int64           `json:"offset"`
	State          client.JobState `json:"state"`
	Failures       int             `json:"failures"`
	Reason         string          `json:"reason"`
	Worker         string          `json:"worker"`
	RetryInSeconds float64         `json:"retry_in_seconds"`
	Waiting        int64           `json:"waiting"`
	label          string
}

func describeQueue(d client.QueueDescription) queueDescription {
	return queueDescription{
		queueSummary: summarizeQueue(d.Queue), Coordinator: d.Coordinator,
		Ready: d.Ready, Leased: d.Leased, Waiting: d.Waiting, Dead: d.Dead,
		OldestSeconds: seconds(d.Oldest), Skipped: d.Skipped,
		BlockedCount: d.BlockedCount, Blocked: convert(d.Blocked, describeBlockedKey), Note: d.Note,
	}
}

func describeBlockedKey(k client.BlockedKey) blockedKey {
	d := blockedKey{
		Partition: k.Partition, Offset: k.Offset, State: k.State, Failures: k.Failures, Reason: k.Reason,
		Worker: k.Worker, RetryInSeconds: seconds(k.RetryIn), Waiting: k.Waiting, label: string(k.Key),
	}
	if utf8.Valid(k.Key) {
		d.Key = new(d.label)
	} else {
		d.KeyBase64 = k.Key
	}
	return d
}

func (d queueDescription) text(p *page) {
	p.linef("queue %s: %s", d.Name, d.settings())
	p.linef("")
	p.row("READY", "LEASED", "WAITING", "DEAD", "OLDEST", "COORDINATOR")
	p.row(d.Ready, d.Leased, d.Waiting, d.Dead, optionalSeconds(d.OldestSeconds), d.Coordinator)
	if len(d.Blocked) > 0 {
		p.linef("")
		p.row("BLOCKED-KEY", "PARTITION", "OFFSET", "STATE", "WORKER", "RETRY-IN", "FAILURES", "WAITING", "REASON")
	}
	for _, k := range d.Blocked {
		p.row(k.label, k.Partition, k.Offset, k.State, k.Worker, optionalSeconds(k.RetryInSeconds),
			k.Failures, k.Waiting, k.Reason)
	}
	if more := d.BlockedCount - int64(len(d.Blocked)); more > 0 {
		p.linef("and %s", counted(more, "more blocked key"))
	}
	if d.Skipped > 0 {
		p.linef("skipped up to %s, lost or removed for the topic's size; every offset in a gap counts, even if unused",
			counted(d.Skipped, "message"))
	}
	if d.Note != "" {
		p.linef("%s", d.Note)
	}
}

// optionalSeconds is like roundedSeconds, but leaves a table's cell empty for no time at all.
func optionalSeconds(seconds float64) string {
	if seconds == 0 {
		return ""
	}
	return roundedSeconds(seconds)
}
