package machine

// This file has the commands by which an operator changes a queue's jobs. Each edits the spans that the coordinator has
// recorded, and then fences that coordinator, whose successor reads them afresh.

import (
	"maps"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// purgeQueue spares the jobs that are being dead-lettered, since their letters may be on their way.
func (d *decision) purgeQueue(c *metaapi.PurgeQueue) refusal {
	q, refusal := d.queue(c.Queue)
	if refusal != nil {
		return refusal
	}
	for _, cursor := range d.state.QueueCursors(q.ID) {
		if cursor.Partition == meta.DeadLetters {
			d.changeSpans(cursor, purgeRedriven(q, cursor))
		} else if int(cursor.Partition) < len(c.Ends) {
			d.changeSpans(cursor, purgeBelow(q, cursor, c.Ends[cursor.Partition]))
		}
	}
	if len(d.changes) > 0 {
		q.Discarded = slices.DeleteFunc(slices.Clone(q.Discarded), func(job *metaapi.JobPlace) bool {
			return int(job.Source) < len(c.Ends) && job.Offset < c.Ends[job.Source]
		})
		d.reviseQueue(*q)
	}
	return nil
}

// changeSpans lays some spans over a cursor, first to last.
func (d *decision) changeSpans(cursor *meta.QueueCursor, spans []meta.Span) {
	if len(spans) > 0 {
		change := meta.CursorChange(cursor.Queue, cursor.Partition, meta.Flatten(spans), d.state.Format())
		d.change(metaapi.Change{QueueCursor: change})
	}
}

// purgeBelow returns the spans that make a partition done up to an offset. If the queue has passed later messages, some
// may belong to a parked key. That key then stays parked, and the coordinator counts what is left of it.
func purgeBelow(q *metaapi.Queue, cursor *meta.QueueCursor, end int64) (spans []meta.Span) {
	var changed bool
	first := cursor.Offset
	keepsParked := cursor.Spans.Limit() > end //mutant:purge-parked
	covered := first
	for span := range cursor.Spans.From(0) {
		if span.First >= end {
			break
		}
		covered, changed = span.Limit, changed || span.First > covered
		switch {
		case span.State == meta.Parked && keepsParked:
			changed = changed || span.PurgedTo < end
			span.Waiting, span.PurgedTo = 0, max(span.PurgedTo, end)
		case holdsKeyAtWorker(q, span):
			changed = changed || !span.Discarded
			span.Limit, span.Discarded = min(span.Limit, end), true
		case span.State != meta.DeadLettering:
			changed = changed || span.State != meta.Done
			continue
		}
		spans = append(appendDone(spans, first, span.First), span)
		first = span.Limit
	}
	if !changed && covered >= end {
		return nil
	}
	return appendDone(spans, first, end)
}

// purgeRedriven returns the spans that make the redriven letters done.
func purgeRedriven(q *metaapi.Queue, cursor *meta.QueueCursor) []meta.Span {
	spans := appendDone(nil, cursor.Offset, q.Redriven)
	for span := range cursor.Spans.From(0) {
		switch {
		case holdsKeyAtWorker(q, span):
			span.Discarded = true
			spans = append(spans, span)
		case span.State == meta.DeadLettering:
			spans = append(spans, span)
		case span.State != meta.Done:
			spans = appendDone(spans, span.First, span.Limit)
		}
	}
	return spans
}

// holdsKeyAtWorker reports whether a worker may be running a span's jobs, so that their keys' next jobs must wait even
// if these are discarded.
func holdsKeyAtWorker(q *metaapi.Queue, span meta.Span) bool {
	return q.Ordered && span.State == meta.Leased && !hasNoKeys(span) //mutant:discarded-lease
}

func hasNoKeys(span meta.Span) bool {
	for offset := span.First; offset < span.Limit; offset++ {
		if span.KeyAt(offset) != meta.NoKey {
			return false
		}
	}
	return true
}

func appendDone(spans []meta.Span, first, limit int64) []meta.Span {
	if first >= limit {
		return spans
	}
	return append(spans, meta.Span{First: first, Limit: limit, State: meta.Done})
}

func (d *decision) changeJobs(c *metaapi.ChangeJobs) refusal {
	q, refusal := d.queue(c.Queue)
	if refusal != nil {
		return refusal
	}
	bySource := make(map[int32][]*metaapi.JobPlace)
	for _, job := range c.Jobs {
		if d.state.QueueCursor(q.ID, job.Source) == nil || job.Offset < 0 || job.Offset == math.MaxInt64 {
			return invalid("queue %q has no offset %d in partition %d", q.Name, job.Offset, job.Source)
		}
		bySource[job.Source] = append(bySource[job.Source], job)
	}
	discarded := len(q.Discarded)
	for _, source := range slices.Sorted(maps.Keys(bySource)) {
		edit := jobEdit{queue: q, cursor: d.state.QueueCursor(q.ID, source)}
		for _, job := range bySource[source] {
			if !edit.apply(c.Action, job) {
				return refuse(metaapi.Code_STALE_EPOCH, "a job of queue %q has just changed its state", q.Name)
			}
		}
		d.changeSpans(edit.cursor, edit.spans)
	}
	if len(q.Discarded) > limits.NamedJobs {
		return refuse(metaapi.Code_OVER_CAPACITY,
			"queue %q would have over %d discarded jobs whose turn has yet to come; "+
				"retry or discard the jobs that block their keys first", q.Name, limits.NamedJobs)
	}
	if len(d.changes) > 0 || len(q.Discarded) > discarded {
		d.reviseQueue(*q)
	}
	return nil
}

// A jobEdit gathers the changes to the jobs of one source.
type jobEdit struct {
	// queue is a copy, which the edit may change.
	queue  *metaapi.Queue
	cursor *meta.QueueCursor
	spans  []meta.Span
	// parked is nil until it is needed.
	parked map[meta.KeyHash]int64
}

// apply reports false if the job is not in a state that the action is for.
func (e *jobEdit) apply(action metaapi.JobAction, job *metaapi.JobPlace) bool {
	span := e.cursor.SpanAt(job.Offset)
	switch action {
	case metaapi.JobAction_RETRY:
		// A job that no longer waits has had its retry.
		if span.State == meta.Retrying && span.Due != 0 {
			span.Due = 0
			e.spans = append(e.spans, span)
		}
		return true
	case metaapi.JobAction_REDRIVE:
		isDead := job.Source == meta.DeadLetters && span.State == meta.Untried && job.Offset >= e.queue.Redriven
		span.State = meta.Redriven
		e.spans = append(e.spans, span)
		return isDead
	case metaapi.JobAction_DISCARD:
		return e.discard(job, span)
	}
	return false
}

func (e *jobEdit) discard(job *metaapi.JobPlace, span meta.Span) bool {
	mayBeParked := e.queue.Ordered && job.Source != meta.DeadLetters
	switch state := span.State; {
	case span.Discarded:
		return false
	case state == meta.DeadLettering || holdsKeyAtWorker(e.queue, span):
		span.Discarded = true
		e.spans = append(e.spans, span)
	case state == meta.Done && (!mayBeParked || !e.isParked(job)):
		// It may have become a dead letter.
		return false
	case mayBeParked && (state == meta.Done || state == meta.Parked || state == meta.Untried):
		// A span could not say this, since a parked key's messages are found again whatever their spans say.
		if !slices.ContainsFunc(e.queue.Discarded, samePlace(job)) {
			e.queue.Discarded = append(slices.Clip(e.queue.Discarded), job)
		}
	default:
		e.spans = appendDone(e.spans, job.Offset, job.Offset+1)
	}
	return true
}

func (e *jobEdit) isParked(job *metaapi.JobPlace) bool {
	if e.parked == nil {
		e.parked = e.cursor.ParkedFrom()
	}
	from, ok := e.parked[meta.KeyHash(job.Key)]
	return ok && from <= job.Offset
}

func samePlace(job *metaapi.JobPlace) func(*metaapi.JobPlace) bool {
	return func(other *metaapi.JobPlace) bool { return other.Source == job.Source && other.Offset == job.Offset }
}

// stillDiscarded returns a queue's discarded jobs, less those that its coordinator has dropped or has passed as gaps.
func (d *decision) stillDiscarded(q *metaapi.Queue, dropped []*metaapi.JobPlace) []*metaapi.JobPlace {
	return slices.DeleteFunc(slices.Clone(q.Discarded), func(job *metaapi.JobPlace) bool {
		return job.Offset < d.state.QueueCursor(q.ID, job.Source).Offset || slices.ContainsFunc(dropped, samePlace(job))
	})
}
