package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/position"
)

func newQueue() *cobra.Command {
	return commandGroup("queue", "Create, work on, inspect and change work queues",
		newQueueCreate(), newQueueWork(), newQueueList(), newQueueDescribe(), newQueueAlter(), newQueuePause(),
		newQueueResume(), newQueueJobs(), newQueueRetry(), newQueueDiscard(), newQueueRedrive(), newQueuePurge(),
		newQueueDelete())
}

func newQueueCreate() *cobra.Command {
	cmd := command("create QUEUE --topic TOPIC", "Create a queue")
	cmd.Example = `  quire queue create mail --topic orders --from latest
  quire queue create shipping --topic orders --ordered --max-attempts 3`
	var want client.QueueSettings
	var from positionValue
	flags := cmd.Flags()
	flags.Var(nameValue{&want.Topic, "topic"}, "topic", "the topic whose messages are the jobs")
	flags.BoolVar(&want.Ordered, "ordered", false, "give each key one message out at a time, through retries too")
	flags.Var(startValue{&from}, "from",
		"where to start: earliest, latest, a time, or an age such as 15m (default earliest)")
	_ = cmd.RegisterFlagCompletionFunc("from", completeWords("earliest", "latest"))
	queueFlags(flags, &want, true)
	flags.Var(nameValue{&want.DeadLetter, "topic"}, "dead-letter",
		"where messages go after their last attempt; made if missing (default QUEUE.dead)")
	ifNotExists := flags.Bool("if-not-exists", false, "succeed if the queue exists, and leave it as it is")
	show := jsonFlag(cmd)
	c := connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if want.Topic == "" {
			return usagef("--topic is required")
		}
		want.From = from.Position
		queue, err := c.CreateQueue(ctx, args[0], want)
		switch {
		case errors.Is(err, client.ErrQueueExists) && *ifNotExists:
			existing, err := c.DescribeQueue(ctx, args[0])
			if err != nil {
				return err
			}
			return show(queueCreation{summarizeQueue(existing.Queue), false})
		case err != nil:
			return invalidAsUsage(c.suggestTopic(ctx, err, want.Topic))
		}
		return show(queueCreation{summarizeQueue(queue), true})
	})
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	for _, flag := range []string{"topic", "dead-letter"} {
		_ = cmd.RegisterFlagCompletionFunc(flag, c.complete("TOPIC"))
	}
	return cmd
}

// A startValue is a position that is no offset.
type startValue struct{ *positionValue }

func (v startValue) Set(text string) error {
	parsed, err := position.Parse(text, time.Now(), time.Local)
	if err != nil || parsed.Kind == position.AtOffset || parsed.Kind == position.BeforeEnd {
		return errors.New("want earliest, latest, a time such as 2026-03-01T09:00:00Z, or an age such as 15m")
	}
	return v.positionValue.Set(text)
}

// queueFlags defines the settings that a queue is created with and can later change. One that is not given stays zero,
// and so is left to the cluster.
func queueFlags(flags *pflag.FlagSet, s *client.QueueSettings, creating bool) {
	define := settingDefiner(flags, creating)
	define(positiveDuration(&s.Lease),
		"lease", "how long a worker may go unheard before its jobs count as failed attempts", "30s")
	define(number{&s.MaxAttempts, 1, math.MaxInt32},
		"max-attempts", "how many attempts fail before a message is dead-lettered", "10")
	define(positiveDuration(&s.Backoff),
		"backoff", "the wait before the first retry, which doubles for each later one", "1s")
	define(positiveDuration(&s.MaxBackoff), "max-backoff", "the longest wait before a retry", "5m")
	define(orWord[time.Duration]{positiveDuration(&s.JobTimeout), "off", &s.JobTimeout, client.Forever},
		"job-timeout", "how long a job may run before it is stopped and its attempt fails, or off", "off")
}

func newQueueAlter() *cobra.Command {
	cmd := command("alter QUEUE", "Change a live queue's settings",
		"Those not given stay as they are. Jobs that are leased keep their lease time and",
		"timeout, and those that wait for a retry keep its time.")
	var changes client.QueueSettings
	queueFlags(cmd.Flags(), &changes, false)
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if changes == (client.QueueSettings{}) {
			return usagef("give a setting to change, such as --max-attempts or --job-timeout")
		}
		queue, err := c.AlterQueue(ctx, args[0], changes)
		if err != nil {
			return invalidAsUsage(c.suggestQueue(err, args[0]))
		}
		return show(queueAlteration{summarizeQueue(queue)})
	})
	return cmd
}

func newQueuePause() *cobra.Command {
	cmd := command("pause QUEUE", "Stop a queue from handing out jobs", "Workers finish the jobs that they have.")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.PauseQueue(ctx, args[0]); err != nil {
			return c.suggestQueue(err, args[0])
		}
		return sayf("paused queue %s", args[0])
	})
	return cmd
}

func newQueueResume() *cobra.Command {
	cmd := command("resume QUEUE", "Let a paused queue go on")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.ResumeQueue(ctx, args[0]); err != nil {
			return c.suggestQueue(err, args[0])
		}
		return sayf("resumed queue %s", args[0])
	})
	return cmd
}

func newQueueList() *cobra.Command {
	return listCommand[queueList]("List the queues", (*client.Client).ListQueues, summarizeQueue)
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
	JobTimeoutMs int64  `json:"job_timeout_ms"`
	Paused       bool   `json:"paused"`
}

func summarizeQueue(q client.Queue) queueSummary {
	return queueSummary{
		Name: q.Name, Topic: q.Topic, Ordered: q.Ordered,
		LeaseMs: q.Lease.Milliseconds(), MaxAttempts: q.MaxAttempts,
		BackoffMs: q.Backoff.Milliseconds(), MaxBackoffMs: q.MaxBackoff.Milliseconds(), DeadLetter: q.DeadLetter,
		JobTimeoutMs: q.JobTimeout.Milliseconds(), Paused: q.Paused,
	}
}

func (q queueSummary) settings() string {
	settings := fmt.Sprintf("topic %s, %s, lease %s, %s, backoff %s to %s, dead letters to %s",
		q.Topic, q.order(), exactMillis(q.LeaseMs), counted(q.MaxAttempts, "attempt"),
		exactMillis(q.BackoffMs), exactMillis(q.MaxBackoffMs), q.DeadLetter)
	if q.JobTimeoutMs != 0 {
		settings += ", job timeout " + q.jobTimeout()
	}
	return settings
}

func (q queueSummary) jobTimeout() string {
	if q.JobTimeoutMs == 0 {
		return "off"
	}
	return exactMillis(q.JobTimeoutMs)
}

func (q queueSummary) state() string {
	if q.Paused {
		return "paused"
	}
	return "active"
}

func (q queueSummary) order() string {
	if q.Ordered {
		return "ordered"
	}
	return "unordered"
}

type queueCreation struct {
	queueSummary
	Created bool `json:"created"`
}

func (c queueCreation) text(p *page) {
	if c.Created {
		p.linef("created queue %s: %s", c.Name, c.settings())
	} else {
		p.linef("queue %s already exists: %s", c.Name, c.settings())
	}
}

type queueAlteration struct{ queueSummary }

func (a queueAlteration) text(p *page) { p.linef("altered queue %s: %s", a.Name, a.settings()) }

type queueList []queueSummary

func (l queueList) text(p *page) {
	p.row("QUEUE", "TOPIC", "ORDER", "LEASE", "MAX-ATTEMPTS", "BACKOFF", "MAX-BACKOFF", "DEAD-LETTER",
		"JOB-TIMEOUT", "STATE")
	for _, q := range l {
		p.row(q.Name, q.Topic, q.order(), exactMillis(q.LeaseMs), q.MaxAttempts,
			exactMillis(q.BackoffMs), exactMillis(q.MaxBackoffMs), q.DeadLetter, q.jobTimeout(), q.state())
	}
}

type queueDescription struct {
	queueSummary
	Coordinator   string          `json:"coordinator"`
	Ready         int64           `json:"ready"`
	Leased        int64           `json:"leased"`
	Waiting       int64           `json:"waiting"`
	Dead          int64           `json:"dead"`
	OldestSeconds float64         `json:"oldest_seconds"`
	Skipped       int64           `json:"skipped"`
	BlockedCount  int64           `json:"blocked_count"`
	Blocked       []blockedKey    `json:"blocked"`
	Note          string          `json:"note"`
	LongRunning   *longRunningJob `json:"long_running"`
}

type longRunningJob struct {
	jobSummary
	Seconds float64 `json:"seconds"`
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
	description := queueDescription{
		queueSummary: summarizeQueue(d.Queue), Coordinator: d.Coordinator,
		Ready: d.Ready, Leased: d.Leased, Waiting: d.Waiting, Dead: d.Dead,
		OldestSeconds: seconds(d.Oldest), Skipped: d.Skipped,
		BlockedCount: d.BlockedCount, Blocked: convert(d.Blocked, describeBlockedKey), Note: d.Note,
	}
	if d.LongRunning != nil {
		description.LongRunning = &longRunningJob{summarizeJob(*d.LongRunning), seconds(d.LongRunningFor)}
	}
	return description
}

func describeBlockedKey(k client.BlockedKey) blockedKey {
	d := blockedKey{
		Partition: k.Partition, Offset: k.Offset, State: k.State, Failures: k.Failures, Reason: k.Reason,
		Worker: k.Worker, RetryInSeconds: seconds(k.RetryIn), Waiting: k.Waiting, label: string(k.Key),
	}
	// Every blocked key is a key, even if it could not be read.
	d.Key, d.KeyBase64 = textOrBase64(append([]byte{}, k.Key...))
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
		p.linef("skipped up to %s, lost, truncated or removed for size; every offset in a gap counts, even if unused",
			counted(d.Skipped, "message"))
	}
	if j := d.LongRunning; j != nil {
		p.linef("job %s has run unusually long: %s, with worker %s", j.Job, roundedSeconds(j.Seconds), cmp.Or(j.Worker, "-"))
	}
	if d.Paused {
		p.linef("the queue is paused, and hands out no jobs until quire queue resume %s", d.Name)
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
