package queue

// This file describes a queue, from what its coordinator has read and what the partitions' owners hold beyond that.

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// maxQueries is how many seek queries fit in a frame, however long their topics' names are.
	maxQueries = 32 << 10
	// keysTimeout bounds the reading of blocked keys that the coordinator does not have in memory.
	keysTimeout = 2 * time.Second
)

// Describe returns what a queue holds, as its coordinator counts it.
func (s *Service) Describe(ctx context.Context, name string, direct bool) (*brokerapi.QueueDescription, error) {
	cat := catalog.New(s.Mirror)
	cat.Refresh(ctx)
	q, target, refusal := s.locate(ctx, cat, name, 0, direct)
	if refusal != nil {
		return nil, refusal
	}
	return route.Call(target,
		func(c *coordinator) (*brokerapi.QueueDescription, *fault.Error) {
			d, err := s.newDescription(q, target)
			if err != nil {
				return nil, err
			}
			if !c.awaitChanges(ctx) {
				d.Note = cmp.Or(d.Note, "the counts include changes that the metastore has yet to record")
			}
			s.addUnread(d, s.Messages.Offsets(ctx, d.queries...), s.Clock.Now().UnixMilli())
			s.addBlockedKeys(ctx, d)
			return d.QueueDescription, nil
		},
		func(peer *brokerapi.BrokerClient) (*brokerapi.QueueDescription, error) {
			return peer.DescribeQueue(ctx, name, true)
		})
}

// DescribeCoordinated describes those of some queues that this broker coordinates, without listing their blocked
// keys. They share their calls to the metastore and to the partitions' owners. Ages are counted up to now, in the
// milliseconds of cluster time.
func (s *Service) DescribeCoordinated(ctx context.Context, names []string, now int64) (all []*Description) {
	cat := catalog.New(s.Mirror)
	cat.Refresh(ctx)
	var queries []*brokerapi.SeekQuery
	for _, name := range names {
		q, target, refusal := s.locate(ctx, cat, name, 0, true)
		if refusal != nil {
			continue
		}
		if d, refusal := s.newDescription(q, target); refusal == nil {
			all, queries = append(all, d), append(queries, d.queries...)
		}
	}
	var found []*brokerapi.Offsets
	for some := range slices.Chunk(queries, maxQueries) {
		found = append(found, s.Messages.Offsets(ctx, some...)...)
	}
	for _, d := range all {
		s.addUnread(d, found[:len(d.queries)], now)
		found = found[len(d.queries):]
	}
	return all
}

// A Description is what a queue holds.
type Description struct {
	*brokerapi.QueueDescription
	// DeadCounted is false if the dead-letter topic did not answer.
	DeadCounted bool

	queue recordedQueue
	read  *dispatch.Description
	// The first query counts the dead letters, and then each source has two.
	queries []*brokerapi.SeekQuery
}

// newDescription begins a description with what a coordinator on this broker knows. addUnread completes it.
func (s *Service) newDescription(found foundQueue, target route.Target[coordinator]) (*Description, *fault.Error) {
	read := target.Local.describe()
	q, err := s.recorded(found)
	if err != nil {
		return nil, err
	}
	d := &Description{QueueDescription: read.QueueDescription, queue: q, read: read}
	d.Queue, d.Coordinator, d.Skipped = q.public, target.Addr, q.Skipped
	d.queries = []*brokerapi.SeekQuery{q.deadQuery()}
	for _, p := range read.Progress {
		oldest, _ := q.oldestJob(p.Partition)
		d.queries = append(d.queries, q.backlogQuery(p.Partition, p.Next), q.backlogQuery(p.Partition, oldest))
	}
	return d, nil
}

// describe counts the messages that the coordinator has read, and says how far it has read in each source.
func (c *coordinator) describe() *dispatch.Description {
	c.mu.Lock()
	defer c.mu.Unlock()
	d := c.dispatcher.Describe(time.Now(), c.service.Mirror.ShortenInTests(dispatch.StallTime))
	d.Note = cmp.Or(c.deadLetters.problem, c.reader.problem(), d.Note)
	if !c.service.Mirror.Connected() {
		d.Note = "nothing is leased or settled while the metastore is out of reach"
	}
	return d
}

// awaitChanges waits briefly for the metastore to record the changes so far, and reports whether it has. Without that a
// queue could be described as empty, and its last job then be listed, or run again after a failover.
func (c *coordinator) awaitChanges(ctx context.Context) bool {
	if !c.service.Mirror.Connected() {
		return false
	}
	var sequence int64
	c.update(func() { sequence = c.dispatcher.Sequence() })
	ctx, cancel := c.service.Mirror.WithTimeout(ctx, catalog.RefreshTimeout)
	defer cancel()
	return c.awaitRecorded(ctx, sequence) == nil
}

// addUnread adds to a description what only the partitions' owners know: the dead letters,
// the messages that the coordinator has yet to read, and the age of the oldest. found has the answers to its queries.
func (s *Service) addUnread(d *Description, found []*brokerapi.Offsets, now int64) {
	for _, answer := range found {
		if answer.Error != nil {
			d.Note = cmp.Or(d.Note, "the counts may be short: "+answer.Error.Message)
		}
		if open := answer.OpenTransaction; open != nil && answer.Backlog == 0 {
			d.Note = cmp.Or(d.Note, messages.WaitingFor(open))
		}
	}
	d.Dead, d.DeadCounted = d.queue.countDead(found[0]), found[0].Error == nil
	for i, p := range d.read.Progress {
		fromNext, fromOldest := found[1+2*i], found[2+2*i]
		if _, ok := d.queue.oldestJob(p.Partition); !ok {
			continue
		}
		unread := fromNext.Backlog - p.Ahead(s.gaps(d.queries[1+2*i]))
		if p.Partition == meta.DeadLetters {
			// Only the letters that have been redriven are the queue's work.
			unread -= d.Dead
		}
		if p.Partition != meta.DeadLetters || p.Next < d.queue.Redriven {
			d.Ready += max(unread-p.Discarded, 0)
		}
		if fromOldest.Backlog > 0 {
			d.OldestMs = max(d.OldestMs, now-fromOldest.BacklogTime)
		}
	}
}

// oldestJob returns the first offset of a source that may be a job. It reports false if no letter has been redriven
// and is unfinished.
func (q recordedQueue) oldestJob(source int32) (offset int64, ok bool) {
	cursor := q.cursor(source)
	offset = cursor.Offset
	for span := range cursor.Spans.From(0) {
		switch {
		case span.First > offset && (source != meta.DeadLetters || offset < q.Redriven):
			return offset, true
		case span.State != meta.Done && !span.Discarded:
			return span.First, true
		}
		offset = span.Limit
	}
	return offset, source != meta.DeadLetters || offset < q.Redriven
}

// addBlockedKeys lists the blocked keys. It leaves empty a key that it would have to read, and cannot.
func (s *Service) addBlockedKeys(ctx context.Context, d *Description) {
	ctx, cancel := context.WithTimeout(ctx, keysTimeout)
	defer cancel()
	messages := messageReader{service: s, queue: d.queue.foundQueue}
	blocked := d.read.BlockedKeys(time.Now())
	slices.SortFunc(blocked, func(a, b dispatch.BlockedKey) int {
		return cmp.Or(cmp.Compare(a.Source, b.Source), cmp.Compare(a.Position, b.Position))
	})
	for _, k := range blocked {
		if k.Key == nil {
			if r, _, _ := messages.at(ctx, k.Source, k.Position); r != nil {
				k.Key = bytes.Clone(dispatch.KeyPrefix(r.Key))
			}
		}
		d.Blocked = append(d.Blocked, k.BlockedKey)
	}
	slices.SortFunc(d.Blocked, func(a, b *brokerapi.BlockedKey) int {
		return cmp.Or(cmp.Compare(b.Waiting, a.Waiting), bytes.Compare(a.Key, b.Key))
	})
}

// backlogQuery asks what a partition, or the dead-letter topic, holds from an offset on.
func (q foundQueue) backlogQuery(source int32, from int64) *brokerapi.SeekQuery {
	at := q.position(source, from)
	return &brokerapi.SeekQuery{Topic: at.Topic, TopicID: at.TopicID, Partition: at.Partition, BacklogFrom: &from}
}

// firstDead returns the offset below which no letter is dead.
func (q recordedQueue) firstDead() int64 { return max(q.Redriven, q.cursor(meta.DeadLetters).Offset) }

func (q recordedQueue) deadQuery() *brokerapi.SeekQuery {
	return q.backlogQuery(meta.DeadLetters, q.firstDead())
}

// countDead takes the answer to deadQuery. The letters that have spans were redriven or discarded one by one.
func (q recordedQueue) countDead(found *brokerapi.Offsets) int64 {
	dead, first := found.Backlog, max(q.firstDead(), found.StartOffset)
	for span := range q.cursor(meta.DeadLetters).Spans.From(first) {
		dead -= span.Limit - max(span.First, first)
	}
	if unchecked := found.EndOffset - max(q.LettersChecked, first); unchecked > 0 {
		dead -= min(unchecked, int64(len(q.discardedDying())))
	}
	return max(dead, 0)
}

// discardedDying returns the jobs that were discarded while being dead-lettered. Their letters may have been stored,
// and are done only once the coordinator has checked them.
func (q recordedQueue) discardedDying() map[brokerapi.JobId]bool {
	jobs := make(map[brokerapi.JobId]bool)
	for source := int32(meta.DeadLetters); source < q.partitions(); source++ {
		for span := range q.cursor(source).Spans.From(0) {
			for offset := span.First; span.Discarded && span.State == meta.DeadLettering && offset < span.Limit; offset++ {
				if partition, origin, known := span.OriginOf(source, offset); known {
					jobs[brokerapi.JobId{Partition: partition, Offset: origin}] = true
				}
			}
		}
	}
	return jobs
}

// gaps returns the gaps that the metadata records in the partition that a query names.
func (s *Service) gaps(query *brokerapi.SeekQuery) (gaps []meta.Gap) {
	key := meta.PartitionKey{Topic: query.TopicID, Partition: query.Partition}
	s.Mirror.View(func(state *meta.State) { gaps = state.Gaps(key) })
	return gaps
}
