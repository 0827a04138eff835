package client

import (
	"context"
	"math"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/xslices"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// QueueSettings say how a queue hands out its topic's messages. Only Topic is required.
type QueueSettings struct {
	Topic string
	// Ordered gives a key one message out at a time. While that waits for a retry, the key's later messages wait, and all
	// other keys flow.
	Ordered bool
	// Lease is how long a worker may go unheard before its jobs count as failed attempts: from 1 second to 12 hours, and
	// by default 30 seconds.
	Lease time.Duration
	// MaxAttempts is how many fail before a message is dead-lettered; by default 10.
	MaxAttempts int
	// Backoff is the wait before the first retry, which doubles for each later one up to MaxBackoff. The defaults are 1
	// second and 5 minutes, and the most is 30 days.
	Backoff, MaxBackoff time.Duration
	// DeadLetter is the topic for messages that have had their last attempt; by default the queue's name and ".dead". If
	// it is missing it is made, and kept for ever.
	DeadLetter string
}

// A Queue is a durable subscription to a topic, which any number of workers share.
type Queue struct {
	Name string
	// ID is never reused.
	ID int64
	QueueSettings
}

// A QueueDescription is a queue's state. Each message that is not done is ready, leased or waiting.
type QueueDescription struct {
	Queue
	// Coordinator is a broker's address.
	Coordinator string
	// Ready counts the messages that are not known to wait, those not yet read included. Waiting counts those that wait
	// for a retry, behind their key, or to be dead-lettered.
	Ready, Leased, Waiting int64
	// Dead counts the dead letters that have not been redriven.
	Dead int64
	// Oldest is the age of the oldest message that is not done.
	Oldest time.Duration
	// Skipped is an upper bound on the messages that were lost, or removed for their topic's size, before they were done.
	Skipped int64
	// BlockedCount is how many keys are blocked, and Blocked has the 100 with most waiting.
	BlockedCount int64
	Blocked      []BlockedKey
	// Note says why nothing is being finished or the counts are short, if either is so.
	Note string
}

// A BlockedKey is a key of an ordered queue, and the message that holds up its later ones.
type BlockedKey struct {
	// Key is cut to 128 bytes.
	Key       []byte
	Partition int
	Offset    int64
	State     JobState
	// Failures is how many attempts have failed, and Reason is why the last did.
	Failures int
	Reason   string
	// Worker has the message while it is leased, and is empty if that is not known.
	Worker  string
	RetryIn time.Duration
	// Waiting is how many of the key's later messages have been read.
	Waiting int64
}

// A JobState says what a message that blocks its key is waiting for.
type JobState string

// A message is with a worker, waits for a retry, or is being dead-lettered.
const (
	JobLeased   JobState = "leased"
	JobRetrying JobState = "retrying"
	JobDying    JobState = "dying"
)

// CreateQueue makes a queue, which begins at its topic's earliest message, and returns it with its defaults filled in.
// It fails with ErrQueueExists only if the queue is another's. After ErrUnavailable or cancellation the queue may or
// may not exist.
func (c *Client) CreateQueue(ctx context.Context, name string, settings QueueSettings) (queue Queue, err error) {
	wanted, err := settings.encode()
	if err != nil {
		return Queue{}, err
	}
	creationID := conn.NewID()
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		q, err := a.CreateQueue(ctx, name, wanted, creationID, call)
		if err == nil {
			queue = queueFrom(q)
		}
		return err
	})
	return queue, err
}

// ListQueues returns the queues, in order of name.
func (c *Client) ListQueues(ctx context.Context) ([]Queue, error) {
	queues, err := get(ctx, c.conn, brokerClient.ListQueues)
	return xslices.Map(queues, queueFrom), err
}

// DescribeQueue returns a queue's counts, and which of its keys are blocked by what.
func (c *Client) DescribeQueue(ctx context.Context, name string) (description QueueDescription, err error) {
	err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) error {
		d, err := b.DescribeQueue(ctx, name, false)
		if err == nil {
			description = QueueDescription{
				Queue: queueFrom(d.Queue), Coordinator: d.Coordinator, Ready: d.Ready, Leased: d.Leased, Waiting: d.Waiting,
				Dead: d.Dead, Oldest: milliseconds(d.OldestMs), Skipped: d.Skipped, Note: d.Note,
				BlockedCount: d.BlockedCount, Blocked: xslices.Map(d.Blocked, blockedFrom),
			}
		}
		return err
	})
	return description, err
}

// RedriveQueue gives a queue's dead letters back to it with their attempts reset, and returns how many. The topic's
// other readers do not see them again.
func (c *Client) RedriveQueue(ctx context.Context, name string) (count int64, err error) {
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		count, err = a.RedriveQueue(ctx, name, 0, call)
		return err
	})
	return count, err
}

// DeleteQueue deletes a queue, and leaves its topic and its dead letters. Its retries never delete a later queue of the
// same name.
func (c *Client) DeleteQueue(ctx context.Context, name string) error {
	queue, err := c.conn.UpToDate().LookupQueue(ctx, name)
	if err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.DeleteQueue(ctx, name, queue.ID, call)
	})
}

func (s QueueSettings) encode() (*brokerapi.QueueSettings, error) {
	for _, d := range []time.Duration{s.Lease, s.Backoff, s.MaxBackoff} {
		if d != 0 && d < time.Millisecond {
			return nil, errs.New(ErrInvalid, "a queue's lease and backoff cannot be under a millisecond; got %v", d)
		}
	}
	if s.MaxAttempts < 0 || s.MaxAttempts > math.MaxInt32 {
		return nil, errs.New(ErrInvalid, "a message cannot have %d attempts", s.MaxAttempts)
	}
	return &brokerapi.QueueSettings{
		Topic: s.Topic, Ordered: s.Ordered, LeaseMs: s.Lease.Milliseconds(), MaxAttempts: int32(s.MaxAttempts),
		BackoffMs: s.Backoff.Milliseconds(), MaxBackoffMs: s.MaxBackoff.Milliseconds(), DeadLetter: s.DeadLetter,
	}, nil
}

func milliseconds(ms int64) time.Duration { return time.Duration(ms) * time.Millisecond }

func queueFrom(q *brokerapi.Queue) Queue {
	s := q.Settings
	return Queue{q.Name, q.ID, QueueSettings{
		Topic: s.Topic, Ordered: s.Ordered, Lease: milliseconds(s.LeaseMs), MaxAttempts: int(s.MaxAttempts),
		Backoff: milliseconds(s.BackoffMs), MaxBackoff: milliseconds(s.MaxBackoffMs), DeadLetter: s.DeadLetter,
	}}
}

func blockedFrom(k *brokerapi.BlockedKey) BlockedKey {
	states := map[brokerapi.JobState]JobState{
		brokerapi.JobState_LEASED: JobLeased, brokerapi.JobState_RETRYING: JobRetrying, brokerapi.JobState_DYING: JobDying,
	}
	return BlockedKey{
		Key: k.Key, Partition: int(k.Partition), Offset: k.Offset, State: states[k.State], Failures: int(k.Failures),
		Reason: k.Reason, Worker: k.Worker, RetryIn: milliseconds(k.RetryInMs), Waiting: k.Waiting,
	}
}
