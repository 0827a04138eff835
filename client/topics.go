package client

import (
	"context"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// A Topic is a named set of partitions.
type Topic struct {
	Name string
	// ID tells the topic from any other that has had or will have its name.
	ID int64
	TopicSettings

	layout int32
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

// A RetentionHold is what a queue keeps of a topic past its retention, because it has yet to
// finish those messages or, in its dead-letter topic, to redrive them.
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
	// Start is the earliest offset held, and End the next to be written.
	Start, End int64
	// Bookies holds the addresses now written to; none while it is idle.
	Bookies []string
	// Removed says that a resize has removed it. It takes no writes, and can be
	// read until retention has emptied it.
	Removed bool
	// Gaps are what it has lost from Start on, in order.
	Gaps []Gap
	// Err is set if the owner did not answer. Start and End are then those last
	// recorded.
	Err error
}

// Offsets is the range of offsets that one partition holds.
type Offsets struct {
	Partition int
	// Start is the earliest offset held, and End the next to be written.
	Start, End int64
}

// CreateTopic makes a topic and returns it with its defaults filled in. It fails
// with ErrTopicExists only if the topic is another's, not because of its own
// retries. After ErrUnavailable or cancellation the topic may or may not exist.
func (c *Client) CreateTopic(ctx context.Context, name string, settings TopicSettings) (Topic, error) {
	if err := checkTopicName(name); err != nil {
		return Topic{}, err
	}
	wanted, err := settings.encode()
	if err != nil {
		return Topic{}, err
	}
	request := &brokerapi.CreateTopicRequest{Name: name, Token: newID(), Settings: wanted}
	var topic *brokerapi.Topic
	err = c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.CreateTopic(ctx, request, call)
		return err
	})
	return topicFrom(topic), err
}

// AlterTopic changes those of a live topic's settings that are not zero, and
// returns the result. New replicas without a quorum take a majority. Replicas
// and retention apply to stored messages too, in the background. The number of
// partitions is for ResizeTopic to change.
func (c *Client) AlterTopic(ctx context.Context, name string, changes TopicSettings) (Topic, error) {
	wanted, err := changes.encode()
	if err != nil {
		return Topic{}, err
	}
	route, err := c.route(ctx, c.callCurrent, name)
	if err != nil {
		return Topic{}, err
	}
	request := &brokerapi.AlterTopicRequest{Topic: name, TopicID: topicFrom(route.Topic).ID, Settings: wanted}
	var topic *brokerapi.Topic
	err = c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.AlterTopic(ctx, request, call)
		return err
	})
	return topicFrom(topic), err
}

// ResizeTopic sets how many of a topic's partitions take writes, and returns the
// result once every partition has changed over. It moves no data: a removed
// partition can be read until retention has emptied it. Running producers follow,
// and keep each key's order. After ErrUnavailable or cancellation the topic may or
// may not have been resized.
func (c *Client) ResizeTopic(ctx context.Context, name string, partitions int) (Topic, error) {
	if partitions < 1 || partitions > limits.Partitions {
		return Topic{}, errorf(ErrInvalid, "a topic has 1 to %d partitions; got %d", limits.Partitions, partitions)
	}
	route, err := c.route(ctx, c.callCurrent, name)
	if err != nil {
		return Topic{}, err
	}
	var topic *brokerapi.Topic
	err = c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		topic, err = a.ResizeTopic(ctx, name, topicFrom(route.Topic).ID, int32(partitions), call)
		return err
	})
	return topicFrom(topic), err
}

// DeleteTopic deletes a topic and its messages. Its retries never delete a later
// topic of the same name. After ErrUnavailable or cancellation the topic may or
// may not exist.
func (c *Client) DeleteTopic(ctx context.Context, name string) error {
	route, err := c.route(ctx, c.callCurrent, name)
	if err != nil {
		return err
	}
	return c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.DeleteTopic(ctx, name, topicFrom(route.Topic).ID, call)
	})
}

// ListTopics returns every topic, in order of name.
func (c *Client) ListTopics(ctx context.Context) ([]Topic, error) {
	var topics []Topic
	err := c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		list, err := b.ListTopics(ctx)
		topics = convert(list, topicFrom)
		return err
	})
	return topics, err
}

// DescribeTopic returns a topic and the state of each partition, in order. It
// does not wait for a partition that is not being served: see
// PartitionDescription.Err.
func (c *Client) DescribeTopic(ctx context.Context, name string) (TopicDescription, error) {
	if err := checkTopicName(name); err != nil {
		return TopicDescription{}, err
	}
	var description TopicDescription
	err := c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		d, err := b.DescribeTopic(ctx, name)
		if err == nil {
			description = TopicDescription{Topic: topicFrom(d.Topic), Unwritable: d.Unwritable}
			description.Holds = convert(d.Holds, func(h *brokerapi.RetentionHold) RetentionHold {
				return RetentionHold{Queue: h.Queue, Bytes: h.Bytes}
			})
			description.Partitions = convert(d.Partitions, func(p *brokerapi.PartitionDescription) PartitionDescription {
				return partitionFrom(name, p)
			})
		}
		return err
	})
	return description, err
}

// Offsets returns the range that each partition of a topic holds, in order. A
// removed partition is listed while it holds anything. It waits for every
// partition's owner, so each End is past all that was readable when it was called.
func (c *Client) Offsets(ctx context.Context, topic string) ([]Offsets, error) {
	route, err := c.route(ctx, c.call, topic)
	if err != nil {
		return nil, err
	}
	current := topicFrom(route.Topic)
	found, err := c.seek(ctx, current, upTo(len(route.Owners)), nil)
	if err != nil {
		return nil, err
	}
	offsets := make([]Offsets, 0, len(found))
	for i, o := range found {
		if i < current.Partitions || o.StartOffset < o.EndOffset {
			offsets = append(offsets, Offsets{i, o.StartOffset, o.EndOffset})
		}
	}
	return offsets, nil
}

// seek returns the offsets of the given partitions, in order, searching for an
// append time if there is one. It asks again only about those that failed.
func (c *Client) seek(ctx context.Context, topic Topic, partitions []int, at *time.Time) ([]*brokerapi.Offsets, error) {
	var millis *int64
	if at != nil {
		// Rounding down errs on the side of reading a message rather than missing it.
		millis = new(at.UnixMilli())
	}
	found := make([]*brokerapi.Offsets, len(partitions))
	missing := upTo(len(partitions))
	return found, c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		answers, err := b.Seek(ctx, &brokerapi.SeekRequest{Queries: convert(missing, func(i int) *brokerapi.SeekQuery {
			return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: int32(partitions[i]), Time: millis}
		})})
		if err != nil {
			return err
		}
		if len(answers) != len(missing) {
			return errorf(ErrUnavailable, "a broker gave %d answers to %d queries", len(answers), len(missing))
		}
		var failed []int
		for i, answer := range answers {
			if found[missing[i]] = answer; answer.Error != nil {
				failed = append(failed, missing[i])
				if passing(err) {
					err = answer.Error
				}
			}
		}
		missing = failed
		return err
	})
}

func checkTopicName(name string) error {
	if err := limits.CheckName("topic", name); err != nil {
		return errorf(ErrInvalid, "%v", err)
	}
	return nil
}

func (t *Topic) checkPartition(partition int) error {
	if partition < 0 || partition >= t.Partitions {
		return errorf(ErrInvalid, "topic %q has no partition %d: its partitions are 0 to %d", t.Name, partition, t.Partitions-1)
	}
	return nil
}

func topicFrom(t *brokerapi.Topic) Topic {
	if t == nil || t.Settings == nil {
		return Topic{}
	}
	return Topic{Name: t.Name, ID: t.ID, layout: t.Layout, TopicSettings: settingsFrom(t.Settings)}
}

func partitionFrom(topic string, p *brokerapi.PartitionDescription) PartitionDescription {
	d := PartitionDescription{ID: int(p.ID), Owner: p.Owner, Start: p.StartOffset, End: p.EndOffset, Bookies: p.Bookies, Removed: p.Removed}
	for _, g := range p.Gaps {
		d.Gaps = append(d.Gaps, Gap{topic, d.ID, g.FirstOffset, g.NextOffset, GapReason(strings.ToLower(g.Reason.String()))})
	}
	if p.Error != nil {
		d.Err = public(p.Error)
	}
	return d
}

func convert[From, To any](from []From, f func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, item := range from {
		to[i] = f(item)
	}
	return to
}

// upTo returns 0 to n-1.
func upTo(n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = i
	}
	return all
}
