package queue

// This file lists a queue's jobs. Any broker can, since the metadata has their states and the topics have the rest.

import (
	"bytes"
	"cmp"
	"context"
	"iter"
	"math"
	"sort"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

const (
	defaultListedJobs = 100
	listedKeyBytes    = 1024
	// searchTime is how long one call looks for jobs, before it returns a short page.
	searchTime = time.Second
)

// ListJobs returns a page of the jobs that are leased, wait for a retry, or are dead.
func (s *Service) ListJobs(ctx context.Context, request *brokerapi.ListJobsRequest) (*brokerapi.JobPage, error) {
	if err := checkListJobs(request); err != nil {
		return nil, err
	}
	cat := catalog.New(s.Mirror)
	cat.Refresh(ctx)
	q, err := s.findRecorded(ctx, cat, request.Queue, request.QueueID)
	if err != nil {
		return nil, err
	}
	l := lister{
		request: request, queue: q, messages: messageReader{service: s, queue: q.foundQueue},
		keyHash: meta.HashKey(request.Key), now: s.Clock.Now().UnixMilli(), deadline: time.Now().Add(searchTime),
		discardedDying: sync.OnceValue(q.discardedDying),
	}
	start := cmp.Or(request.Start, new(brokerapi.JobCursor))
	if start.Source < meta.DeadLetters || start.Source >= q.partitions() || start.Position < 0 {
		return nil, fault.New(fault.Invalid, "the start is not a place in the list of queue %q", q.Name)
	}
	for source, from := start.Source, start.Position; ; source, from = source+1, 0 {
		if source == q.partitions() {
			source = meta.DeadLetters
		}
		if err := l.list(ctx, source, from); err != nil || l.page.Following != nil || source == meta.DeadLetters {
			return &l.page, fault.OrNil(err)
		}
	}
}

func checkListJobs(request *brokerapi.ListJobsRequest) *fault.Error {
	if request == nil {
		return fault.NoRequest()
	}
	if s := request.State; s != nil && (*s < brokerapi.JobState_LEASED || *s > brokerapi.JobState_DEAD) {
		return fault.New(fault.Invalid, "state %d is none of LEASED, RETRYING, DYING and DEAD", int64(*s))
	}
	return fault.CheckRange("the limit", cmp.Or(request.Limit, defaultListedJobs), limits.NamedJobs, "the most in a page")
}

// A lister fills one page.
type lister struct {
	request  *brokerapi.ListJobsRequest
	keyHash  meta.KeyHash
	queue    recordedQueue
	messages messageReader
	// discardedDying asks the queue at most once.
	discardedDying func() map[brokerapi.JobId]bool
	// now is in milliseconds of cluster time.
	now      int64
	deadline time.Time
	page     brokerapi.JobPage
	// searched is set once a message has been looked at, so that every page makes progress.
	searched bool
}

// list adds a source's jobs from an offset on, until the page ends.
func (l *lister) list(ctx context.Context, source int32, from int64) *fault.Error {
	for span := range l.queue.unfinished(source, from) {
		state := l.queue.stateOf(source, &span)
		otherKey := l.request.Key != nil && span.Key != meta.UnknownKey && span.Key != l.keyHash
		if state == 0 || span.Discarded || otherKey || l.request.State != nil && *l.request.State != state {
			continue
		}
		for offset := max(span.First, from); offset < span.Limit; {
			r, next, err := l.messages.at(ctx, source, offset)
			if err != nil {
				return err
			}
			job := l.summarize(source, offset, &span, state, r)
			full := job != nil && len(l.page.Jobs) == int(cmp.Or(l.request.Limit, defaultListedJobs))
			if full || l.searched && time.Now().After(l.deadline) {
				l.page.Following = &brokerapi.JobCursor{Source: source, Position: offset}
				return nil
			}
			if job != nil {
				l.page.Jobs = append(l.page.Jobs, job)
			}
			if offset, l.searched = offset+1, true; state == brokerapi.JobState_DEAD {
				offset = next
			}
		}
	}
	return nil
}

// summarize returns nil for a job that is not to be listed. r is nil if the message has been lost.
func (l *lister) summarize(
	source int32, offset int64, span *meta.Span, state brokerapi.JobState, r *record.Record,
) *brokerapi.JobSummary {
	job := &brokerapi.JobSummary{ID: new(brokerapi.JobId), State: state, Failures: span.Failures, Reason: span.Reason}
	var identified bool
	job.ID.Partition, job.ID.Offset, identified = span.OriginOf(source, offset)
	if r != nil && source == meta.DeadLetters {
		var letter dispatch.Letter
		letter, identified = dispatch.ReadLetter(*r, l.queue.Name)
		job.ID.Partition, job.ID.Offset = letter.Partition, letter.Offset
		if state == brokerapi.JobState_DEAD {
			identified = identified && (offset < l.queue.LettersChecked || !l.discardedDying()[*job.ID])
			job.Failures, job.Reason = letter.Failures, limits.ValidText(string(letter.Reason))
		}
	}
	var key []byte
	if r != nil {
		key = r.Key
	}
	if !identified || l.request.Key != nil && (key == nil || !bytes.Equal(key, l.request.Key)) {
		return nil
	}
	job.Key = bytes.Clone(key[:min(len(key), listedKeyBytes)])
	if span.Lease != nil {
		job.Worker = span.Lease.Worker
	}
	if state == brokerapi.JobState_RETRYING {
		job.RetryInMs = max(span.Due-l.now, 0)
	}
	return job
}

// unfinished yields a source's spans that are not done, from an offset on. For the dead letters it also yields the
// offsets that have no span, as Untried spans, of which each is wholly dead or wholly redriven.
func (q recordedQueue) unfinished(source int32, from int64) iter.Seq[meta.Span] {
	return func(yield func(meta.Span) bool) {
		cursor := q.cursor(source)
		next := max(cursor.Offset, from)
		yieldUntried := func(limit int64) bool {
			redriven := min(max(q.Redriven, next), limit)
			return source != meta.DeadLetters ||
				(next >= redriven || yield(meta.Span{First: next, Limit: redriven})) &&
					(max(next, redriven) >= limit || yield(meta.Span{First: redriven, Limit: limit}))
		}
		for span := range cursor.Spans.From(next) {
			if !yieldUntried(span.First) || span.State != meta.Done && !yield(span) {
				return
			}
			next = span.Limit
		}
		yieldUntried(math.MaxInt64)
	}
}

// stateOf returns the state of a span's jobs, or 0 if they are waiting for their first attempt.
func (q recordedQueue) stateOf(source int32, span *meta.Span) brokerapi.JobState {
	switch {
	case span.State == meta.Leased:
		return brokerapi.JobState_LEASED
	case span.State == meta.DeadLettering:
		return brokerapi.JobState_DYING
	case span.State == meta.Retrying && (span.Failures > 0 || span.Alone):
		return brokerapi.JobState_RETRYING
	case span.State == meta.Untried && source == meta.DeadLetters && span.First >= q.Redriven:
		return brokerapi.JobState_DEAD
	}
	return 0
}

// A messageReader reads a queue's messages one at a time. It is quickest if their offsets rise.
type messageReader struct {
	service *Service
	queue   foundQueue

	// records are those of one batch of a source, and batches are the rest of the fetch that brought it.
	source  int32
	records []record.Record
	batches []*brokerapi.StoredBatch
}

// at returns the record at an offset, and the next offset that may have one. The record is nil if there is none.
func (r *messageReader) at(ctx context.Context, source int32, offset int64) (*record.Record, int64, *fault.Error) {
	if source != r.source || len(r.records) > 0 && offset < r.records[0].Offset {
		r.source, r.records, r.batches = source, nil, nil
	}
	for len(r.records) == 0 || offset > r.records[len(r.records)-1].Offset {
		if len(r.batches) == 0 {
			fetched := r.fetch(ctx, offset)
			switch {
			case fetched == nil || fault.Is(fetched.Error, fault.OffsetOutOfRange):
				return nil, math.MaxInt64, nil
			case fetched.Error != nil:
				return nil, 0, fetched.Error
			case fetched.Gap != nil:
				return nil, fetched.Gap.NextOffset, nil
			}
			r.batches = fetched.Batches
		}
		batch := record.Batch(r.batches[0].Batch)
		if r.batches, r.records = r.batches[1:], r.records[:0]; batch.End() <= offset {
			continue
		}
		for next, err := range batch.Records() {
			if err != nil {
				return nil, 0, fault.New(fault.CorruptBatch, "%v", err)
			}
			r.records = append(r.records, next)
		}
	}
	i := sort.Search(len(r.records), func(i int) bool { return r.records[i].Offset >= offset })
	if next := r.records[i].Offset; next > offset {
		return nil, next, nil
	}
	return &r.records[i], offset + 1, nil
}

// fetch returns nil at the source's end. It waits briefly for a partition that is moving.
func (r *messageReader) fetch(ctx context.Context, offset int64) (fetched *brokerapi.Fetched) {
	request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{r.queue.position(r.source, offset)}}
	request.MaxBytes = rereadBytes
	route.Retry(ctx, catalog.ReadyTimeout, func() bool {
		fetched = r.service.fetchPositions(ctx, request)[0]
		return fetched != nil && fault.Is(fetched.Error, fault.NotOwner)
	})
	if fetched != nil && fetched.Error == nil && fetched.Gap == nil && len(fetched.Batches) == 0 {
		return nil
	}
	return fetched
}
