// Package queue serves work queues, and coordinates those whose topic's partition 0 this broker owns.
//
// That partition's epoch fences the coordinator. The coordinator reads the topic into a dispatcher, which tracks
// the messages that are not done, and records the dispatcher's changes in the metastore, a command at a time. No
// job is handed out and no settlement confirmed until the metastore has it. So a deposed coordinator can do
// neither, and its successor knows every lease that a worker has.
package queue

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	defaultLease      = 30 * time.Second
	minLease          = time.Second
	maxLease          = 12 * time.Hour
	defaultAttempts   = 10
	defaultBackoff    = time.Second
	defaultMaxBackoff = 5 * time.Minute
)

// A Service serves the calls on queues. Every exported field is required.
type Service struct {
	// Broker is this broker's id.
	Broker   string
	Mirror   *meta.Mirror
	Clock    *clock.Clock
	Router   *route.Router
	Messages *messages.Service
	Logger   *slog.Logger

	coordinators owned.Set[int64, coordinator]
}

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
	cat := catalog.New(s.Mirror)
	receipt, err := cat.Change(ctx, meta.Subject("queue", name), func() (*metaapi.Command, *fault.Error) {
		return s.createCommand(ctx, cat, *q, settings.Topic, deadLetter)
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
		Name: name, Nonce: nonce, Ordered: s.Ordered,
		LeaseMs: cmp.Or(s.LeaseMs, defaultLease.Milliseconds()), MaxAttempts: cmp.Or(s.MaxAttempts, defaultAttempts),
	}
	// Either backoff may be given alone, and the other's default then makes way for it.
	q.BackoffMs = cmp.Or(s.BackoffMs, min(defaultBackoff.Milliseconds(), cmp.Or(s.MaxBackoffMs, math.MaxInt64)))
	q.MaxBackoffMs = cmp.Or(s.MaxBackoffMs, max(defaultMaxBackoff.Milliseconds(), q.BackoffMs))
	return q
}

func checkQueue(q *metaapi.Queue, deadLetter string) *fault.Error {
	switch err := cmp.Or(fault.CheckName("queue", q.Name), fault.CheckName("dead-letter topic", deadLetter)); {
	case err != nil:
		return err
	case q.LeaseMs < minLease.Milliseconds() || q.LeaseMs > maxLease.Milliseconds():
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

func (s *Service) createCommand(
	ctx context.Context, cat *catalog.Catalog, q metaapi.Queue, topicName, deadLetter string,
) (*metaapi.Command, *fault.Error) {
	topic, err := cat.Topic(ctx, topicName, 0)
	if err != nil {
		return nil, err
	}
	q.Topic = topic.ID
	// Dead letters that are there already are not this queue's, even if they bear its name.
	if existing, _ := cat.CachedTopic(deadLetter, 0); existing != nil {
		found := s.Messages.Offsets(ctx, &brokerapi.SeekQuery{Topic: deadLetter})[0]
		if found.Error != nil {
			return nil, found.Error
		}
		q.Redriven = found.EndOffset
	}
	return &metaapi.Command{CreateQueue: &metaapi.CreateQueue{Queue: &q, DeadLetter: &metaapi.Topic{
		Name: deadLetter, Partitions: 1, Replicas: topic.Replicas, Quorum: topic.Quorum,
		MaxMessageBytes: limits.MessageBytes + limits.DeadLetterBytes, Nonce: q.Nonce,
	}}}, nil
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

// Redrive has a queue read its dead letters, as far as they now go, and returns how many
// those are. Nothing is copied, so the other readers of the queue's topic see nothing of it.
func (s *Service) Redrive(ctx context.Context, name string, id int64) (int64, error) {
	cat := catalog.New(s.Mirror)
	var count int64
	receipt, err := cat.Change(ctx, meta.Subject("queue", name), func() (*metaapi.Command, *fault.Error) {
		q, err := find(ctx, cat, name, id)
		if err != nil {
			return nil, err
		}
		dead := s.Messages.Offsets(ctx, q.backlogQuery(meta.DeadLetters, q.Redriven))[0]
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

// List lists the queues, as last known if the metastore is down.
func (s *Service) List(ctx context.Context) ([]*brokerapi.Queue, error) {
	return catalog.List(ctx, s.Mirror, (*meta.State).Queues, publicQueueIn)
}

// publicQueue returns a queue as clients see it, given the names of its topics.
func publicQueue(q *metaapi.Queue, topic, deadLetter string) *brokerapi.Queue {
	return &brokerapi.Queue{Name: q.Name, ID: q.ID, Settings: &brokerapi.QueueSettings{
		Topic: topic, Ordered: q.Ordered, LeaseMs: q.LeaseMs, MaxAttempts: q.MaxAttempts,
		BackoffMs: q.BackoffMs, MaxBackoffMs: q.MaxBackoffMs, DeadLetter: deadLetter,
	}}
}

func publicQueueIn(s *meta.State, q *metaapi.Queue) *brokerapi.Queue {
	return publicQueue(q, s.Topic(q.Topic).Name, s.Topic(q.DeadLetter).Name)
}

// A foundQueue is a queue's record, and the same as clients see it.
type foundQueue struct {
	*metaapi.Queue
	public *brokerapi.Queue
}

// find finds a queue by name and, unless it is 0, by id.
func find(ctx context.Context, cat *catalog.Catalog, name string, id int64) (found foundQueue, _ *fault.Error) {
	err := cat.Find(ctx, "queue", name, func(s *meta.State) bool {
		if q := s.QueueNamed(name); q != nil && (id == 0 || id == q.ID) {
			found = foundQueue{q, publicQueueIn(s, q)}
		}
		return found.Queue != nil
	})
	switch {
	case err != nil || found.Queue != nil:
		return found, err
	case id != 0:
		return found, fault.New(fault.QueueNotFound, "queue %q has been deleted", name)
	}
	return found, fault.New(fault.QueueNotFound, "queue %q does not exist", name)
}

// locate finds a queue and its coordinator.
func (s *Service) locate(
	ctx context.Context, cat *catalog.Catalog, name string, id int64, direct bool,
) (q foundQueue, target route.Target[coordinator], err *fault.Error) {
	if q, err = find(ctx, cat, name, id); err != nil {
		return q, target, err
	}
	target, err = route.Coordinator(s.Router, "queue", name, direct, func(state *meta.State) (*coordinator, string) {
		return s.coordinators.Get(q.ID), route.OwnerAddress(state, meta.PartitionKey{Topic: q.Topic})
	})
	return q, target, err
}

// Describe returns what a queue holds, as its coordinator counts it. deadCounted is
// true if that is this broker, and it was able to count the dead letters.
func (s *Service) Describe(
	ctx context.Context, name string, direct bool,
) (_ *brokerapi.QueueDescription, deadCounted bool, _ error) {
	cat := catalog.New(s.Mirror)
	cat.Sync(ctx)
	q, target, refusal := s.locate(ctx, cat, name, 0, direct)
	if refusal != nil {
		return nil, false, refusal
	}
	d, err := route.Call(target,
		func(c *coordinator) (*brokerapi.QueueDescription, *fault.Error) {
			d, progress := c.describe()
			d.Queue = q.public
			d.Coordinator = target.Addr
			d.Skipped = q.Skipped
			deadCounted = s.addUnread(ctx, d, q, progress)
			return d, nil
		},
		func(peer *brokerapi.BrokerClient) (*brokerapi.QueueDescription, error) {
			return peer.DescribeQueue(ctx, name, true)
		})
	return d, deadCounted, err
}

// describe counts the messages that the coordinator has read, and says how far that is in each source.
func (c *coordinator) describe() (*brokerapi.QueueDescription, []dispatch.Progress) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d, progress := c.dispatcher.Describe(time.Now())
	d.Note = cmp.Or(c.deadLetters.problem, c.reader.problem(), d.Note)
	if !c.service.Mirror.Connected() {
		d.Note = "nothing is leased or settled while the metastore is out of reach"
	}
	return d, progress
}

// addUnread adds to a description what only the partitions' owners know: the dead letters,
// the messages that the coordinator has yet to read, and the age of the oldest.
func (s *Service) addUnread(
	ctx context.Context, d *brokerapi.QueueDescription, q foundQueue, progress []dispatch.Progress,
) (deadCounted bool) {
	// The first query counts the dead letters, and then each source has two.
	queries := []*brokerapi.SeekQuery{q.backlogQuery(meta.DeadLetters, q.Redriven)}
	for _, p := range progress {
		queries = append(queries, q.backlogQuery(p.Partition, p.Next), q.backlogQuery(p.Partition, p.Oldest))
	}
	found := s.Messages.Offsets(ctx, queries...)
	for _, answer := range found {
		if answer.Error != nil {
			d.Note = cmp.Or(d.Note, "the counts may be short: "+answer.Error.Message)
		}
	}
	d.Dead = found[0].Backlog
	for i, p := range progress {
		fromNext, fromOldest := found[1+2*i], found[2+2*i]
		unread := fromNext.Backlog - p.Ahead(s.gaps(queries[1+2*i]))
		if p.Partition == meta.DeadLetters {
			// Only the letters that have been redriven are the queue's work.
			if p.Oldest >= q.Redriven {
				continue
			}
			unread -= d.Dead
		}
		d.Ready += max(unread, 0)
		if fromOldest.Backlog > 0 {
			d.OldestMs = max(d.OldestMs, s.Clock.Now().UnixMilli()-fromOldest.BacklogTime)
		}
	}
	return found[0].Error == nil
}

// backlogQuery asks what a partition, or the dead-letter topic, holds from an offset on.
func (q foundQueue) backlogQuery(partition int32, from int64) *brokerapi.SeekQuery {
	if partition == meta.DeadLetters {
		return &brokerapi.SeekQuery{Topic: q.public.Settings.DeadLetter, TopicID: q.DeadLetter, BacklogFrom: &from}
	}
	return &brokerapi.SeekQuery{Topic: q.public.Settings.Topic, TopicID: q.Topic, Partition: partition, BacklogFrom: &from}
}

// gaps returns the gaps that the metadata records in the partition that a query names.
func (s *Service) gaps(query *brokerapi.SeekQuery) (gaps []meta.Gap) {
	key := meta.PartitionKey{Topic: query.TopicID, Partition: query.Partition}
	s.Mirror.View(func(state *meta.State) {
		if p := state.Partition(key); p != nil {
			gaps = meta.Gaps(p, state.Chain(key))
		}
	})
	return gaps
}

// Observe starts, wakes and stops coordinators after state has merged an update.
// Those that it starts run until ctx ends, at the latest.
func (s *Service) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	affectsAll := update.Full
	for _, change := range update.Changes {
		switch {
		case change.Queue != nil:
			s.reconcile(ctx, state, change.Queue.ID)
		case change.RemovedQueue != nil:
			s.reconcile(ctx, state, *change.RemovedQueue)
		case change.Partition != nil && (change.Partition.ID == 0 || change.Partition.Layout > 1):
			// Partition 0 decides who coordinates, and a topic that has been resized has cuts to pass.
			affectsAll = true
		}
	}
	if !affectsAll {
		return
	}
	for _, id := range s.coordinators.Keys() {
		s.reconcile(ctx, state, id)
	}
	for _, q := range state.Queues() {
		s.reconcile(ctx, state, q.ID)
	}
}

// StartWhenClockReady waits for the cluster time, and then starts the coordinators that
// Observe has held back. They need that time to tell when retries are due.
func (s *Service) StartWhenClockReady(ctx context.Context) {
	select {
	case <-s.Clock.Ready():
		s.Mirror.View(func(state *meta.State) { s.Observe(ctx, state, &metaapi.Update{Full: true}) })
	case <-ctx.Done():
	}
}

func (s *Service) reconcile(ctx context.Context, state *meta.State, id int64) {
	q := state.Queue(id)
	var first *metaapi.Partition
	if q != nil {
		first = state.Partition(meta.PartitionKey{Topic: q.Topic})
	}
	if first == nil || first.Owner != s.Broker || !s.Clock.IsReady() {
		s.coordinators.Remove(id)
		return
	}
	start := func(ctx context.Context) (*coordinator, func()) { return newCoordinator(ctx, s, state, q, first.Epoch) }
	s.coordinators.Ensure(ctx, id, first.Epoch, start).wake.Notify()
}

// Wait returns once every coordinator has stopped. Call it after the last Observe.
func (s *Service) Wait() { s.coordinators.Wait() }

// Coordinated returns the names of the queues that this broker coordinates.
func (s *Service) Coordinated() (names []string) {
	for _, c := range s.coordinators.Values() {
		names = append(names, c.queue.Name)
	}
	return names
}
