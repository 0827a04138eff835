package queue

// This file has the calls by which an operator redrives, purges, retries and discards a queue's jobs.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// Redrive makes a queue read its dead-letter topic up to the present end, and returns how many letters that adds. The
// letters are not copied back to the queue's topic, so that topic's other readers do not see them.
func (s *Service) Redrive(ctx context.Context, name string, id int64) (int64, error) {
	cat := catalog.New(s.Mirror)
	var count int64
	receipt, err := cat.Change(ctx, meta.Subject("queue", name, "jobs"), func() (*metaapi.Command, *fault.Error) {
		q, err := s.findRecorded(ctx, cat, name, id)
		if err != nil {
			return nil, err
		}
		dead := s.Messages.Offsets(ctx, q.deadQuery())[0]
		count = q.countDead(dead)
		return &metaapi.Command{Redrive: &metaapi.Redrive{Queue: q.ID, Limit: dead.EndOffset, Count: count}}, dead.Error
	})
	if err != nil {
		return 0, err
	}
	if receipt.Index == 0 {
		// At format 1 the metastore keeps no receipt, and so cannot return the count.
		return count, nil
	}
	return receipt.Value, nil
}

// Ends returns the end of each partition of a queue's topic.
func (s *Service) Ends(ctx context.Context, name string, id int64) ([]int64, error) {
	cat := catalog.New(s.Mirror)
	if !cat.Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	q, err := s.findRecorded(ctx, cat, name, id)
	if err != nil {
		return nil, err
	}
	ends, err := s.endsOf(ctx, q)
	return ends, fault.OrNil(err)
}

func (s *Service) endsOf(ctx context.Context, q recordedQueue) ([]int64, *fault.Error) {
	return s.offsetsAt(ctx, q.public.Settings.Topic, q.Topic, q.partitions(), nil)
}

// Purge drops a queue's jobs below some ends, or below the present ones if none are given.
func (s *Service) Purge(ctx context.Context, name string, id int64, given []int64) error {
	purge := func(q recordedQueue) (*metaapi.Command, *fault.Error) {
		ends, err := s.endsOf(ctx, q)
		if err != nil {
			return nil, err
		}
		for i, end := range given {
			if i >= len(ends) || end < 0 || end > ends[i] {
				return nil, fault.New(fault.Invalid, "topic %q has no offset %d in partition %d", q.public.Settings.Topic, end, i)
			}
		}
		if len(given) > 0 {
			ends = given //mutant:purge-ends
		}
		return &metaapi.Command{PurgeQueue: &metaapi.PurgeQueue{Queue: q.ID, Ends: ends}}, nil
	}
	return fault.OrNil(s.change(ctx, name, id, "jobs", "purging a queue", purge))
}

var jobActions = map[brokerapi.JobAction]metaapi.JobAction{
	brokerapi.JobAction_RETRY:   metaapi.JobAction_RETRY,
	brokerapi.JobAction_DISCARD: metaapi.JobAction_DISCARD,
	brokerapi.JobAction_REDRIVE: metaapi.JobAction_REDRIVE,
}

// ChangeJobs retries, discards or redrives all of some jobs, or none.
func (s *Service) ChangeJobs(
	ctx context.Context, name string, id int64, action brokerapi.JobAction, ids []*brokerapi.JobId,
) error {
	if jobActions[action] == 0 {
		return fault.New(fault.Invalid, "action %d is none of RETRY, DISCARD and REDRIVE", int64(action))
	}
	if err := fault.CheckRange("the number of jobs", int32(len(ids)), limits.NamedJobs, "the limit"); err != nil {
		return err
	}
	change := func(q recordedQueue) (*metaapi.Command, *fault.Error) {
		finder := jobFinder{queue: q, messages: messageReader{service: s, queue: q.foundQueue}}
		jobs, err := finder.find(ctx, ids)
		command := &metaapi.ChangeJobs{Queue: q.ID, Action: jobActions[action]}
		for _, job := range jobs {
			err = cmp.Or(err, job.check(q.Name, action))
			command.Jobs = append(command.Jobs, job.place)
		}
		return &metaapi.Command{ChangeJobs: command}, err
	}
	return fault.OrNil(s.change(ctx, name, id, "jobs", "changing single jobs", change))
}

// A foundJob is where a queue has a job. Its place is nil if the queue does not have it. Its state is 0 if it is
// waiting for its first attempt.
type foundJob struct {
	id    brokerapi.JobId
	place *metaapi.JobPlace
	state brokerapi.JobState
}

var stateWords = map[brokerapi.JobState]string{
	0:                           "untried",
	brokerapi.JobState_LEASED:   "leased",
	brokerapi.JobState_RETRYING: "waiting for a retry",
	brokerapi.JobState_DEAD:     "dead",
}

// check says why an action is not for a job, or returns nil.
func (j *foundJob) check(queue string, action brokerapi.JobAction) *fault.Error {
	job := fmt.Sprintf("job %d:%d of queue %q", j.id.Partition, j.id.Offset, queue)
	switch {
	case j.place == nil:
		return fault.New(fault.JobNotFound, "%s does not exist, or is done", job)
	case j.state == brokerapi.JobState_DYING && action != brokerapi.JobAction_DISCARD:
		return fault.New(fault.Unavailable, "%s is being dead-lettered, and can be redriven once its letter is stored", job)
	case action == brokerapi.JobAction_RETRY && j.state == brokerapi.JobState_DEAD:
		return fault.New(fault.JobNotFound, "%s is dead; redrive it instead", job)
	case action == brokerapi.JobAction_RETRY && j.state != brokerapi.JobState_RETRYING:
		return fault.New(fault.JobNotFound, "%s is %s; it has no retry to bring forward", job, stateWords[j.state])
	case action == brokerapi.JobAction_REDRIVE && j.state != brokerapi.JobState_DEAD:
		return fault.New(fault.JobNotFound, "%s is %s; only a dead letter can be redriven", job, stateWords[j.state])
	}
	return nil
}

// A jobFinder finds jobs by their places in the queue's topic.
type jobFinder struct {
	queue    recordedQueue
	messages messageReader
	// parked has the parked keys of the partition that was last asked about.
	parked          map[meta.KeyHash]int64
	parkedPartition int32
}

// find returns each job once, in order.
func (f *jobFinder) find(ctx context.Context, ids []*brokerapi.JobId) (jobs []*foundJob, _ *fault.Error) {
	ids = slices.SortedFunc(slices.Values(ids), func(a, b *brokerapi.JobId) int {
		return cmp.Or(cmp.Compare(a.Partition, b.Partition), cmp.Compare(a.Offset, b.Offset))
	})
	mayBeLetters := make(map[brokerapi.JobId]*foundJob)
	for _, id := range slices.CompactFunc(ids, (*brokerapi.JobId).Equals) {
		job := &foundJob{id: *id}
		jobs = append(jobs, job)
		if id.Partition < 0 || id.Partition >= f.queue.partitions() || id.Offset < 0 {
			continue
		}
		span := f.queue.cursor(id.Partition).SpanAt(id.Offset)
		if err := f.findInTopic(ctx, job, &span); err != nil {
			return nil, err
		}
		if job.place == nil && span.State == meta.Done {
			mayBeLetters[*id] = job
		}
	}
	return jobs, f.findLetters(ctx, mayBeLetters)
}

func (f *jobFinder) findInTopic(ctx context.Context, job *foundJob, span *meta.Span) *fault.Error {
	cursor := f.queue.cursor(job.id.Partition)
	place := &metaapi.JobPlace{Source: job.id.Partition, Offset: job.id.Offset, Key: int64(span.Key)}
	discarded := func(other *metaapi.JobPlace) bool {
		return other.Source == place.Source && other.Offset == place.Offset
	}
	switch {
	case place.Offset < cursor.Offset || span.State == meta.Done && !f.queue.Ordered:
		return nil
	case span.Discarded || slices.ContainsFunc(f.queue.Discarded, discarded):
		return nil
	case span.State == meta.Untried || span.State == meta.Done:
		r, _, err := f.messages.at(ctx, place.Source, place.Offset)
		if r == nil {
			return err
		}
		key := meta.HashKey(r.Key)
		if place.Key = int64(key); span.State == meta.Done && !f.isParked(cursor, key, place.Offset) {
			return nil
		}
	}
	job.place, job.state = place, f.queue.stateOf(place.Source, span)
	return nil
}

func (f *jobFinder) isParked(cursor *meta.QueueCursor, key meta.KeyHash, offset int64) bool {
	if f.parked == nil || f.parkedPartition != cursor.Partition {
		f.parked, f.parkedPartition = cursor.ParkedFrom(), cursor.Partition
	}
	from, ok := f.parked[key]
	return ok && from <= offset
}

// findLetters reads the letters that are not done, oldest first, until it has found some jobs. A job has at most one
// such letter, unless it is being dead-lettered again, and then the older one stands for it.
func (f *jobFinder) findLetters(ctx context.Context, wanted map[brokerapi.JobId]*foundJob) *fault.Error {
	for span := range f.queue.unfinished(meta.DeadLetters, 0) {
		for offset := span.First; offset < span.Limit && len(wanted) > 0; {
			r, next, err := f.messages.at(ctx, meta.DeadLetters, offset)
			if err != nil {
				return err
			}
			if r != nil {
				letter, ours := dispatch.ReadLetter(*r, f.queue.Name)
				if job := wanted[brokerapi.JobId{Partition: letter.Partition, Offset: letter.Offset}]; ours && job != nil {
					delete(wanted, job.id)
					if !span.Discarded {
						job.place = &metaapi.JobPlace{Source: meta.DeadLetters, Offset: offset}
						job.state = f.queue.stateOf(meta.DeadLetters, &span)
					}
				}
			}
			offset = next
		}
	}
	return nil
}
