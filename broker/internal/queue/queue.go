// Package queue serves work queues, and coordinates those whose topic's partition 0 this broker owns.
//
// That partition's epoch fences the coordinator. The coordinator reads the topic into a dispatcher, which tracks
// the messages that are not done, and records the dispatcher's changes in the metastore, a command at a time. No
// job is handed out and no settlement confirmed until the metastore has it. So a deposed coordinator can do
// neither, and its successor knows every lease that a worker has.
//
// An operator's changes go to the metastore, and not to the coordinator. Each raises the queue's revision, which
// fences the coordinator as a new epoch does.
package queue

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Service serves the calls on queues. Every exported field is required.
type Service struct {
	// Broker is this broker's id.
	Broker   string
	Mirror   *meta.Mirror
	Clock    *clock.Clock
	Router   *route.Router
	Messages *messages.Service
	Metrics  *Metrics
	Logger   *slog.Logger

	coordinators owned.Set[int64, coordinator]
}

// List lists the queues, as last known if the metastore is down.
func (s *Service) List(ctx context.Context, selected catalog.Selection) ([]*brokerapi.Queue, error) {
	return catalog.List(ctx, s.Mirror, selected, (*meta.State).QueuesFrom, publicQueueIn)
}

// publicQueue returns a queue as clients see it, given the names of its topics.
func publicQueue(q *metaapi.Queue, topic, deadLetter string) *brokerapi.Queue {
	return &brokerapi.Queue{Name: q.Name, ID: q.ID, Paused: q.Paused, Settings: &brokerapi.QueueSettings{
		Topic: topic, Ordered: q.Ordered, LeaseMs: q.LeaseMs, MaxAttempts: q.MaxAttempts,
		BackoffMs: q.BackoffMs, MaxBackoffMs: q.MaxBackoffMs, DeadLetter: deadLetter, JobTimeoutMs: q.JobTimeoutMs,
	}}
}

func publicQueueIn(s *meta.State, q *metaapi.Queue) *brokerapi.Queue {
	return publicQueue(q, s.Topic(q.Topic).Name, s.Topic(q.DeadLetter).Name)
}

// A foundQueue is a queue's record in the metadata, together with the form of it that clients see.
type foundQueue struct {
	*metaapi.Queue
	public *brokerapi.Queue
}

// position names an offset in one of the topic's partitions, or in the dead letters.
func (q foundQueue) position(source int32, offset int64) *brokerapi.Position {
	if source == meta.DeadLetters {
		return &brokerapi.Position{Topic: q.public.Settings.DeadLetter, TopicID: q.DeadLetter, Offset: offset}
	}
	return &brokerapi.Position{Topic: q.public.Settings.Topic, TopicID: q.Topic, Partition: source, Offset: offset}
}

// A recordedQueue is a queue and its cursors, as the metadata had them at one moment.
type recordedQueue struct {
	foundQueue
	// cursors has the one in the dead-letter topic, and then those in the partitions.
	cursors []*meta.QueueCursor
}

func (s *Service) recorded(q foundQueue) (recorded recordedQueue, err *fault.Error) {
	s.Mirror.View(func(state *meta.State) {
		if q.Queue = state.Queue(q.ID); q.Queue == nil {
			err = errDeleted(q.public.Name)
		} else {
			recorded = recordedQueue{q, state.QueueCursors(q.ID)}
		}
	})
	return recorded, err
}

func (q recordedQueue) cursor(source int32) *meta.QueueCursor {
	return q.cursors[source-meta.DeadLetters]
}

func (q recordedQueue) partitions() int32 { return int32(len(q.cursors) - 1) }

func errDeleted(name string) *fault.Error {
	return fault.New(fault.QueueNotFound, "queue %q has been deleted", name)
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
		return found, errDeleted(name)
	}
	return found, fault.New(fault.QueueNotFound, "queue %q does not exist", name)
}

func (s *Service) findRecorded(
	ctx context.Context, cat *catalog.Catalog, name string, id int64,
) (recordedQueue, *fault.Error) {
	q, err := find(ctx, cat, name, id)
	if err != nil {
		return recordedQueue{}, err
	}
	return s.recorded(q)
}

// locate finds a queue and its coordinator.
func (s *Service) locate(
	ctx context.Context, cat *catalog.Catalog, name string, id int64, direct bool,
) (q foundQueue, target route.Target[coordinator], err *fault.Error) {
	if q, err = find(ctx, cat, name, id); err != nil {
		return q, target, err
	}
	first := meta.PartitionKey{Topic: q.Topic}
	target, err = route.Coordinator(s.Router, "queue", name, direct, func(state *meta.State) (*coordinator, string) {
		return s.coordinators.Get(q.ID), route.OwnerAddress(state, first)
	})
	if target.Local == nil {
		err = cmp.Or(s.Router.ReleaseIfOrphan(ctx, q.public.Settings.Topic, first), err)
	}
	return q, target, err
}

// Observe starts, wakes and stops coordinators after state has merged an update. A coordinator that it starts stops
// when ctx ends, if not before.
func (s *Service) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	if update.Full {
		s.Metrics.prune(state)
		for _, id := range s.coordinators.Keys() {
			s.reconcile(ctx, state, id)
		}
		for _, q := range state.Queues() {
			s.reconcile(ctx, state, q.ID)
		}
	}
	for _, change := range update.Changes {
		switch {
		case change.Queue != nil:
			s.reconcile(ctx, state, change.Queue.ID)
		case change.RemovedQueue != nil:
			s.reconcile(ctx, state, *change.RemovedQueue)
			s.Metrics.prune(state)
		case change.Partition != nil && (change.Partition.ID == 0 || change.Partition.Layout > 1):
			// Partition 0's owner is the coordinator. After a resize, any partition's new cut may let a queue read on.
			for _, q := range state.QueuesOf(change.Partition.Topic) {
				s.reconcile(ctx, state, q.ID)
			}
		}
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
	var previous *coordinator
	if c := s.coordinators.Get(id); c != nil && c.claim.Epoch == first.Epoch && c.queue.Revision != q.Revision {
		previous = c
		s.coordinators.Remove(id)
	}
	start := func(ctx context.Context) (*coordinator, func()) {
		return newCoordinator(ctx, s, state, q, first.Epoch, previous)
	}
	s.coordinators.Ensure(ctx, id, first.Epoch, start).wake.Notify()
}

// Wait returns once every coordinator has stopped. Call it after the last Observe.
func (s *Service) Wait() { s.coordinators.Wait() }

// Coordinated returns the names of the queues that this broker coordinates.
func (s *Service) Coordinated() []string {
	return xslices.Map(s.coordinators.Values(), func(c *coordinator) string { return c.queue.Name })
}
