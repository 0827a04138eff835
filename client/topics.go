package client

import (
	"context"
	"math"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/xslices"
)

// Unlimited is the size or count that is never reached.
const Unlimited int64 = math.MaxInt64

// Durability says when a bookie confirms a message.
type Durability string

const (
	// DurabilitySynced confirms a message once it is synced to disk.
	DurabilitySynced Durability = "synced"
	// DurabilityBuffered confirms a message once the operating system has it, and syncs it soon after. The death of a
	// process loses nothing. A power cut may lose what was not yet synced, and readers then get a Gap.
	DurabilityBuffered Durability = "buffered"
)

// TopicSettings say how a topic stores its messages. Zero takes the default in CreateTopic, and leaves a setting as it
// is in AlterTopic.
type TopicSettings struct {
	// Partitions is from 1, the default, to 10,000. ResizeTopic changes it. It does not count removed partitions.
	Partitions int
	// Replicas is how many bookies store each message, from 1 to 9. The default is 3, or 1 on an all-in-one server.
	Replicas int
	// Quorum is how many of them must have confirmed a message before it is acknowledged. The default is a majority.
	Quorum int
	// MaxMessageBytes bounds a message's key, value and headers together. It is at most, and by default, 8 MiB.
	MaxMessageBytes int
	// Retention is how long a message is kept after it is stored: from 1s to 100 years, or Forever. The default is 7 days.
	Retention time.Duration
	// RetentionBytes keeps at least this much of each partition's newest stored data, age permitting, and little more. The
	// default is Unlimited.
	RetentionBytes int64

	// Durability defaults to DurabilitySynced. Changing to that clears the next three.
	Durability Durability
	// A buffered partition is synced after SyncCount messages, SyncBytes stored bytes or SyncInterval, whichever comes
	// first. The first two are Unlimited by default. The interval is from a millisecond to an hour, and by default a
	// second. All are zero for a synced topic.
	SyncCount, SyncBytes int64
	SyncInterval         time.Duration

	// Compact keeps only each key's last message in each partition, at its offset. Every message must then have a key,
	// and one with a nil value is a tombstone, which deletes its key. Turning it on makes Retention default to Forever and
	// RetentionBytes to Unlimited, in AlterTopic too. StopCompaction turns it off.
	Compact bool
	// CompactInterval is how often the topic is compacted, by default every hour. TombstoneRetention is how long a
	// tombstone is kept once its key's earlier values are gone, by default a day. Each is at least a second. A topic that
	// is not compacted has no interval, and keeps any TombstoneRetention for when it is.
	CompactInterval, TombstoneRetention time.Duration
}

// A Topic is a named set of partitions.
type Topic struct {
	Name string
	// ID tells the topic from any other that has had or will have its name.
	ID int64
	TopicSettings
}

// A TopicDescription is a topic and the state of its partitions.
type TopicDescription struct {
	Topic      Topic
	Partitions []PartitionDescription
	// Unwritable says which partitions cannot be written and why. It is empty if all can.
	Unwritable string
	// Holds are the queues that keep messages past the topic's retention, the largest first.
	Holds []RetentionHold
}

// A RetentionHold is what a queue keeps of a topic past its retention, because it has yet to finish those messages or,
// in its dead-letter topic, to redrive them.
type RetentionHold struct {
	Queue string
	// Bytes is about how much they take in one replica.
	Bytes int64
}

// A PartitionDescription is the state of one partition.
type PartitionDescription struct {
	ID int
	// Owner is the address of the broker that serves it; empty while none does.
	Owner string
	// Start is the earliest offset held. End is the next to be written, or the first of an open transaction.
	Start, End int64
	// Bookies holds the addresses now written to; none while it is idle.
	Bookies []string
	// Removed says that a resize has removed it. It takes no writes, and can be read until retention has emptied it.
	Removed bool
	// Gaps are what it has lost from Start on, in order.
	Gaps []Gap
	// OpenTransaction is set while a transaction holds the partition's readers up.
	OpenTransaction *OpenTransaction
	// Err is set if the owner did not answer. Start and End are then those last recorded.
	Err error
}

// An OpenTransaction is the oldest that is open in a partition. Nothing is read from its first message on until it
// ends.
type OpenTransaction struct {
	// TransactionalID is the id of its transactor, or of its Kafka producer.
	TransactionalID string
	FirstOffset     int64
	// Age is how long ago it began. The cluster aborts it at Timeout.
	Age, Timeout time.Duration
}

// Offsets is the range of offsets that one partition holds.
type Offsets struct {
	Partition int
	// Start is the earliest offset held, and End the next to be written.
	Start, End int64
}

// CreateTopic makes a topic and returns it with its defaults filled in. It fails with ErrTopicExists only if the topic
// is another's, not because of its own retries. After ErrUnavailable or cancellation the topic may or may not exist.
func (c *Client) CreateTopic(ctx context.Context, name string, settings TopicSettings) (Topic, error) {
	if err := errs.CheckName("topic", name); err != nil {
		return Topic{}, err
	}
	wanted, err := settings.encode()
	if err != nil {
		return Topic{}, err
	}
	request := &brokerapi.CreateTopicRequest{Name: name, Token: conn.NewID(), Settings: wanted}
	var topic *brokerapi.Topic
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.CreateTopic(ctx, request, call)
		return err
	})
	return topicFrom(topic), err
}

// AlterTopic changes those of a live topic's settings that are not zero, and returns the result. New replicas without a
// quorum take a majority. Replicas and retention apply to stored messages too, in the background. The number of
// partitions is for ResizeTopic to change.
func (c *Client) AlterTopic(ctx context.Context, name string, changes TopicSettings) (Topic, error) {
	wanted, err := changes.encode()
	if err != nil {
		return Topic{}, err
	}
	return c.alterTopic(ctx, name, wanted)
}

// StopCompaction makes a compacted topic keep every message from now on, for as long as its retention says.
func (c *Client) StopCompaction(ctx context.Context, name string) (Topic, error) {
	return c.alterTopic(ctx, name, &brokerapi.TopicSettings{Compact: new(false)})
}

func (c *Client) alterTopic(ctx context.Context, name string, wanted *brokerapi.TopicSettings) (Topic, error) {
	route, err := c.conn.UpToDate().LookupTopic(ctx, name, 0)
	if err != nil {
		return Topic{}, err
	}
	request := &brokerapi.AlterTopicRequest{Topic: name, TopicID: route.Topic.ID, Settings: wanted}
	var topic *brokerapi.Topic
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.AlterTopic(ctx, request, call)
		return err
	})
	return topicFrom(topic), err
}

// ResizeTopic sets how many of a topic's partitions take writes, and returns the result once every partition has
// changed over. It moves no data: a removed partition can be read until retention has emptied it. Running producers
// follow, and keep each key's order. After ErrUnavailable or cancellation the topic may or may not have been resized.
//
// It fails with ErrInvalid if it would remove partitions of a topic that Kafka clients have used, since they cannot
// read a removed partition.
func (c *Client) ResizeTopic(ctx context.Context, name string, partitions int) (Topic, error) {
	return c.resizeTopic(ctx, name, partitions, false)
}

// ForceResizeTopic is ResizeTopic, but also removes partitions of a topic that Kafka clients have used.
func (c *Client) ForceResizeTopic(ctx context.Context, name string, partitions int) (Topic, error) {
	return c.resizeTopic(ctx, name, partitions, true)
}

func (c *Client) resizeTopic(ctx context.Context, name string, partitions int, force bool) (Topic, error) {
	if partitions < 1 || partitions > limits.Partitions {
		return Topic{}, errs.New(ErrInvalid, "a topic has 1 to %d partitions; got %d", limits.Partitions, partitions)
	}
	route, err := c.conn.UpToDate().LookupTopic(ctx, name, 0)
	if err != nil {
		return Topic{}, err
	}
	var topic *brokerapi.Topic
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.ResizeTopic(ctx, name, route.Topic.ID, int32(partitions), force, call)
		return err
	})
	return topicFrom(topic), err
}

// DeleteTopic deletes a topic and its messages. Its retries never delete a later topic of the same name. After
// ErrUnavailable or cancellation the topic may or may not exist.
func (c *Client) DeleteTopic(ctx context.Context, name string) error {
	route, err := c.conn.UpToDate().LookupTopic(ctx, name, 0)
	if err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.DeleteTopic(ctx, name, route.Topic.ID, call)
	})
}

// TruncateTopic drops the messages before a position, in the given partitions or else in all, and returns the range
// that each then holds. A reader or a group that has yet to read them gets a Gap, and a queue counts them as skipped.
// It finds the offsets once, so its retries drop no later message. If a partition does not reach the position, or has
// a transaction before it that stays open for a second, it fails with ErrOffsetOutOfRange and drops nothing.
func (c *Client) TruncateTopic(
	ctx context.Context, name string, before Position, partitions ...int,
) ([]Offsets, error) {
	topic, ranges, err := c.locate(ctx, name, before, partitions)
	if err != nil {
		return nil, err
	}
	err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) error {
		starts, err := b.TruncateTopic(ctx, name, topic.ID, startsOf(ranges))
		for i, start := range starts[:min(len(starts), len(ranges))] {
			ranges[i].Start, ranges[i].End = start.Offset, max(ranges[i].End, start.Offset)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return ranges, nil
}

// CompactTopic compacts a compacted topic now. It returns once that is done for every message that was stored before
// the call, which may take longer than Config.Timeout, and includes the wait for open transactions. It fails with
// ErrInvalid if a queue has yet to finish one of those messages. If ctx ends first, the compaction goes on.
func (c *Client) CompactTopic(ctx context.Context, name string) error {
	topic, ranges, err := c.locate(ctx, name, Latest(), nil)
	for done := false; err == nil && !done; {
		err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) (err error) {
			done, err = b.CompactTopic(ctx, name, topic.ID, startsOf(ranges))
			return err
		})
	}
	return err
}

// locate returns the range from a position to the end of what is written, in the given partitions or else in all.
func (c *Client) locate(ctx context.Context, name string, p Position, partitions []int) (conn.Topic, []Offsets, error) {
	route, err := c.conn.UpToDate().LookupTopic(ctx, name, 0)
	if err != nil {
		return conn.Topic{}, nil, err
	}
	topic := conn.TopicFrom(route.Topic)
	if partitions, err = fetch.Choose(name, partitions, len(route.Owners)); err != nil {
		return topic, nil, err
	}
	p.inner.Uncommitted = true
	bounds, err := fetch.Locate(ctx, c.conn, topic, partitions, p.inner)
	ranges := make([]Offsets, len(bounds))
	for i, b := range bounds {
		ranges[i] = Offsets{partitions[i], b.From, b.End}
	}
	return topic, ranges, err
}

func startsOf(ranges []Offsets) []*brokerapi.PartitionOffset {
	return xslices.Map(ranges, func(o Offsets) *brokerapi.PartitionOffset {
		return &brokerapi.PartitionOffset{Partition: int32(o.Partition), Offset: o.Start}
	})
}

// ListTopics returns every topic, in order of name.
func (c *Client) ListTopics(ctx context.Context) ([]Topic, error) {
	topics, err := list(ctx, c.conn, pagedClient.ListTopics)
	return xslices.Map(topics, topicFrom), err
}

// DescribeTopic returns a topic and the state of each partition, in order. It does not wait for a partition that is not
// being served: see PartitionDescription.Err.
func (c *Client) DescribeTopic(ctx context.Context, name string) (description TopicDescription, err error) {
	if err := errs.CheckName("topic", name); err != nil {
		return TopicDescription{}, err
	}
	err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) error {
		d, err := b.DescribeTopic(ctx, name)
		if err == nil {
			description = topicDescriptionFrom(name, d)
		}
		return err
	})
	return description, err
}

// Offsets returns the range that each partition of a topic holds, in order. A removed partition is listed while it
// holds anything. It waits for every partition's owner, so each End is past all that was readable when it was called.
func (c *Client) Offsets(ctx context.Context, topic string) ([]Offsets, error) {
	route, err := c.conn.LookupTopic(ctx, topic, 0)
	if err != nil {
		return nil, err
	}
	current := conn.TopicFrom(route.Topic)
	bounds, err := fetch.LocateUnchecked(ctx, c.conn, current, xslices.Range(len(route.Owners)), fetch.Earliest)
	var offsets []Offsets
	for partition, s := range bounds {
		if partition < current.Partitions || s.From < s.End {
			offsets = append(offsets, Offsets{partition, s.From, s.End})
		}
	}
	return offsets, err
}

// noLimit is the protocol's word for both Forever and Unlimited.
const noLimit = -1

// encode refuses only what the protocol would misread. The broker judges the rest.
func (s TopicSettings) encode() (*brokerapi.TopicSettings, error) {
	for _, n := range []int{s.Partitions, s.Replicas, s.Quorum, s.MaxMessageBytes} {
		if n != int(int32(n)) {
			return nil, errs.New(ErrInvalid,
				"topic setting %d is out of range: the limits are %d partitions, %d replicas and %d MiB a message",
				n, limits.Partitions, limits.Replicas, limits.MessageBytes>>20)
		}
	}
	switch {
	case s.Retention != 0 && s.Retention < time.Millisecond:
		return nil, errs.New(ErrInvalid, "retention must be at least 1s; got %v", s.Retention)
	case s.CompactInterval != 0 && s.CompactInterval < time.Second,
		s.TombstoneRetention != 0 && s.TombstoneRetention < time.Second:
		return nil, errs.New(ErrInvalid, "the compaction interval and the tombstone retention must be at least 1s")
	case s.RetentionBytes < 0:
		return nil, errs.New(ErrInvalid, "the retention size cannot be %d bytes", s.RetentionBytes)
	case s.SyncCount < 0 || s.SyncBytes < 0:
		return nil, errs.New(ErrInvalid, "the sync count and size cannot be negative; got %d and %d",
			s.SyncCount, s.SyncBytes)
	case s.SyncInterval != 0 && (s.SyncInterval < time.Millisecond || s.SyncInterval > limits.SyncInterval):
		return nil, errs.New(ErrInvalid, "the sync interval must be from 1ms to 1h; got %v", s.SyncInterval)
	}
	encoded := &brokerapi.TopicSettings{
		Partitions:      int32(s.Partitions),
		Replicas:        int32(s.Replicas),
		Quorum:          int32(s.Quorum),
		MaxMessageBytes: int32(s.MaxMessageBytes),
		RetentionMs:     s.Retention.Milliseconds(),
		RetentionBytes:  encodeLimit(s.RetentionBytes),
		SyncCount:       encodeLimit(s.SyncCount),
		SyncBytes:       encodeLimit(s.SyncBytes),
		SyncIntervalMs:  s.SyncInterval.Milliseconds(),

		CompactIntervalMs:    s.CompactInterval.Milliseconds(),
		TombstoneRetentionMs: s.TombstoneRetention.Milliseconds(),
	}
	if s.Compact {
		encoded.Compact = new(true)
	}
	if s.Retention == Forever {
		encoded.RetentionMs = noLimit
	}
	switch s.Durability {
	case "":
	case DurabilitySynced:
		encoded.Durability = brokerapi.Durability_SYNCED
	case DurabilityBuffered:
		encoded.Durability = brokerapi.Durability_BUFFERED
	default:
		return nil, errs.New(ErrInvalid, "durability is %q or %q; got %q", DurabilitySynced, DurabilityBuffered, s.Durability)
	}
	return encoded, nil
}

func encodeLimit(limit int64) int64 {
	if limit == Unlimited {
		return noLimit
	}
	return limit
}

func limitFrom(encoded int64) int64 {
	if encoded <= 0 {
		return Unlimited
	}
	return encoded
}

func topicFrom(t *brokerapi.Topic) Topic {
	if t == nil || t.Settings == nil {
		return Topic{}
	}
	return Topic{t.Name, t.ID, settingsFrom(t.Settings)}
}

func settingsFrom(encoded *brokerapi.TopicSettings) TopicSettings {
	s := TopicSettings{
		Partitions:      int(encoded.Partitions),
		Replicas:        int(encoded.Replicas),
		Quorum:          int(encoded.Quorum),
		MaxMessageBytes: int(encoded.MaxMessageBytes),
		Retention:       Forever,
		RetentionBytes:  limitFrom(encoded.RetentionBytes),
		Durability:      DurabilitySynced,

		Compact:            encoded.GetCompact(),
		CompactInterval:    milliseconds(encoded.CompactIntervalMs),
		TombstoneRetention: milliseconds(encoded.TombstoneRetentionMs),
	}
	if encoded.RetentionMs > 0 {
		s.Retention = milliseconds(encoded.RetentionMs)
	}
	if encoded.Durability == brokerapi.Durability_BUFFERED {
		s.Durability = DurabilityBuffered
		s.SyncInterval = milliseconds(encoded.SyncIntervalMs)
		s.SyncCount, s.SyncBytes = limitFrom(encoded.SyncCount), limitFrom(encoded.SyncBytes)
	}
	return s
}

func topicDescriptionFrom(name string, d *brokerapi.TopicDescription) TopicDescription {
	holds := xslices.Map(d.Holds, func(h *brokerapi.RetentionHold) RetentionHold { return RetentionHold(*h) })
	description := TopicDescription{Topic: topicFrom(d.Topic), Unwritable: d.Unwritable, Holds: holds}
	for _, p := range d.Partitions {
		partition := PartitionDescription{
			ID: int(p.ID), Owner: p.Owner, Start: p.StartOffset, End: p.EndOffset, Bookies: p.Bookies, Removed: p.Removed,
			Gaps: xslices.Map(p.Gaps, func(g *brokerapi.Gap) Gap { return gapFrom(name, int(p.ID), g) }),
		}
		if open := p.OpenTransaction; open != nil {
			partition.OpenTransaction = &OpenTransaction{
				TransactionalID: open.ID, FirstOffset: open.FirstOffset,
				Age: time.Duration(open.AgeMs) * time.Millisecond, Timeout: time.Duration(open.TimeoutMs) * time.Millisecond,
			}
		}
		if p.Error != nil {
			partition.Err = errs.Translate(p.Error)
		}
		description.Partitions = append(description.Partitions, partition)
	}
	return description
}
