package queue

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// Each partition with a backlog gets a fetch of its own, and up to maxFetches are in flight. A reread may exceed
	// that limit by one, so that backlogs cannot keep it waiting.
	maxFetches  = 3
	fetchBytes  = 2 << 20
	rereadBytes = fetchBytes / 8
	// Partitions without a backlog share up to maxPolls long polls. Those all end
	// together, once in each pollInterval, and are then replaced by one.
	maxPolls     = 8
	pollInterval = time.Second
)

// A reader fetches what a coordinator's dispatcher asks for: new messages, and the bodies
// of those that it has dropped from memory and needs again. The coordinator's mutex guards it.
type reader struct {
	*coordinator
	// sources has the dead letters, and then the partitions in order.
	sources []*source
	// nextSource is where the search for a backlog begins, so that each source gets its share.
	nextSource int
	// fetches and polls count those in flight.
	fetches, polls int
}

// A source is one partition, or the dead letters. A read fetches new messages, and a reread fetches bodies that the
// dispatcher needs again. A source has at most one of each in flight.
type source struct {
	partition    int32
	read, reread fetchState
	// hasBacklog is true if the last read did not reach the end.
	hasBacklog bool
	pause      backoff.Backoff
	retryAt    time.Time
}

type fetchState struct {
	inFlight bool
	// err is why the last fetch failed. It is cleared when one succeeds, or the dispatcher no longer wants one.
	err *fault.Error
}

// A fetch is one request, for one or more sources.
type fetch struct {
	request brokerapi.FetchRequest
	sources []*source
	// fresh is true for a read of new messages, and false for a reread.
	fresh bool
}

func (f *fetch) stateOf(s *source) *fetchState {
	if f.fresh {
		return &s.read
	}
	return &s.reread
}

// startFetches starts the fetches that the dispatcher wants, and reports whether any source is waiting to retry.
func (r *reader) startFetches(ctx context.Context, now time.Time) (backingOff bool) {
	layout := r.refresh()
	poll := &fetch{fresh: true}
	wantsMessages, first := r.dispatcher.WantsMessages(), r.nextSource
	for i := range r.sources {
		s := r.sources[(first+i)%len(r.sources)]
		if now.Before(s.retryAt) {
			backingOff = true
			continue
		}
		if offset, wanted := r.dispatcher.NextReread(s.partition); !wanted {
			s.reread.err = nil
		} else if !s.reread.inFlight && r.fetches <= maxFetches {
			r.start(ctx, r.add(new(fetch), s, offset, 0), &r.fetches)
		}
		switch offset, readable := r.dispatcher.NextRead(s.partition); {
		case !readable || !wantsMessages:
			s.read.err = nil
		case s.read.inFlight:
		case !s.hasBacklog:
			r.add(poll, s, offset, layout)
		case r.fetches < maxFetches:
			r.start(ctx, r.add(&fetch{fresh: true}, s, offset, layout), &r.fetches)
			r.nextSource = first + i + 1
		}
	}
	if len(poll.sources) > 0 && r.polls < maxPolls {
		poll.request.WaitMs = int32(backoff.UntilTick(pollInterval).Milliseconds()) + 1
		r.start(ctx, poll, &r.polls)
	}
	return backingOff
}

// refresh gives the dispatcher the queue's latest record and any new
// partitions. It returns the latest layout that may be read, or 0 for any.
func (r *reader) refresh() (layout int32) {
	layout = r.topic.Layout
	r.service.Mirror.View(func(s *meta.State) {
		q, topic := s.Queue(r.queue.ID), s.Topic(r.topic.ID)
		if q == nil {
			return
		}
		var added []*metaapi.QueueCursor
		for id := r.dispatcher.Partitions(); id < topic.Width; id++ {
			added = append(added, s.QueueCursor(q.ID, id))
		}
		r.dispatcher.Update(q, added)
		// A resize may have moved a key from any partition to any other, so every partition must be read up to its
		// cut first. What has been read is done or in its key's queue, so a stuck key does not hold up the cut.
		layout = topic.Layout
		for id := int32(0); id < topic.Width && topic.Layout > 1; id++ {
			next, _ := r.dispatcher.NextRead(id)
			layout = min(layout, meta.LayoutReached(s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: id}), next))
		}
	})
	// meta.DeadLetters is -1, so a source's partition number is its index less one.
	for id := int32(len(r.sources)) + meta.DeadLetters; id < r.dispatcher.Partitions(); id++ {
		r.sources = append(r.sources, &source{partition: id})
	}
	if !r.queue.Ordered {
		return 0
	}
	return layout
}

// add adds a source to a fetch, and returns the fetch.
func (r *reader) add(f *fetch, s *source, offset int64, layout int32) *fetch {
	f.sources = append(f.sources, s)
	f.request.Positions = append(f.request.Positions, r.position(s.partition, offset, layout))
	return f
}

// start makes a fetch in the background, and counts it in inFlight while it lasts.
func (r *reader) start(ctx context.Context, f *fetch, inFlight *int) {
	f.request.MaxBytes = rereadBytes
	if f.fresh {
		f.request.MaxBytes = fetchBytes
	}
	for _, s := range f.sources {
		f.stateOf(s).inFlight = true
	}
	*inFlight++
	r.tasks.Go(func() {
		results := r.fetch(ctx, &f.request)
		r.update(func() {
			*inFlight--
			for i, result := range results {
				r.finish(f, i, result)
			}
		})
	})
}

// finish gives the dispatcher the result for one of a fetch's sources.
func (r *reader) finish(f *fetch, i int, result *brokerapi.Fetched) {
	s := f.sources[i]
	var failure *fault.Error
	switch {
	case result == nil && !f.fresh:
		// The message exists, so its partition must be between owners.
		failure = fault.New(fault.NotOwner, "the partition is changing hands")
	case result == nil:
	case result.Error != nil:
		failure = result.Error
	case result.Gap != nil:
		if skipped := r.dispatcher.AddGap(s.partition, result.Gap, f.fresh); skipped > 0 {
			at := f.request.Positions[i]
			r.service.Logger.Warn("a queue has passed over a gap", "queue", r.queue.Name,
				"topic", at.Topic, "partition", at.Partition, "offset", at.Offset, "offsets", skipped, "reason", result.Gap.Reason)
		}
	default:
		if err := r.dispatcher.AddBatches(s.partition, result.Batches, f.fresh); err != nil {
			failure = fault.New(fault.CorruptBatch, "%v", err)
		}
	}
	*f.stateOf(s) = fetchState{err: failure}
	if f.fresh {
		next, _ := r.dispatcher.NextRead(s.partition)
		s.hasBacklog = result != nil && next < result.EndOffset
	}
	if failure != nil {
		s.retryAt = time.Now().Add(s.pause.Next())
	} else {
		s.pause = backoff.Backoff{}
	}
}

// problem says why a source cannot be read, or returns "" if all can.
func (r *reader) problem() string {
	for _, s := range r.sources {
		if err := cmp.Or(s.read.err, s.reread.err); err != nil {
			at := r.position(s.partition, 0, 0)
			return fmt.Sprintf("partition %d of topic %s cannot be read: %s", at.Partition, at.Topic, err.Message)
		}
	}
	return ""
}
