package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// SteeredQueue is the queue that an operator alters, pauses and purges, and whose jobs it retries, discards and
// redrives. Its handlers postpone some jobs, which then block their keys until the operator retries them.
const SteeredQueue = "steered"

const postponement = 24 * time.Hour

// A Steerer makes the operator's calls on SteeredQueue, one at a time.
type Steerer struct {
	Client *client.Client
	Log    *history.Recorder
	Random *rand.Rand
	// Through, if it is set, makes each call, which is of a Thrift method.
	Through func(method string, do func())
}

// Turn retries some of the postponed jobs, and makes one other change. A pause lasts for about pause.
func (s *Steerer) Turn(ctx context.Context, pause time.Duration) {
	c := s.Client
	if postponed, _ := s.postponed(ctx); len(postponed) > 0 {
		_ = s.changeJobs(ctx, history.RetryJob, c.RetryJobs, postponed[s.Random.IntN(len(postponed)+1)/2:]...)
	}
	// The history has the outcome of each call.
	switch draw := s.Random.IntN(24); {
	case draw == 0:
		_ = s.call(history.Purge, "purgeQueue", nil, func() error { return c.PurgeQueue(ctx, SteeredQueue) })
	case draw <= 3:
		_ = s.call(history.Pause, "pauseQueue", nil, func() error { return c.PauseQueue(ctx, SteeredQueue) })
		backoff.Sleep(ctx, pause)
		_ = history.Retry(ctx, time.Minute, s.resume)
	case draw <= 5:
		_ = s.call(history.Alter, "alterQueue", nil, func() error {
			changes := client.QueueSettings{Lease: lease + time.Duration(s.Random.IntN(200))*time.Millisecond}
			_, err := c.AlterQueue(ctx, SteeredQueue, changes)
			return err
		})
	case draw <= 10:
		_ = s.changeJobs(ctx, history.RedriveJob, c.RedriveJobs, s.pick(ctx, client.JobDead)...)
	case draw <= 16:
		state := []client.JobState{client.JobLeased, client.JobRetrying, client.JobDead}[draw%3]
		_ = s.changeJobs(ctx, history.DiscardJob, c.DiscardJobs, s.pick(ctx, state)...)
	case draw <= 18:
		// The message after a blocked key's head is often untried, and sometimes waits behind that key.
		for _, job := range s.pick(ctx, client.JobRetrying) {
			job.Offset += 1 + s.Random.Int64N(8)
			_ = s.changeJobs(ctx, history.DiscardJob, c.DiscardJobs, job)
		}
	}
}

// free lets the queue drain.
func (s *Steerer) free(ctx context.Context) error {
	postponed, err := s.postponed(ctx)
	return errors.Join(err, s.resume(ctx), s.changeJobs(ctx, history.RetryJob, s.Client.RetryJobs, postponed...))
}

func (s *Steerer) resume(ctx context.Context) error {
	return s.call(history.Resume, "pauseQueue", nil, func() error { return s.Client.ResumeQueue(ctx, SteeredQueue) })
}

func (s *Steerer) postponed(ctx context.Context) (ids []client.JobID, _ error) {
	jobs, err := s.Client.ListJobs(ctx, SteeredQueue, client.JobFilter{State: client.JobRetrying})
	for _, job := range jobs {
		if job.RetryIn > time.Minute {
			ids = append(ids, job.ID)
		}
	}
	return ids, err
}

// pick returns one job in a state, or none.
func (s *Steerer) pick(ctx context.Context, state client.JobState) []client.JobID {
	jobs, _ := s.Client.ListJobs(ctx, SteeredQueue, client.JobFilter{State: state})
	if len(jobs) == 0 {
		return nil
	}
	return []client.JobID{jobs[s.Random.IntN(len(jobs))].ID}
}

func (s *Steerer) changeJobs(
	ctx context.Context, name string, change func(context.Context, string, ...client.JobID) error, jobs ...client.JobID,
) error {
	if len(jobs) == 0 {
		return nil
	}
	return s.call(name, "changeJobs", jobs, func() error { return change(ctx, SteeredQueue, jobs...) })
}

// call makes a call, and records it for each of its jobs, or once if it has none.
func (s *Steerer) call(name, method string, jobs []client.JobID, do func() error) (err error) {
	e := history.Event{Op: history.Steer, Start: s.Log.Now(), Queue: SteeredQueue, Topic: Topic, Note: name}
	if s.Through == nil {
		err = do()
	} else {
		s.Through(method, func() { err = do() })
	}
	if errors.Is(err, client.ErrJobNotFound) && !errors.Is(err, client.ErrUnavailable) {
		e.Outcome = history.Failed
	}
	if jobs == nil {
		s.Log.Record(e, err)
	}
	for _, job := range jobs {
		e.Partition, e.Offset = job.Partition, job.Offset
		s.Log.Record(e, err)
	}
	return err
}
