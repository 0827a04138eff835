// Package producer batches messages and gets them stored.
//
// Callers add messages to a buffer, which is all that they share with the producer's one sender goroutine. The sender
// moves batches into each partition's window (package sequence), packs them into requests, and retries them. Another
// goroutine runs the callbacks. Resizes are followed in resize.go, and failing partitions avoided in failover.go.
//
// The invariants: a partition stores messages in the order in which they were accepted; a message is reported as not
// stored only if no attempt has stored it or ever can; each callback runs once; and a flush returns nil only if every
// message before it was stored.
//
// A transactional producer takes its id from each transaction in turn, and never another. Its first failure closes it,
// because that transaction must abort.
package producer

import (
	"context"
	"errors"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

var errClosed = errs.New(errs.Closed, "producer is closed")

// Config is client.ProducerConfig, checked and with its defaults filled in.
type Config struct {
	Acks                    brokerapi.Acks
	Codec                   record.Codec
	BatchBytes, BufferBytes int
	Linger                  time.Duration
	AllowDuplicates         bool
	// Transactional is set if every message is in a transaction, which SetTransaction names.
	Transactional bool
	// Repartition, if set, chooses a queued message's partition again after a resize.
	Repartition func(r record.Record, partitions int) int
}

// A Callback is told the outcome of a message. It is an interface so that the user's function needs no closure.
type Callback interface {
	Done(partition int, offset int64, err error)
}

// anyPartition is the destination of a movable message: one that may be stored in any partition.
const anyPartition = -1

// A Destination is where a message is to go. The zero value leaves that to the key or the partitioner.
type Destination struct {
	Partition int
	// Pinned is set if the caller chose the partition, so that no resize changes it.
	Pinned bool
}

// resolve returns where a message goes in a topic's layout.
func (d Destination) resolve(topic *conn.Topic, key []byte, partitioner func(int) int) (Destination, error) {
	switch {
	case d.Pinned:
	case partitioner != nil:
		d.Partition = partitioner(topic.Partitions)
	case key != nil:
		return Destination{Partition: int(record.Partition(key, int32(topic.Partitions)))}, nil
	default:
		return Destination{Partition: anyPartition}, nil
	}
	return d, errs.CheckPartition(topic.Name, d.Partition, topic.Partitions)
}

// A Producer writes to one topic, and is safe for concurrent use.
type Producer struct {
	client *conn.Client
	buffer *buffer
	sender *sender
	task   *conn.Task
}

// New starts a producer. ctx bounds only this call.
func New(ctx context.Context, c *conn.Client, topic string, cfg Config) (*Producer, error) {
	s, err := newSender(ctx, c, topic, cfg)
	if err != nil {
		return nil, err
	}
	task, err := c.Start(s.run)
	return &Producer{client: c, buffer: s.buffer, sender: s, task: task}, err
}

// Topic returns the topic that messages are now routed by.
func (p *Producer) Topic() *conn.Topic { return p.buffer.topic.Load() }

// SetTransaction puts later messages in a transaction. Every message of the one before it must have its outcome.
func (p *Producer) SetTransaction(t *brokerapi.Transactor) { p.sender.transaction.Store(t) }

// Send copies a record into the buffer. partitioner may be nil. Otherwise it is given the number of partitions, and
// returns the record's partition. After an error the record is not stored, and done is not called.
func (p *Producer) Send(
	ctx context.Context, r *record.Record, to Destination, partitioner func(int) int, done Callback,
) error {
	topic := p.Topic()
	unknownPartition := to.Pinned && to.Partition >= topic.Partitions
	refused := lacksKey(r, topic) || p.needsSynced(topic)
	if r.Check(int(topic.Settings.MaxMessageBytes)) != nil || unknownPartition || refused {
		if err := p.recheck(ctx, r); err != nil {
			return errs.WrapNotStored(err)
		}
	}
	// If a resize comes between resolve and add, add takes nothing, and the record is routed again by the new layout.
	for added := false; !added; {
		topic = p.Topic()
		resolved, err := to.resolve(topic, r.Key, partitioner)
		if err == nil {
			added, err = p.buffer.add(ctx, topic.Layout, resolved, r, done)
		}
		if err != nil {
			return errs.WrapNotStored(err)
		}
	}
	return nil
}

func lacksKey(r *record.Record, topic *conn.Topic) bool {
	return r.Key == nil && topic.Settings.GetCompact()
}

func (p *Producer) needsSynced(topic *conn.Topic) bool {
	return p.buffer.cfg.Transactional && topic.Settings.GetDurability() == brokerapi.Durability_BUFFERED
}

// recheck handles a record that the topic would refuse, or that is for a partition that the topic lacks, as far as the
// producer knows. It looks the topic up again, and returns an error if the record is still too large, or is invalid.
func (p *Producer) recheck(ctx context.Context, r *record.Record) (err error) {
	topic := *p.Topic()
	if r.Check(limits.MessageBytes) == nil {
		if topic, err = p.refreshTopic(ctx); err != nil {
			return err
		}
	}
	switch err := r.Check(int(topic.Settings.MaxMessageBytes)); {
	case errors.Is(err, record.ErrHeaderKey):
		return errs.New(errs.Invalid, "%v", err)
	case err != nil:
		return errs.New(errs.TooLarge, "%v in topic %q", err, topic.Name)
	case lacksKey(r, &topic):
		return errs.New(errs.Invalid, "topic %q is compacted, so every message needs a key", topic.Name)
	case p.needsSynced(&topic):
		return errs.New(errs.Invalid, "topic %q is buffered, and only a synced topic can be written in a transaction",
			topic.Name)
	}
	return nil
}

// refreshTopic looks the topic up, and returns it once the sender routes by its layout or a later one.
func (p *Producer) refreshTopic(ctx context.Context) (conn.Topic, error) {
	if err := p.buffer.closeReason(); err != nil {
		return conn.Topic{}, err
	}
	bounded, cancel := conn.EndingWith(ctx, p.task.Ctx)
	defer cancel()
	route, err := p.client.LookupTopic(bounded, p.Topic().Name, p.Topic().ID)
	if err == nil {
		select {
		case <-p.sender.mergeRoute(route):
			return conn.TopicFrom(route.Topic), p.buffer.closeReason()
		case <-bounded.Done():
			err = ctx.Err()
		}
	}
	if p.task.Ctx.Err() != nil {
		err = errClosed
	}
	return conn.Topic{}, err
}

// Flush waits for the callbacks of all the messages accepted so far.
func (p *Producer) Flush(ctx context.Context) error { return p.buffer.flush(ctx) }

// Stop fails the messages that have no outcome yet, and returns once their callbacks have run.
func (p *Producer) Stop() { p.task.Stop() }

// Close refuses further messages, flushes, and fails what is left when ctx ends.
func (p *Producer) Close(ctx context.Context) error {
	p.buffer.close(errClosed)
	defer p.task.Stop()
	return p.Flush(ctx)
}
