package queue

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	fetchBytes  = 2 << 20
	rereadBytes = fetchBytes / 8
	// Partitions without a backlog are read by long polls. A partition that catches up cannot join a poll in flight, so
	// it starts another, up to maxPolls. All polls end at the same tick of pollInterval, and one poll then replaces
	// them.
	maxPolls     = 8
	pollInterval = time.Second
)

// maxFetches bounds the fetches of each kind that are in flight, apart from polls. Each is for one source.
var maxFetches = [dispatch.ReadKinds]int{dispatch.Fresh: 3, dispatch.Reread: 3, dispatch.Scan: 2}

// A reader fetches what a coordinator's dispatcher asks for: new messages, and those that it has dropped from memory
// and needs again. The coordinator's mutex guards it.
type reader struct {
	*coordinator
	// sources has the dead letters, and then the partitions in order.
	sources []*source
	// nextSource is where the search for each kind of read begins, so that each source gets its share.
	nextSource [dispatch.ReadKinds]int
	// fetches and polls count the requests that are in flight.
	fetches [dispatch.ReadKinds]int
	polls   int
}

// A source is one partition, or the dead letters. It has at most one read of each kind in flight.
type source struct {
	partition int32
	reads     [dispatch.ReadKinds]readState
	// hasBacklog is true if the last read of new messages did not reach the end.
	hasBacklog bool
}

type readState struct {
	inFlight bool
	// err is why the last read failed. It is cleared when one succeeds, or the dispatcher no longer wants one.
	err     *fault.Error
	pause   backoff.Backoff
	retryAt time.Time
}

// A fetch is one request, for one or more sources.
type fetch struct {
	kind    dispatch.ReadKind
	request brokerapi.FetchRequest
	sources []*source
}

// startFetches starts the fetches that the dispatcher wants, and reports whether any source is waiting to retry.
func (r *reader) startFetches(ctx context.Context, now time.Time) (backingOff bool) {
	layout := r.refresh()
	poll := &fetch{kind: dispatch.Fresh}
	for kind := range dispatch.ReadKinds {
		first := r.nextSource[kind]
		for i := range r.sources {
			s := r.sources[(first+i)%len(r.sources)]
			state, polled := &s.reads[kind], kind == dispatch.Fresh && !s.hasBacklog
			backingOff = backingOff || now.Before(state.retryAt)
			if state.inFlight || now.Before(state.retryAt) || !polled && r.fetches[kind] == maxFetches[kind] {
				continue
			}
			switch offset, wanted := r.dispatcher.NextRead(kind, s.partition); {
			case !wanted:
				state.err = nil
			case polled:
				r.add(poll, s, offset, layout)
			default:
				r.start(ctx, r.add(&fetch{kind: kind}, s, offset, layout), &r.fetches[kind])
				r.nextSource[kind] = (first + i + 1) % len(r.sources)
			}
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
		if q == nil || q.Revision != r.queue.Revision {
			return
		}
		var added []*meta.QueueCursor
		for id := r.dispatcher.Partitions(); id < topic.Width; id++ {
			added = append(added, s.QueueCursor(q.ID, id))
		}
		r.dispatcher.Update(q, added)
		// A resize may have moved any key, so no partition is read past its cut until all have been read up to theirs. A
		// stuck key does not delay this: its messages need only have been read, and not done.
		layout = topic.Layout
		for id := int32(0); id < topic.Width && topic.Layout > 1; id++ {
			partition := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: id})
			layout = min(layout, meta.LayoutReached(partition, r.dispatcher.FirstUnread(id)))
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
	if f.kind != dispatch.Fresh {
		layout = 0
	}
	f.sources = append(f.sources, s)
	f.request.Positions = append(f.request.Positions, r.position(s.partition, offset, layout))
	return f
}

// start makes a fetch in the background, and counts it in inFlight while it lasts.
func (r *reader) start(ctx context.Context, f *fetch, inFlight *int) {
	f.request.MaxBytes = fetchBytes
	if f.kind == dispatch.Reread {
		f.request.MaxBytes = rereadBytes
	}
	for _, s := range f.sources {
		s.reads[f.kind].inFlight = true
	}
	*inFlight++
	r.tasks.Go(func() {
		results := r.service.fetchPositions(ctx, &f.request)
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
	s, at := f.sources[i], f.request.Positions[i]
	read := dispatch.Read{Kind: f.kind, Partition: s.partition, Offset: at.Offset}
	var failure *fault.Error
	switch {
	case result == nil && f.kind != dispatch.Fresh:
		// The message exists, so its partition must be between owners.
		failure = fault.New(fault.NotOwner, "the partition is changing hands")
	case result == nil:
	case result.Error != nil:
		failure = result.Error
	case result.Gap != nil:
		if skipped := r.dispatcher.AddGap(read, result.Gap); skipped > 0 {
			r.service.Logger.Warn("a queue has passed over a gap", "queue", r.queue.Name,
				"topic", at.Topic, "partition", at.Partition, "offset", at.Offset, "offsets", skipped, "reason", result.Gap.Reason)
		}
	default:
		if err := r.dispatcher.AddBatches(read, result.Batches); err != nil {
			failure = fault.New(fault.CorruptBatch, "%v", err)
		}
	}
	if f.kind == dispatch.Fresh {
		s.hasBacklog = result != nil && r.dispatcher.FirstUnread(s.partition) < result.EndOffset
	}
	if state := &s.reads[f.kind]; failure != nil {
		state.inFlight, state.err, state.retryAt = false, failure, time.Now().Add(state.pause.Next())
	} else {
		*state = readState{}
	}
}

// problem says why a source cannot be read, or returns "" if all can.
func (r *reader) problem() string {
	for _, s := range r.sources {
		for _, state := range s.reads {
			if state.err != nil {
				at := r.position(s.partition, 0, 0)
				return fmt.Sprintf("partition %d of topic %s cannot be read: %s", at.Partition, at.Topic, state.err.Message)
			}
		}
	}
	return ""
}

// fetchPositions returns a result for each position. A result is nil if the position had no messages, gap or error.
func (s *Service) fetchPositions(ctx context.Context, request *brokerapi.FetchRequest) []*brokerapi.Fetched {
	ctx, cancel := context.WithTimeout(ctx, topicTimeout)
	defer cancel()
	results := make([]*brokerapi.Fetched, len(request.Positions))
	response, err := s.Messages.Fetch(ctx, request)
	if err != nil {
		failed := &brokerapi.Fetched{Error: fault.New(fault.Unavailable, "%v", err)}
		return slices.Repeat([]*brokerapi.Fetched{failed}, len(results))
	}
	for _, result := range response.Results {
		results[result.Position] = result
	}
	return results
}
