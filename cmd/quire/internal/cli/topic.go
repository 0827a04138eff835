package cli

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

// The words for no limit.
const (
	forever   = "forever"
	unlimited = "unlimited"
)

func newTopic() *cobra.Command {
	return commandGroup("topic", "Create, describe, change and delete topics",
		newTopicCreate(), newTopicList(), newTopicDescribe(), newTopicAlter(), newTopicResize(),
		newTopicCompact(), newTopicTruncate(), newTopicDelete())
}

func newTopicCreate() *cobra.Command {
	cmd := command("create TOPIC", "Create a topic")
	want := client.TopicSettings{Partitions: 1}
	flags := cmd.Flags()
	flags.Var(number{&want.Partitions, 1, limits.Partitions}, "partitions", "how many partitions")
	topicFlags(flags, &want, true)
	ifNotExists := flags.Bool("if-not-exists", false, "succeed if the topic exists, and leave it as it is")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		// The cluster would keep the setting for later, as Kafka's clients expect.
		if want.TombstoneRetention != 0 && !want.Compact {
			return usagef("--tombstone-retention needs --compact")
		}
		topic, err := c.CreateTopic(ctx, args[0], want)
		switch {
		case errors.Is(err, client.ErrTopicExists) && *ifNotExists:
			existing, err := c.DescribeTopic(ctx, args[0])
			if err != nil {
				return err
			}
			return show(topicCreation{summarizeTopic(existing.Topic), false})
		case err != nil:
			return invalidAsUsage(err)
		}
		return show(topicCreation{summarizeTopic(topic), true})
	})
	return cmd
}

func newTopicList() *cobra.Command {
	return listCommand[topicList]("List the topics", (*client.Client).ListTopics, summarizeTopic)
}

func newTopicDescribe() *cobra.Command {
	cmd := command("describe TOPIC", "Show a topic's settings and partitions")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeTopic(ctx, args[0])
		if err != nil {
			return c.suggestTopic(ctx, err, args[0])
		}
		return show(topicDescription{
			topicSummary: summarizeTopic(found.Topic),
			Unwritable:   found.Unwritable,
			Partitions:   convert(found.Partitions, describePartition),
			Holds:        convert(found.Holds, func(h client.RetentionHold) retentionHold { return retentionHold(h) }),
		})
	})
	return cmd
}

func newTopicAlter() *cobra.Command {
	cmd := command("alter TOPIC", "Change a live topic's settings",
		"Those not given stay as they are, except that new replicas take a majority as their",
		"quorum. Replicas and retention apply to stored messages too. To change the",
		"number of partitions, use topic resize.")
	var changes client.TopicSettings
	topicFlags(cmd.Flags(), &changes, false)
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if cmd.Flags().Changed("quorum") && changes.Quorum == 0 && changes.Replicas == 0 {
			found, err := c.DescribeTopic(ctx, args[0])
			if err != nil {
				return c.suggestTopic(ctx, err, args[0])
			}
			changes.Quorum = found.Topic.Replicas/2 + 1
		}
		var topic client.Topic
		var err error
		switch stops := cmd.Flags().Changed("compact") && !changes.Compact; {
		case stops && changes != client.TopicSettings{}:
			return usagef("give --compact=false by itself")
		case stops:
			topic, err = c.StopCompaction(ctx, args[0])
		case changes == client.TopicSettings{}:
			return usagef("give a setting to change, such as --replicas or --retention")
		default:
			topic, err = c.AlterTopic(ctx, args[0], changes)
		}
		if err != nil {
			return invalidAsUsage(c.suggestTopic(ctx, err, args[0]))
		}
		return show(topicChange{summarizeTopic(topic), "altered"})
	})
	return cmd
}

func newTopicResize() *cobra.Command {
	cmd := command("resize TOPIC --partitions TOTAL", "Add or remove a live topic's partitions",
		"No messages move, and running producers and consumers follow. A removed partition",
		"takes no writes, and can be read until retention has emptied it.")
	force := cmd.Flags().Bool("force", false,
		"remove partitions although Kafka clients, which cannot read them, use the topic")
	var total int
	cmd.Flags().Var(number{&total, 1, limits.Partitions}, "partitions", "the `TOTAL` that take writes from now on")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if total == 0 {
			return usagef("--partitions is required")
		}
		resize := c.ResizeTopic
		if *force {
			resize = c.ForceResizeTopic
		}
		topic, err := resize(ctx, args[0], total)
		if err != nil {
			return c.suggestTopic(ctx, err, args[0])
		}
		return show(topicChange{summarizeTopic(topic), "resized"})
	})
	return cmd
}

func newTopicCompact() *cobra.Command {
	cmd := command("compact TOPIC", "Compact a topic now",
		"It returns when all that was stored before it is compacted. The topic must have",
		"been created or altered with --compact.")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.CompactTopic(ctx, args[0]); err != nil {
			return c.suggestTopic(ctx, err, args[0])
		}
		return sayf("compacted topic %s", args[0])
	})
	return cmd
}

func newTopicTruncate() *cobra.Command {
	cmd := command("truncate TOPIC --before POSITION", "Drop a topic's earlier messages",
		"They cannot be read from then on, and are erased from the bookies within an hour.")
	var before positionValue
	positionFlag(cmd, &before, "before", "where each partition is to start")
	var partition int
	partitionFlag(cmd, &partition, "truncate only this partition")
	confirm, show := confirmFlag(cmd), jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if !cmd.Flags().Changed("before") {
			return usagef("--before is required")
		}
		if err := confirm(fmt.Sprintf("Drop the messages of topic %s before %s?", args[0], before.text)); err != nil {
			return err
		}
		held, err := c.TruncateTopic(ctx, args[0], before.Position, partitionList(partition)...)
		if err != nil {
			return c.suggestTopic(ctx, err, args[0])
		}
		return show(truncation(convert(held, func(o client.Offsets) partitionRange { return partitionRange(o) })))
	})
	return cmd
}

type partitionRange struct {
	Partition int   `json:"partition"`
	Start     int64 `json:"start"`
	End       int64 `json:"end"`
}

type truncation []partitionRange

func (t truncation) text(p *page) {
	p.row("PARTITION", "START", "END")
	for _, r := range t {
		p.row(r.Partition, r.Start, r.End)
	}
}

func newTopicDelete() *cobra.Command {
	cmd := command("delete TOPIC", "Delete a topic and its messages")
	confirm := confirmFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := confirm("Delete topic " + args[0] + " and all its messages, with any queues on it?"); err != nil {
			return err
		}
		if err := c.DeleteTopic(ctx, args[0]); err != nil {
			return err
		}
		return sayf("deleted topic %s", args[0])
	})
	return cmd
}

// topicFlags defines the settings that a topic is created with and can later change. One that is not given stays zero,
// and so is left to the cluster.
func topicFlags(flags *pflag.FlagSet, s *client.TopicSettings, creating bool) {
	define := settingDefiner(flags, creating)
	sizeLimit := func(bytes *int64) pflag.Value {
		return positive{orWord[int64]{(*units.Size)(bytes), unlimited, bytes, client.Unlimited}}
	}
	define(number{&s.Replicas, 1, limits.Replicas},
		"replicas", "how many bookies store each message", "3; 1 on an all-in-one server")
	define(orWord[int]{number{&s.Quorum, 1, limits.Replicas}, "majority", &s.Quorum, 0},
		"quorum", "how many must have a message before it is acknowledged", "majority")
	define(messageSize{&s.MaxMessageBytes},
		"max-message-size", "the limit on a message's key, value and headers together", "8MiB")
	define(positive{orWord[time.Duration]{(*units.Duration)(&s.Retention), forever, &s.Retention, client.Forever}},
		"retention", "how long to keep a message, or "+forever, "7d; forever with --compact")
	define(sizeLimit(&s.RetentionBytes),
		"retention-size", "how much of each partition's newest data to keep, or "+unlimited, unlimited)
	define(choice[client.Durability]{&s.Durability, map[string]client.Durability{
		"synced": client.DurabilitySynced, "buffered": client.DurabilityBuffered,
	}}, "durability", "confirm a message once it is synced, or once it is buffered by the operating system", "synced")
	define(orWord[int64]{messageCount{&s.SyncCount}, unlimited, &s.SyncCount, client.Unlimited},
		"sync-count", "sync a buffered partition after so many messages, or "+unlimited, unlimited)
	define(sizeLimit(&s.SyncBytes),
		"sync-size", "sync a buffered partition after so much data, or "+unlimited, unlimited)
	define(positiveDuration(&s.SyncInterval),
		"sync-interval", "sync a buffered message within this time, at most 1h", "1s")
	flags.BoolVar(&s.Compact, "compact", false,
		"keep only each key's last message; this lifts the limits on retention, unless they are given too")
	define(positiveDuration(&s.CompactInterval), "compact-interval", "how often to compact", "1h")
	define(positiveDuration(&s.TombstoneRetention),
		"tombstone-retention", "how long to keep a null value once its key's earlier values are gone", "1d")
}

type messageSize struct{ value *int }

func (m messageSize) Set(text string) error {
	var size units.Size
	if err := size.Set(text); err != nil {
		return err
	}
	if size < 1 || size > limits.MessageBytes {
		return fmt.Errorf("want from 1 byte to the limit of %s", units.Size(limits.MessageBytes))
	}
	*m.value = int(size)
	return nil
}

func (m messageSize) String() string { return units.Size(*m.value).String() }
func (messageSize) Type() string     { return "SIZE" }

type messageCount struct{ value *int64 }

func (c messageCount) Set(text string) (err error) {
	if *c.value, err = strconv.ParseInt(text, 10, 64); err != nil || *c.value < 1 {
		return errors.New("want a whole number, at least 1")
	}
	return nil
}

func (c messageCount) String() string { return strconv.FormatInt(*c.value, 10) }
func (messageCount) Type() string     { return "N" }

type topicSummary struct {
	Name           string     `json:"name"`
	Partitions     int        `json:"partitions"`
	Replicas       int        `json:"replicas"`
	Quorum         int        `json:"quorum"`
	MaxMessageSize units.Size `json:"max_message_size"`
	// A limit that the topic does not have is null.
	RetentionMillis *int64            `json:"retention_ms"`
	RetentionSize   *units.Size       `json:"retention_size"`
	Durability      client.Durability `json:"durability"`
	// A synced topic has none of these three limits.
	SyncCount          *int64      `json:"sync_count"`
	SyncSize           *units.Size `json:"sync_size"`
	SyncIntervalMillis *int64      `json:"sync_interval_ms"`
	Compact            bool        `json:"compact"`
	// Only a compacted topic has these two.
	CompactIntervalMillis    *int64 `json:"compact_interval_ms"`
	TombstoneRetentionMillis *int64 `json:"tombstone_retention_ms"`
}

func summarizeTopic(t client.Topic) topicSummary {
	s := topicSummary{
		Name: t.Name, Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum,
		MaxMessageSize: units.Size(t.MaxMessageBytes), Durability: t.Durability,
	}
	if t.Retention != client.Forever {
		s.RetentionMillis = new(t.Retention.Milliseconds())
	}
	if t.RetentionBytes != client.Unlimited {
		s.RetentionSize = new(units.Size(t.RetentionBytes))
	}
	if s.Compact = t.Compact; t.Compact {
		s.CompactIntervalMillis = new(t.CompactInterval.Milliseconds())
		s.TombstoneRetentionMillis = new(t.TombstoneRetention.Milliseconds())
	}
	if t.Durability != client.DurabilityBuffered {
		return s
	}
	s.SyncIntervalMillis = new(t.SyncInterval.Milliseconds())
	if t.SyncCount != client.Unlimited {
		s.SyncCount = &t.SyncCount
	}
	if t.SyncBytes != client.Unlimited {
		s.SyncSize = new(units.Size(t.SyncBytes))
	}
	return s
}

func (s topicSummary) durability() string {
	if s.SyncIntervalMillis == nil {
		return string(s.Durability)
	}
	var bounds []string
	if s.SyncCount != nil {
		bounds = append(bounds, counted(*s.SyncCount, "message"))
	}
	if s.SyncSize != nil {
		bounds = append(bounds, s.SyncSize.String())
	}
	bounds = append(bounds, exactMillis(*s.SyncIntervalMillis))
	return fmt.Sprintf("%s (synced after %s)", s.Durability, strings.Join(bounds, " or "))
}

func (s topicSummary) retention() string {
	if s.RetentionMillis == nil {
		return forever
	}
	return exactMillis(*s.RetentionMillis)
}

func (s topicSummary) retentionSize() string {
	if s.RetentionSize == nil {
		return unlimited
	}
	return s.RetentionSize.String()
}

func (s topicSummary) settings() string {
	text := fmt.Sprintf("%s, %s, quorum %d, %s, messages up to %s, retention %s",
		counted(s.Partitions, "partition"), counted(s.Replicas, "replica"), s.Quorum, s.durability(),
		s.MaxMessageSize, s.retention())
	if s.RetentionSize != nil {
		text += fmt.Sprintf(", retention size %s a partition", s.RetentionSize)
	}
	if s.Compact {
		text += fmt.Sprintf(", compacted every %s, tombstones kept %s",
			exactMillis(*s.CompactIntervalMillis), exactMillis(*s.TombstoneRetentionMillis))
	}
	return text
}

type topicCreation struct {
	topicSummary
	Created bool `json:"created"`
}

func (c topicCreation) text(p *page) {
	if c.Created {
		p.linef("created topic %s: %s", c.Name, c.settings())
	} else {
		p.linef("topic %s exists: %s", c.Name, c.settings())
	}
}

type topicChange struct {
	topicSummary
	verb string
}

func (c topicChange) text(p *page) { p.linef("%s topic %s: %s", c.verb, c.Name, c.settings()) }

type topicList []topicSummary

func (l topicList) text(p *page) {
	p.row("TOPIC", "PARTITIONS", "REPLICAS", "QUORUM", "DURABILITY", "MAX-MESSAGE", "RETENTION", "RETENTION-SIZE",
		"COMPACT")
	for _, t := range l {
		p.row(t.Name, t.Partitions, t.Replicas, t.Quorum, t.Durability, t.MaxMessageSize, t.retention(), t.retentionSize(),
			t.Compact)
	}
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
	// OpenTransaction is null unless one holds the partition's readers up.
	OpenTransaction *openTransaction `json:"open_transaction"`
}

type openTransaction struct {
	TransactionalID string  `json:"transactional_id"`
	FirstOffset     int64   `json:"first_offset"`
	AgeSeconds      float64 `json:"age_seconds"`
	TimeoutMillis   int64   `json:"timeout_ms"`
}

type gapDescription struct {
	First  int64            `json:"first"`
	Next   int64            `json:"next"`
	Reason client.GapReason `json:"reason"`
	text   string
}

func describePartition(p client.PartitionDescription) partitionDescription {
	d := partitionDescription{
		ID: p.ID, Owner: p.Owner, Start: p.Start, End: p.End, Bookies: orEmpty(p.Bookies), Removed: p.Removed,
		Gaps: convert(p.Gaps, func(g client.Gap) gapDescription {
			return gapDescription{g.First, g.Next, g.Reason, g.Error()}
		}),
	}
	if t := p.OpenTransaction; t != nil {
		d.OpenTransaction = &openTransaction{t.TransactionalID, t.FirstOffset, seconds(t.Age), t.Timeout.Milliseconds()}
	}
	if p.Err != nil {
		d.Error = p.Err.Error()
	}
	return d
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
		if t := part.OpenTransaction; t != nil {
			p.linef("partition %d is not read from offset %d on: a transaction of %q has been open for %s, and times out at %s",
				part.ID, t.FirstOffset, t.TransactionalID, roundedSeconds(t.AgeSeconds), exactMillis(t.TimeoutMillis))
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
