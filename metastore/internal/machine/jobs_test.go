package machine

import (
	"fmt"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const parkedKey = meta.KeyHash(77)

func purge(id int64, ends ...int64) command {
	return &metaapi.Command{PurgeQueue: &metaapi.PurgeQueue{Queue: id, Ends: ends}}
}

// changeJobs names jobs of parkedKey.
func changeJobs(id int64, action metaapi.JobAction, source int32, offsets ...int64) command {
	change := &metaapi.ChangeJobs{Queue: id, Action: action}
	for _, offset := range offsets {
		change.Jobs = append(change.Jobs, &metaapi.JobPlace{Source: source, Offset: offset, Key: int64(parkedKey)})
	}
	return &metaapi.Command{ChangeJobs: change}
}

// newJobsScript has an ordered queue whose partition 0 has a retry at 0, a leased job at 1, a job that is being
// dead-lettered at 2, and a key that is parked from 4. The queue has read up to 10.
func newJobsScript(t *testing.T) (_ *script, queue int64) {
	t.Helper()
	s, creation := newScript(t), createQueue("q", 0, "dead", 1)
	creation.CreateQueue.Queue.Topic, creation.CreateQueue.Queue.Ordered = s.topic, true
	q := s.do(creation)
	record := advance(s.claim(), q, 1, 0)
	record.AdvanceQueue.Changes[0] = meta.CursorChange(q, 0, []meta.Span{
		{First: 0, Limit: 1, State: meta.Retrying, Failures: 1, Due: 5000, Key: parkedKey},
		{First: 1, Limit: 2, State: meta.Leased, Lease: &meta.Lease{Number: 9}},
		{First: 2, Limit: 3, State: meta.DeadLettering, Failures: 1},
		{First: 3, Limit: 4, State: meta.Done},
		{First: 4, Limit: 5, State: meta.Parked, Key: parkedKey, Waiting: 3},
		{First: 5, Limit: 10, State: meta.Done},
	}, 2)
	s.do(record)
	return s, q
}

func (s *script) spans(queue int64, source int32) string {
	cursor := s.QueueCursor(queue, source)
	parts := []string{fmt.Sprint("at ", cursor.Offset)}
	for span := range cursor.Spans.From(0) {
		parts = append(parts, fmt.Sprintf("%d-%d %v", span.First, span.Limit, span.State))
		if span.Discarded {
			parts[len(parts)-1] += " and discarded"
		}
	}
	return strings.Join(parts, ", ")
}

func TestAnOperatorsChangeFencesTheCoordinator(t *testing.T) {
	s, q := newJobsScript(t)
	for _, change := range []command{
		{AlterQueue: &metaapi.AlterQueue{Queue: q, Paused: new(true)}},
		changeJobs(q, metaapi.JobAction_RETRY, 0, 0),
		changeJobs(q, metaapi.JobAction_DISCARD, 0, 6),
		purge(q, 10),
	} {
		late := advance(s.claim(), q, 99, 0, &metaapi.Span{First: 20, Limit: 21, State: metaapi.SpanState_LEASED})
		late.AdvanceQueue.Revision = s.Queue(q).Revision
		s.twice(change)
		s.refused(late, metaapi.Code_STALE_EPOCH, "has been changed")
	}
}

func TestAnAlterChangesOnlyWhatItNames(t *testing.T) {
	s, q := newQueueScript(t)
	s.twice(&metaapi.Command{AlterQueue: &metaapi.AlterQueue{Queue: q, MaxBackoffMs: new(int64(50)), JobTimeoutMs: new(int64(7))}})
	s.twice(&metaapi.Command{AlterQueue: &metaapi.AlterQueue{Queue: q, JobTimeoutMs: new(int64(0))}})
	s.refused(&metaapi.Command{AlterQueue: &metaapi.AlterQueue{Queue: q, BackoffMs: new(int64(51))}}, metaapi.Code_INVALID, "over the max")
	equal(s, "the max backoff", s.Queue(q).MaxBackoffMs, 50)
	equal(s, "the job timeout", s.Queue(q).JobTimeoutMs, 0)
}

func TestAPurgeLeavesAKeyParkedIfLaterMessagesHaveBeenPassed(t *testing.T) {
	s, q := newJobsScript(t)
	s.twice(purge(q, 7))
	equal(s, "the cursor", s.spans(q, 0), "at 1, 1-2 LEASED and discarded, 2-3 DEAD_LETTERING, 3-4 DONE, 4-5 PARKED, 5-10 DONE")
	equal(s, "where the key's jobs begin", s.QueueCursor(q, 0).ParkedFrom()[parkedKey], 7)
	s.idle(purge(q, 6))
	s.twice(purge(q, 12))
	equal(s, "the cursor", s.spans(q, 0), "at 1, 1-2 LEASED and discarded, 2-3 DEAD_LETTERING, 3-12 DONE")
}

func TestJobsAreChangedAllOrNone(t *testing.T) {
	s, q := newJobsScript(t)
	s.refused(changeJobs(q, metaapi.JobAction_DISCARD, 0, 0, 6, 3), metaapi.Code_STALE_EPOCH, "changed its state")
	s.refused(changeJobs(q, metaapi.JobAction_DISCARD, 7, 0), metaapi.Code_INVALID, "no offset")
	s.refused(changeJobs(q, metaapi.JobAction_REDRIVE, 0, 0), metaapi.Code_STALE_EPOCH, "changed its state")

	s.do(changeJobs(q, metaapi.JobAction_DISCARD, 0, 0, 1, 2, 6, 11))
	equal(s, "the cursor", s.spans(q, 0), "at 1, 1-2 LEASED and discarded, 2-3 DEAD_LETTERING and discarded, 3-4 DONE, 4-5 PARKED, 5-10 DONE")
	s.refused(changeJobs(q, metaapi.JobAction_DISCARD, 0, 1), metaapi.Code_STALE_EPOCH, "changed its state")
	equal(s, "the jobs whose turn has yet to come", len(s.Queue(q).Discarded), 2)

	s.do(changeJobs(q, metaapi.JobAction_REDRIVE, meta.DeadLetters, 1))
	s.refused(changeJobs(q, metaapi.JobAction_REDRIVE, meta.DeadLetters, 1), metaapi.Code_STALE_EPOCH, "changed its state")
	s.do(changeJobs(q, metaapi.JobAction_DISCARD, meta.DeadLetters, 0))
	equal(s, "the letters", s.spans(q, meta.DeadLetters), "at 1, 1-2 REDRIVEN")
}

func TestTheJobsDiscardedBeforeTheirTurnAreBounded(t *testing.T) {
	s, q := newJobsScript(t)
	var offsets []int64
	for i := range int64(limits.NamedJobs) {
		offsets = append(offsets, 100+i)
	}
	s.twice(changeJobs(q, metaapi.JobAction_DISCARD, 0, offsets...))
	s.refused(changeJobs(q, metaapi.JobAction_DISCARD, 0, 99), metaapi.Code_OVER_CAPACITY, "yet to come")
}
