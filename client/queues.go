package client

import (
	"context"
	"math"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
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
	// JobTimeout is how long a handler may run before it is cancelled and its attempt fails: from 1 second to 30 days. By
	// default, and with Forever, there is no limit.
	JobTimeout time.Duration
	// From is where a new queue begins: Earliest, which is the default, Latest or AtTime. It is not kept.
	From Position
}

// A Queue is a durable subscription to a topic, which any number of workers share.
type Queue struct {
	Name string
	// ID is never reused.
	ID int64
	QueueSettings
	// Paused is set while the queue leases no jobs.
	Paused bool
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
	// LongRunning is the job that has been leased longest, if that is unusually long for the queue, and else nil.
	// LongRunningFor is how long it has been leased.
	LongRunning    *JobSummary
	LongRunningFor time.Duration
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

// CreateQueue makes a queue, and returns it with its defaults filled in. It fails with ErrQueueExists only if the queue
// is another's. After ErrUnavailable or cancellation the queue may or may not exist.
func (c *Client) CreateQueue(ctx context.Context, name string, settings QueueSettings) (queue Queue, err error) {
	wanted, err := settings.encode()
	if err != nil {
		return Queue{}, err
	}
	creationID := conn.NewID()
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		if call.Index == 0 && (wanted.JobTimeoutMs > 0 || settings.From != Earliest()) {
			return errFormat1
		}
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
	queues, err := list(ctx, c.conn, pagedClient.ListQueues)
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
			if d.LongRunning != nil {
				description.LongRunning = new(jobSummaryFrom(d.LongRunning))
				description.LongRunningFor = milliseconds(d.LongRunningMs)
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

// errFormat1 refuses what a broker of the last release would ignore, or not know.
var errFormat1 = &brokerapi.QuireError{
	Code:    brokerapi.ErrorCode_INVALID,
	Message: "this needs cluster format 2, and the format is 1; it is raised once every node has been upgraded",
}

// changeQueue makes a change to the queue that has a name now, and never to a later one of that name.
func (c *Client) changeQueue(
	ctx context.Context, name string,
	attempt func(ctx context.Context, a *brokerapi.AdminClient, id int64, call *brokerapi.Call) error,
) error {
	queue, err := c.conn.UpToDate().LookupQueue(ctx, name)
	if err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		if call.Index == 0 {
			return errFormat1
		}
		return attempt(ctx, a, queue.ID, call)
	})
}

// AlterQueue changes those of a queue's Lease, MaxAttempts, Backoff, MaxBackoff and JobTimeout that are not zero. Jobs
// that are leased keep their lease time and timeout, and those that wait for a retry keep its time.
func (c *Client) AlterQueue(ctx context.Context, name string, changes QueueSettings) (queue Queue, err error) {
	wanted, err := changes.encode()
	if err != nil {
		return Queue{}, err
	}
	alter := func(ctx context.Context, a *brokerapi.AdminClient, id int64, call *brokerapi.Call) error {
		q, err := a.AlterQueue(ctx, name, id, wanted, call)
		if err == nil {
			queue = queueFrom(q)
		}
		return err
	}
	err = c.changeQueue(ctx, name, alter)
	return queue, err
}

// PauseQueue stops a queue from leasing jobs. Workers finish the jobs that they have, and then wait.
func (c *Client) PauseQueue(ctx context.Context, name string) error {
	return c.setPaused(ctx, name, true)
}

// ResumeQueue lets a paused queue go on.
func (c *Client) ResumeQueue(ctx context.Context, name string) error {
	return c.setPaused(ctx, name, false)
}

func (c *Client) setPaused(ctx context.Context, name string, paused bool) error {
	pause := func(ctx context.Context, a *brokerapi.AdminClient, id int64, call *brokerapi.Call) error {
		return a.PauseQueue(ctx, name, id, paused, call)
	}
	return c.changeQueue(ctx, name, pause)
}

// PurgeQueue drops all of a queue's jobs that are not done and not dead. However late it takes effect, it spares the
// messages that are stored after it has returned. The topic keeps the messages, and workers lose the jobs' leases.
func (c *Client) PurgeQueue(ctx context.Context, name string) error {
	var ends []int64
	purge := func(ctx context.Context, a *brokerapi.AdminClient, id int64, call *brokerapi.Call) (err error) {
		if ends == nil {
			if ends, err = brokerapi.NewBrokerClient(a.Client_()).QueueEnds(ctx, name, id); err != nil {
				return err
			}
		}
		return a.PurgeQueue(ctx, name, id, ends, call)
	}
	return c.changeQueue(ctx, name, purge)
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
	for _, d := range []time.Duration{s.Lease, s.Backoff, s.MaxBackoff, s.JobTimeout} {
		if d != 0 && d < time.Millisecond {
			return nil, errs.New(ErrInvalid, "a queue's times cannot be under a millisecond; got %v", d)
		}
	}
	if s.MaxAttempts < 0 || s.MaxAttempts > math.MaxInt32 {
		return nil, errs.New(ErrInvalid, "a message cannot have %d attempts", s.MaxAttempts)
	}
	encoded := &brokerapi.QueueSettings{
		Topic: s.Topic, Ordered: s.Ordered, LeaseMs: s.Lease.Milliseconds(), MaxAttempts: int32(s.MaxAttempts),
		BackoffMs: s.Backoff.Milliseconds(), MaxBackoffMs: s.MaxBackoff.Milliseconds(), DeadLetter: s.DeadLetter,
		JobTimeoutMs: s.JobTimeout.Milliseconds(), StartAtEnd: s.From == Latest(),
	}
	if s.JobTimeout == Forever {
		encoded.JobTimeoutMs = -1
	}
	if at := s.From.inner.Time; at != nil {
		encoded.StartTime = new(at.UnixMilli())
	} else if s.From != Earliest() && s.From != Latest() {
		return nil, errs.New(ErrInvalid, "a queue begins at the earliest message, the latest or a time, and not at an offset")
	}
	return encoded, nil
}

func milliseconds(ms int64) time.Duration { return time.Duration(ms) * time.Millisecond }

func queueFrom(q *brokerapi.Queue) Queue {
	s := q.Settings
	return Queue{q.Name, q.ID, QueueSettings{
		Topic: s.Topic, Ordered: s.Ordered, Lease: milliseconds(s.LeaseMs), MaxAttempts: int(s.MaxAttempts),
		Backoff: milliseconds(s.BackoffMs), MaxBackoff: milliseconds(s.MaxBackoffMs), DeadLetter: s.DeadLetter,
		JobTimeout: milliseconds(s.JobTimeoutMs),
	}, q.Paused}
}

func blockedFrom(k *brokerapi.BlockedKey) BlockedKey {
	return BlockedKey{
		Key: k.Key, Partition: int(k.Partition), Offset: k.Offset, State: jobStates[k.State], Failures: int(k.Failures),
		Reason: k.Reason, Worker: k.Worker, RetryIn: milliseconds(k.RetryInMs), Waiting: k.Waiting,
	}
}
