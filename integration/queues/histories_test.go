package queues_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

var histories = flag.Uint64("histories", 4, "how many random histories of an operator's changes a queue is put through")

type fate int

const (
	fateReady fate = iota
	fateLeased
	fateRetrying
	fateDead
	fateDone
)

// A modelJob is what a job must be, given the calls that have been confirmed.
type modelJob struct {
	id       client.JobID
	key      string
	fate     fate
	failures int32
	redriven bool
	leased   *brokerapi.Job
}

// A steering makes one call at a time, so that it knows every job's fate exactly.
type steering struct {
	*fixture
	r       *rand.Rand
	ordered bool
	all     []*modelJob
	steps   []int
}

func (s *steering) with(fates ...fate) (jobs []*modelJob) {
	for _, j := range s.all {
		if slices.Contains(fates, j.fate) {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// some returns up to three jobs with some fates.
func (s *steering) some(fates ...fate) (jobs []*modelJob, ids []client.JobID) {
	jobs = s.with(fates...)
	s.r.Shuffle(len(jobs), func(a, b int) { jobs[a], jobs[b] = jobs[b], jobs[a] })
	jobs = jobs[:min(len(jobs), 1+s.r.IntN(3))]
	for _, j := range jobs {
		ids = append(ids, j.id)
	}
	return jobs, ids
}

func (s *steering) produce() {
	for range 1 + s.r.IntN(6) {
		j := &modelJob{key: string("aaabbcde"[s.r.IntN(8)])}
		stored := testkit.Must(s.producer.Send(s.t.Context(), client.Message{Key: []byte(j.key), Value: fmt.Append(nil, len(s.all))}))(s.t)
		j.id, s.all = client.JobID(stored), append(s.all, j)
	}
}

// runnable reports whether the queue must have a job to lease.
func (s *steering) runnable() bool {
	return slices.ContainsFunc(s.with(fateReady), func(j *modelJob) bool {
		return !s.ordered || !slices.ContainsFunc(s.all, func(o *modelJob) bool {
			return o.key == j.key && (o.fate == fateLeased || o.fate == fateRetrying)
		})
	})
}

func (s *steering) take() {
	if !s.runnable() {
		return
	}
	var jobs []*brokerapi.Job
	s.Until("a job is leased", func() bool { jobs = s.tryLease("w", 3); return len(jobs) > 0 })
	for _, job := range jobs {
		n := number(job)
		j := s.all[n]
		if j.fate != fateReady || job.Attempt != j.failures+1 || j.id != (client.JobID{Partition: int(job.Partition), Offset: job.Offset}) {
			s.t.Fatalf("%v is leased, and was %+v", job, j)
		}
		for i, o := range s.all {
			earlier := i < n && o.fate == fateReady && !o.redriven && !j.redriven
			if s.ordered && o.key == j.key && (o.fate == fateLeased || o.fate == fateRetrying || earlier) {
				s.t.Fatalf("%+v is leased while %+v is unfinished", j, o)
			}
		}
		j.fate, j.leased = fateLeased, job
	}
}

func (s *steering) answer(j *modelJob, action brokerapi.Action) {
	if s.settle(action, j.leased) != 0 {
		s.t.Fatalf("%v of %+v was refused", action, j)
	}
	switch action {
	case brokerapi.Action_ACK:
		j.fate = fateDone
	case brokerapi.Action_RETRY:
		j.fate, j.failures = fateRetrying, j.failures+1
	case brokerapi.Action_RELEASE:
		j.fate = fateReady
	default:
		j.fate = fateDead
		s.Until("the letter is written", func() bool { return len(s.jobs(client.JobFilter{State: client.JobDying})) == 0 })
	}
}

func (s *steering) drop(jobs []*modelJob) {
	for _, j := range jobs {
		if j.fate == fateLeased && s.settle(brokerapi.Action_ACK, j.leased) != 1 {
			s.t.Fatalf("%+v was acked after it was dropped", j)
		}
		j.fate = fateDone
	}
}

func revive(jobs []*modelJob) {
	for _, j := range jobs {
		j.fate, j.failures, j.redriven = fateReady, 0, true
	}
}

func (s *steering) retry(jobs []*modelJob) {
	for _, j := range jobs {
		s.check(s.client.RetryJobs(s.t.Context(), queue, j.id))
		j.fate = fateReady
	}
}

func (s *steering) checkCounts() {
	open, leased, dead := int64(len(s.with(fateReady, fateLeased, fateRetrying))), len(s.with(fateLeased)), len(s.with(fateDead))
	s.Until(fmt.Sprintf("%d jobs are unfinished, %d leased and %d dead", open, leased, dead), func() bool {
		d, err := s.client.DescribeQueue(s.t.Context(), queue)
		return err == nil && d.Ready+d.Leased+d.Waiting == open && int(d.Leased) == leased && int(d.Dead) == dead && d.Skipped == 0
	})
}

// explain logs what a failed history has done.
func (s *steering) explain() {
	if s.t.Failed() {
		for _, c := range s.State().QueueCursors(testkit.Must(s.client.DescribeQueue(s.t.Context(), queue))(s.t).ID) {
			s.t.Logf("source %d is at %d, with %v", c.Partition, c.Offset, slices.Collect(c.Spans.From(0)))
		}
		s.t.Logf("the steps were %v", s.steps)
		for _, j := range s.all {
			s.t.Logf("job %v of key %s has fate %d", j.id, j.key, j.fate)
		}
	}
}

func (s *steering) step() {
	ctx, c, n := s.t.Context(), s.client, s.r.IntN(100)
	switch s.steps = append(s.steps, n); {
	case n < 14:
		s.produce()
	case n < 36:
		s.take()
	case n < 62:
		jobs, _ := s.some(fateLeased)
		for _, j := range jobs {
			s.answer(j, brokerapi.Action_ACK+brokerapi.Action(s.r.IntN(4)))
		}
	case n < 68:
		jobs, _ := s.some(fateRetrying)
		s.retry(jobs)
	case n < 75:
		if jobs, ids := s.some(fateReady, fateLeased, fateRetrying, fateDead); len(jobs) > 0 {
			s.check(c.DiscardJobs(ctx, queue, ids...))
			s.drop(jobs)
		}
	case n < 78:
		if jobs, ids := s.some(fateDone); len(jobs) > 0 {
			if err := c.DiscardJobs(ctx, queue, ids[0]); !errors.Is(err, client.ErrJobNotFound) {
				s.t.Errorf("discarding %+v, which is done, gave %v", jobs[0], err)
			}
		}
	case n < 83:
		if jobs, ids := s.some(fateDead); len(jobs) > 0 {
			s.check(c.RedriveJobs(ctx, queue, ids...))
			revive(jobs)
		}
	case n < 85:
		dead := s.with(fateDead)
		if count := testkit.Must(c.RedriveQueue(ctx, queue))(s.t); int(count) != len(dead) {
			s.t.Fatalf("%d of %d letters were redriven", count, len(dead))
		}
		revive(dead)
	case n < 87:
		// Messages arrive between the purge's two calls.
		var ends []int64
		s.Await("the ends are known", func() (err error) { ends, err = s.api().QueueEnds(ctx, queue, 0); return err })
		purged := s.with(fateReady, fateLeased, fateRetrying)
		if s.r.IntN(3) > 0 {
			s.produce()
			s.checkCounts()
		}
		s.Await("the purge is made", func() error { return s.api().PurgeQueue(ctx, queue, 0, ends) })
		s.drop(purged)
	case n < 91:
		testkit.Must(c.ResizeTopic(ctx, s.topic.Name, 1+s.r.IntN(4)))(s.t)
	case n < 92:
		s.moveQueue()
	default:
		s.checkCounts()
	}
}

func TestAQueueKeepsItsRulesUnderRandomSteeringAndResizes(t *testing.T) {
	t.Parallel()
	for seed := range *histories {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			settings := client.QueueSettings{Ordered: seed%4 > 0, Lease: time.Hour, Backoff: time.Hour, MaxAttempts: 1000}
			s := &steering{r: rand.New(rand.NewPCG(seed, 0)), ordered: settings.Ordered}
			s.fixture = start(t, client.TopicSettings{Partitions: 2}, settings)
			defer s.explain()
			for range 500 {
				s.step()
			}
			for len(s.with(fateReady, fateLeased, fateRetrying)) > 0 {
				s.retry(s.with(fateRetrying))
				s.take()
				for _, j := range s.with(fateLeased) {
					s.answer(j, brokerapi.Action_ACK)
				}
			}
			s.checkCounts()
		})
	}
}
