package api

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	defaultLease      = 30 * time.Second
	shortestLease     = time.Second
	longestLease      = 12 * time.Hour
	defaultAttempts   = 10
	defaultBackoff    = time.Second
	defaultMaxBackoff = 5 * time.Minute
)

// DeadLetterOf returns the name of the dead-letter topic that a queue is to have.
func DeadLetterOf(queue string, settings *brokerapi.QueueSettings) string {
	return cmp.Or(settings.DeadLetter, queue+".dead")
}

// CreateQueue makes a queue, and its dead-letter topic if need be.
func (h *Handler) CreateQueue(ctx context.Context, name string, settings *brokerapi.QueueSettings, token int64) (*brokerapi.Queue, error) {
	if settings == nil {
		return nil, errNoRequest()
	}
	q := queueFrom(name, settings, cmp.Or(token, newID()))
	deadLetter := DeadLetterOf(name, settings)
	if err := checkQueue(q, deadLetter); err != nil {
		return nil, err
	}
	locator := locator{Handler: h}
	receipt, err := locator.change(ctx, queueSubject(name), func() (*metaapi.Command, *fault.Error) {
		return locator.queueCreation(ctx, q, settings.Topic, deadLetter)
	})
	if err != nil {
		return nil, err
	}
	q.ID = receipt.Value
	return namedQueue(q, settings.Topic, deadLetter), nil
}

// queueCreation returns the command that makes a queue on a topic.
func (l *locator) queueCreation(
	ctx context.Context, wanted *metaapi.Queue, topicName, deadLetter string,
) (*metaapi.Command, *fault.Error) {
	topic, err := l.topic(ctx, topicName, 0)
	if err != nil {
		return nil, err
	}
	q := *wanted
	q.Topic = topic.ID
	// What is there already is not this queue's, even if it bears its name.
	if existing, _ := l.lookUp(deadLetter, 0); existing != nil {
		found := l.seekPatiently(ctx, []*brokerapi.SeekQuery{{Topic: deadLetter}}, settleTime)[0]
		if q.Redriven = found.EndOffset; found.Error != nil {
			return nil, found.Error
		}
	}
	return &metaapi.Command{CreateQueue: &metaapi.CreateQueue{Queue: &q, DeadLetter: &metaapi.Topic{
		Name: deadLetter, Partitions: 1, Replicas: topic.Replicas, Quorum: topic.Quorum,
		MaxMessageBytes: limits.MessageBytes + limits.DeadLetterBytes, Nonce: q.Nonce,
	}}}, nil
}

func queueFrom(name string, s *brokerapi.QueueSettings, token int64) *metaapi.Queue {
	q := &metaapi.Queue{
		Name: name, Nonce: token, Ordered: s.Ordered,
		LeaseMs: cmp.Or(s.LeaseMs, defaultLease.Milliseconds()), MaxAttempts: cmp.Or(s.MaxAttempts, defaultAttempts),
	}
	// Either of the two may be given alone.
	q.BackoffMs = cmp.Or(s.BackoffMs, min(defaultBackoff.Milliseconds(), cmp.Or(s.MaxBackoffMs, math.MaxInt64)))
	q.MaxBackoffMs = cmp.Or(s.MaxBackoffMs, max(defaultMaxBackoff.Milliseconds(), q.BackoffMs))
	return q
}

func checkQueue(q *metaapi.Queue, deadLetter string) *fault.Error {
	switch err := cmp.Or(limits.CheckName("queue", q.Name), limits.CheckName("dead-letter topic", deadLetter)); {
	case err != nil:
		return fault.New(fault.Invalid, "%v", err)
	case q.LeaseMs < shortestLease.Milliseconds() || q.LeaseMs > longestLease.Milliseconds():
		return fault.New(fault.Invalid, "a lease must be from 1 s to 12 hours; got %d ms", q.LeaseMs)
	case q.MaxAttempts < 1:
		return fault.New(fault.Invalid, "a message needs at least 1 attempt; got %d", q.MaxAttempts)
	case min(q.BackoffMs, q.MaxBackoffMs) < 1:
		return fault.New(fault.Invalid, "a backoff cannot be negative")
	case max(q.BackoffMs, q.MaxBackoffMs) > limits.RetryDelay.Milliseconds():
		return fault.New(fault.Invalid, "a backoff cannot be over 30 days")
	case q.BackoffMs > q.MaxBackoffMs:
		return fault.New(fault.Invalid, "the backoff, %d ms, is over the max backoff, %d ms", q.BackoffMs, q.MaxBackoffMs)
	}
	return nil
}

// A foundQueue is a queue's record, and the same as clients see it.
type foundQueue struct {
	*metaapi.Queue
	public *brokerapi.Queue
}

func publicQueue(s *meta.State, q *metaapi.Queue) *brokerapi.Queue {
	return namedQueue(q, s.Topic(q.Topic).Name, s.Topic(q.DeadLetter).Name)
}

func namedQueue(q *metaapi.Queue, topic, deadLetter string) *brokerapi.Queue {
	return &brokerapi.Queue{Name: q.Name, ID: q.ID, Settings: &brokerapi.QueueSettings{
		Topic: topic, Ordered: q.Ordered, LeaseMs: q.LeaseMs, MaxAttempts: q.MaxAttempts,
		BackoffMs: q.BackoffMs, MaxBackoffMs: q.MaxBackoffMs, DeadLetter: deadLetter,
	}}
}

// queue finds a queue by name and, unless it is 0, by id. As with a topic, it is
// missing only once a consistent reading says so.
func (l *locator) queue(ctx context.Context, name string, id int64) (found foundQueue, _ *fault.Error) {
	lookUp := func(s *meta.State) {
		if q := s.QueueNamed(name); q != nil && (id == 0 || id == q.ID) {
			found = foundQueue{q, publicQueue(s, q)}
		}
	}
	if l.Mirror.View(lookUp); found.Queue != nil {
		return found, nil
	}
	if err := limits.CheckName("queue", name); err != nil {
		return found, fault.New(fault.Invalid, "%v", err)
	}
	if !l.fresh(ctx) {
		return found, errNoMetastore()
	}
	switch l.Mirror.View(lookUp); {
	case found.Queue != nil:
		return found, nil
	case id != 0:
		return found, fault.New(fault.QueueNotFound, "queue %q has been deleted", name)
	}
	return found, fault.New(fault.QueueNotFound, "queue %q does not exist", name)
}

// DeleteQueue deletes a queue.
func (h *Handler) DeleteQueue(ctx context.Context, name string, id int64) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, queueSubject(name), func() (*metaapi.Command, *fault.Error) {
		switch q, err := locator.queue(ctx, name, id); {
		case err == nil:
			return &metaapi.Command{DeleteQueue: &metaapi.DeleteQueue{Queue: q.ID}}, nil
		case err.Code == fault.QueueNotFound && id != 0:
			return nil, nil
		default:
			return nil, err
		}
	})
	return thrown(err)
}

// ListQueues lists the queues, as last known if the metastore is down.
func (h *Handler) ListQueues(ctx context.Context) ([]*brokerapi.Queue, error) {
	h.sync(ctx)
	queues, known := []*brokerapi.Queue{}, false
	h.Mirror.View(func(s *meta.State) {
		known = s.Version() > 0
		for _, q := range s.Queues() {
			queues = append(queues, publicQueue(s, q))
		}
	})
	if !known {
		return nil, errNoMetastore()
	}
	return queues, nil
}

// RedriveQueue has a queue read its dead letters, as far as they now go. Nothing is
// copied, so the topic's other readers see nothing of it.
func (h *Handler) RedriveQueue(ctx context.Context, name string, id int64) (int64, error) {
	locator := locator{Handler: h}
	var count int64
	receipt, err := locator.change(ctx, queueSubject(name), func() (*metaapi.Command, *fault.Error) {
		q, err := locator.queue(ctx, name, id)
		if err != nil {
			return nil, err
		}
		dead := h.seekPatiently(ctx, []*brokerapi.SeekQuery{q.backlog(meta.DeadLetters, q.Redriven)}, settleTime)[0]
		count = dead.Backlog
		return &metaapi.Command{Redrive: &metaapi.Redrive{Queue: q.ID, Limit: dead.EndOffset, Count: count}}, dead.Error
	})
	if err != nil {
		return 0, err
	}
	if receipt.Index == 0 {
		// Format 1 drops the count from the command.
		return count, nil
	}
	return receipt.Value, nil
}

// backlog returns the query for what a partition, or the dead letters, has from an offset on.
func (q foundQueue) backlog(partition int32, from int64) *brokerapi.SeekQuery {
	if partition == meta.DeadLetters {
		return &brokerapi.SeekQuery{Topic: q.public.Settings.DeadLetter, TopicID: q.DeadLetter, BacklogFrom: &from}
	}
	return &brokerapi.SeekQuery{Topic: q.public.Settings.Topic, TopicID: q.Topic, Partition: partition, BacklogFrom: &from}
}
