package queue

// This file creates, alters, pauses and deletes queues.

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/units"
)

const (
	defaultLease      = 30 * time.Second
	minLease          = time.Second
	maxLease          = 12 * time.Hour
	defaultAttempts   = 10
	defaultBackoff    = time.Second
	defaultMaxBackoff = 5 * time.Minute
	minJobTimeout     = time.Second
	maxJobTimeout     = 30 * 24 * time.Hour
	// maxStartAhead allows for a client's clock that is fast.
	maxStartAhead = time.Minute
	// noJobTimeout means no limit in the protocol, where 0 leaves a setting as it is. In the metadata, 0 means no limit.
	noJobTimeout = -1
)

// Create makes a queue, and its dead-letter topic if that is missing.
func (s *Service) Create(
	ctx context.Context, name string, settings *brokerapi.QueueSettings, nonce int64,
) (*brokerapi.Queue, error) {
	if settings == nil {
		return nil, fault.NoRequest()
	}
	q := newQueue(name, settings, cmp.Or(nonce, catalog.RandomID()))
	deadLetter := DeadLetterTopic(name, settings)
	if err := checkQueue(q, deadLetter); err != nil {
		return nil, err
	}
	if settings.StartTime != nil && settings.StartAtEnd {
		return nil, fault.New(fault.Invalid, "a queue starts at a time or at the end, and not at both")
	}
	if settings.GetStartTime() > s.Clock.Now().Add(maxStartAhead).UnixMilli() {
		return nil, fault.New(fault.Invalid, "a queue cannot start at a time in the future")
	}
	cat := catalog.New(s.Mirror)
	receipt, err := cat.Change(ctx, meta.Subject("queue", name), func() (*metaapi.Command, *fault.Error) {
		return s.createCommand(ctx, cat, *q, settings)
	})
	if err != nil {
		return nil, err
	}
	q.ID = receipt.Value
	return publicQueue(q, settings.Topic, deadLetter), nil
}

// DeadLetterTopic returns the name of the dead-letter topic that a new queue is to have.
func DeadLetterTopic(queue string, settings *brokerapi.QueueSettings) string {
	return cmp.Or(settings.DeadLetter, queue+".dead")
}

func newQueue(name string, s *brokerapi.QueueSettings, nonce int64) *metaapi.Queue {
	q := &metaapi.Queue{
		Name: name, Nonce: nonce, Ordered: s.Ordered, JobTimeoutMs: storedJobTimeout(s.JobTimeoutMs),
		LeaseMs: cmp.Or(s.LeaseMs, defaultLease.Milliseconds()), MaxAttempts: cmp.Or(s.MaxAttempts, defaultAttempts),
	}
	// If only one backoff is given, the other's default is adjusted so that BackoffMs does not exceed MaxBackoffMs.
	q.BackoffMs = cmp.Or(s.BackoffMs, min(defaultBackoff.Milliseconds(), cmp.Or(s.MaxBackoffMs, math.MaxInt64)))
	q.MaxBackoffMs = cmp.Or(s.MaxBackoffMs, max(defaultMaxBackoff.Milliseconds(), q.BackoffMs))
	return q
}

func storedJobTimeout(ms int64) int64 {
	if ms == noJobTimeout {
		return 0
	}
	return ms
}

func checkQueue(q *metaapi.Queue, deadLetter string) *fault.Error {
	switch err := cmp.Or(fault.CheckName("queue", q.Name), fault.CheckName("dead-letter topic", deadLetter)); {
	case err != nil:
		return err
	case q.LeaseMs < minLease.Milliseconds() || q.LeaseMs > maxLease.Milliseconds():
		return fault.New(fault.Invalid, "a lease must be from 1 s to 12 hours; got %v", duration(q.LeaseMs))
	case q.JobTimeoutMs != 0 &&
		(q.JobTimeoutMs < minJobTimeout.Milliseconds() || q.JobTimeoutMs > maxJobTimeout.Milliseconds()):
		return fault.New(fault.Invalid, "a job timeout must be from 1 s to 30 days; got %v", duration(q.JobTimeoutMs))
	case q.MaxAttempts < 1:
		return fault.New(fault.Invalid, "a message needs at least 1 attempt; got %d", q.MaxAttempts)
	case min(q.BackoffMs, q.MaxBackoffMs) < 1:
		return fault.New(fault.Invalid, "a backoff cannot be negative")
	case max(q.BackoffMs, q.MaxBackoffMs) > limits.RetryDelay.Milliseconds():
		return fault.New(fault.Invalid, "a backoff cannot be over 30 days")
	case q.BackoffMs > q.MaxBackoffMs:
		return fault.New(fault.Invalid, "the backoff, %v, is over the max backoff, %v",
			duration(q.BackoffMs), duration(q.MaxBackoffMs))
	}
	return nil
}

func duration(ms int64) units.Duration {
	const longest = math.MaxInt64 / int64(time.Millisecond)
	return units.Duration(time.Duration(min(max(ms, -longest), longest)) * time.Millisecond)
}

func (s *Service) createCommand(
	ctx context.Context, cat *catalog.Catalog, q metaapi.Queue, settings *brokerapi.QueueSettings,
) (*metaapi.Command, *fault.Error) {
	topic, err := cat.Topic(ctx, settings.Topic, 0)
	startsLater := settings.StartTime != nil || settings.StartAtEnd
	if err == nil && (startsLater || q.JobTimeoutMs != 0) {
		err = cat.RequireFormat(2, "a queue with a start or a job timeout")
	}
	var starts []int64
	if err == nil && startsLater {
		starts, err = s.offsetsAt(ctx, topic.Name, topic.ID, topic.Width, settings.StartTime)
	}
	if err != nil {
		return nil, err
	}
	q.Topic = topic.ID
	deadLetter := DeadLetterTopic(q.Name, settings)
	// The queue starts past any letters already in the topic. They are not its own, even if they bear its name.
	if existing, _ := cat.CachedTopic(deadLetter, 0); existing != nil {
		found := s.Messages.Offsets(ctx, &brokerapi.SeekQuery{Topic: deadLetter})[0]
		if found.Error != nil {
			return nil, found.Error
		}
		q.Redriven = found.EndOffset
	}
	return &metaapi.Command{CreateQueue: &metaapi.CreateQueue{Queue: &q, Starts: starts, DeadLetter: &metaapi.Topic{
		Name: deadLetter, Partitions: 1, Replicas: topic.Replicas, Quorum: topic.Quorum,
		MaxMessageBytes: limits.MessageBytes + limits.DeadLetterBytes, Nonce: q.Nonce,
	}}}, nil
}

// offsetsAt returns each partition's first offset that was appended at a time or later. With no time, that is its end.
func (s *Service) offsetsAt(
	ctx context.Context, topic string, id int64, partitions int32, at *int64,
) (offsets []int64, _ *fault.Error) {
	queries := make([]*brokerapi.SeekQuery, partitions)
	for i := range queries {
		queries[i] = &brokerapi.SeekQuery{Topic: topic, TopicID: id, Partition: int32(i), Time: at}
	}
	for _, found := range s.Messages.Offsets(ctx, queries...) {
		if found.Error != nil {
			return nil, found.Error
		}
		if at == nil {
			found.Offset = found.EndOffset
		}
		offsets = append(offsets, found.Offset)
	}
	return offsets, nil
}

// change applies the command that prepare makes for one part of a queue. The commands need cluster format 2, and
// feature names them in the refusal.
func (s *Service) change(
	ctx context.Context, name string, id int64, part, feature string,
	prepare func(recordedQueue) (*metaapi.Command, *fault.Error),
) *fault.Error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("queue", name, part), func() (*metaapi.Command, *fault.Error) {
		if err := cat.RequireFormat(2, feature); err != nil {
			return nil, err
		}
		q, err := s.findRecorded(ctx, cat, name, id)
		if err != nil {
			return nil, err
		}
		return prepare(q)
	})
	return err
}

// Alter changes those of a queue's settings that are given.
func (s *Service) Alter(
	ctx context.Context, name string, id int64, settings *brokerapi.QueueSettings,
) (*brokerapi.Queue, error) {
	if settings == nil {
		return nil, fault.NoRequest()
	}
	alter := func(q recordedQueue) (*metaapi.Command, *fault.Error) { return alterCommand(q.foundQueue, settings) }
	if err := s.change(ctx, name, id, "settings", "altering a queue", alter); err != nil {
		return nil, err
	}
	q, err := find(ctx, catalog.New(s.Mirror), name, id)
	return q.public, fault.OrNil(err)
}

// alterCommand names only the settings that are given, so that it undoes no concurrent change to the others.
func alterCommand(q foundQueue, s *brokerapi.QueueSettings) (*metaapi.Command, *fault.Error) {
	now := q.public.Settings
	if cmp.Or(s.Topic, now.Topic) != now.Topic || cmp.Or(s.DeadLetter, now.DeadLetter) != now.DeadLetter ||
		s.Ordered && !q.Ordered || s.StartTime != nil || s.StartAtEnd {
		return nil, fault.New(fault.Invalid, "a queue's topic, dead-letter topic, order and start cannot be changed")
	}
	altered := *q.Queue
	alter := &metaapi.AlterQueue{
		Queue: q.ID, LeaseMs: given(&altered.LeaseMs, s.LeaseMs), MaxAttempts: given(&altered.MaxAttempts, s.MaxAttempts),
		BackoffMs: given(&altered.BackoffMs, s.BackoffMs), MaxBackoffMs: given(&altered.MaxBackoffMs, s.MaxBackoffMs),
	}
	if s.JobTimeoutMs != 0 {
		altered.JobTimeoutMs = storedJobTimeout(s.JobTimeoutMs)
		alter.JobTimeoutMs = &altered.JobTimeoutMs
	}
	return &metaapi.Command{AlterQueue: alter}, checkQueue(&altered, now.DeadLetter)
}

// given stores a value in a setting, and returns the setting. If the value is zero, it only returns nil.
func given[N int32 | int64](setting *N, value N) *N {
	if value == 0 {
		return nil
	}
	*setting = value
	return setting
}

// Pause stops a queue from leasing jobs, or lets it go on.
func (s *Service) Pause(ctx context.Context, name string, id int64, paused bool) error {
	pause := func(q recordedQueue) (*metaapi.Command, *fault.Error) {
		return &metaapi.Command{AlterQueue: &metaapi.AlterQueue{Queue: q.ID, Paused: &paused}}, nil
	}
	return fault.OrNil(s.change(ctx, name, id, "paused", "pausing a queue", pause))
}

// Delete deletes a queue.
func (s *Service) Delete(ctx context.Context, name string, id int64) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("queue", name), func() (*metaapi.Command, *fault.Error) {
		switch q, err := find(ctx, cat, name, id); {
		case err == nil:
			return &metaapi.Command{DeleteQueue: &metaapi.DeleteQueue{Queue: q.ID}}, nil
		case err.Code == fault.QueueNotFound && id != 0:
			return nil, nil
		default:
			return nil, err
		}
	})
	return fault.OrNil(err)
}
