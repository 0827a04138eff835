package queues_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

func at(offset int64) client.JobID { return client.JobID{Offset: offset} }

func (f *fixture) jobs(filter client.JobFilter) []client.JobSummary {
	f.t.Helper()
	return testkit.Must(f.client.ListJobs(f.t.Context(), queue, filter))(f.t)
}

func (f *fixture) wantJobs(filter client.JobFilter, want ...string) {
	f.t.Helper()
	var got []string
	for _, j := range f.jobs(filter) {
		got = append(got, strings.TrimSpace(fmt.Sprintf("%v %s %s %d %s%s", j.ID, j.Key, j.State, j.Failures, j.Reason, j.Worker)))
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("the jobs are %q, not %q", got, want)
	}
}

// next leases one job, which must have a number and be at an attempt.
func (f *fixture) next(n int, attempt int32) *brokerapi.Job {
	f.t.Helper()
	job := f.lease("w", 1)[0]
	if number(job) != n || job.Attempt != attempt {
		f.t.Fatalf("got attempt %d of job %d, not attempt %d of job %d", job.Attempt, number(job), attempt, n)
	}
	return job
}

func TestJobsAreListedRetriedDiscardedAndRedriven(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, Backoff: time.Hour, Lease: time.Hour})
	ctx, c := t.Context(), f.client
	f.send(0, 8, func(i int) string { return string("abcdaaab"[i]) })
	f.settle(brokerapi.Action_RETRY, f.next(0, 1))
	leased := f.next(1, 1)
	f.settle(brokerapi.Action_REJECT, f.next(2, 1))
	f.awaitCounts(counts{ready: 1, leased: 1, waiting: 5, dead: 1})
	f.settle(brokerapi.Action_REJECT, f.next(3, 1))
	f.awaitCounts(counts{leased: 1, waiting: 5, dead: 2})
	f.wantJobs(client.JobFilter{}, "0:0 a retrying 1", "0:1 b leased 0 w", "0:2 c dead 1", "0:3 d dead 1")
	f.wantJobs(client.JobFilter{State: client.JobDead, Limit: 1}, "0:2 c dead 1")
	f.wantJobs(client.JobFilter{Key: []byte("d")}, "0:3 d dead 1")

	for _, err := range []error{
		c.RetryJobs(ctx, queue, at(0), at(1)), c.RetryJobs(ctx, queue, at(2)), c.RedriveJobs(ctx, queue, at(2), at(0)),
		c.DiscardJobs(ctx, queue, at(0), at(8)), c.DiscardJobs(ctx, queue, client.JobID{Partition: 1}),
	} {
		if !errors.Is(err, client.ErrJobNotFound) {
			t.Errorf("a change to the wrong jobs gave %v", err)
		}
	}
	f.awaitCounts(counts{leased: 1, waiting: 5, dead: 2})

	f.check(c.DiscardJobs(ctx, queue, at(1), at(2), at(5)))
	if d := f.awaitCounts(counts{waiting: 4, dead: 1}); d.Blocked[0].Waiting != 2 {
		t.Errorf("the blocked keys are %+v", d.Blocked)
	}
	f.wantJobs(client.JobFilter{}, "0:0 a retrying 1", "0:3 d dead 1")
	f.Kill(f.Owner(f.topic, 0))
	if f.settle(brokerapi.Action_EXTEND, leased) != 1 {
		t.Error("a discarded job's lease was extended")
	}
	// Its key waits until the worker has stopped it.
	f.awaitCounts(counts{waiting: 4, dead: 1})
	if f.settle(brokerapi.Action_ACK, leased) != 1 {
		t.Error("a discarded job was acked")
	}
	f.settle(brokerapi.Action_ACK, f.next(7, 1))
	f.check(c.RetryJobs(ctx, queue, at(0)))
	f.settle(brokerapi.Action_ACK, f.next(0, 2))
	f.settle(brokerapi.Action_ACK, f.next(4, 1))
	f.settle(brokerapi.Action_ACK, f.next(6, 1))
	f.awaitCounts(counts{dead: 1})

	f.check(c.RedriveJobs(ctx, queue, at(3)))
	redriven := f.next(3, 1)
	f.wantJobs(client.JobFilter{}, "0:3 d leased 0 w")
	if f.awaitCounts(counts{leased: 1}).Oldest <= 0 {
		t.Error("the redriven job has no age")
	}
	f.settle(brokerapi.Action_ACK, redriven)
	if count := testkit.Must(c.RedriveQueue(ctx, queue))(t); count != 0 {
		t.Errorf("%d letters were left to redrive", count)
	}
	f.awaitCounts(counts{})
}

func TestAPausedQueueLeasesNothingAndTakesAnswers(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour})
	ctx := t.Context()
	f.send(0, 2, nil)
	job := f.next(0, 1)
	f.check(f.client.PauseQueue(ctx, queue))
	if f.settle(brokerapi.Action_ACK, job) != 0 {
		t.Error("the pause ended a lease")
	}
	f.Kill(f.Owner(f.topic, 0))
	if !f.awaitCounts(counts{ready: 1}).Paused {
		t.Error("the queue is not described as paused")
	}
	request := &brokerapi.LeaseRequest{Queue: queue, Worker: "w", MaxJobs: 1, WaitMs: 200}
	if leased := testkit.Must(f.api().Lease(ctx, request))(t); len(leased.Jobs) > 0 {
		t.Errorf("the paused queue leased %v", leased.Jobs)
	}
	f.work(1, func(context.Context, client.Job) error { return nil })
	f.check(f.client.ResumeQueue(ctx, queue))
	f.awaitCounts(counts{})
}

func TestAnAlterHoldsForLaterLeasesAndFailures(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour, Backoff: time.Hour})
	f.send(0, 2, nil)
	before := f.next(0, 1)
	altered := testkit.Must(f.client.AlterQueue(t.Context(), queue, client.QueueSettings{Lease: time.Second, MaxAttempts: 1}))(t)
	if altered.Lease != time.Second || altered.MaxAttempts != 1 || altered.Backoff != time.Hour {
		t.Errorf("the queue is %+v", altered)
	}
	f.lease("another", 1)
	f.awaitCounts(counts{leased: 1, dead: 1})
	if f.settle(brokerapi.Action_ACK, before) != 0 {
		t.Error("the alter shortened a lease that had been given")
	}
	for _, bad := range []client.QueueSettings{{Ordered: true}, {Topic: "other"}, {MaxBackoff: time.Second}, {From: client.Latest()}} {
		if _, err := f.client.AlterQueue(t.Context(), queue, bad); !errors.Is(err, client.ErrInvalid) {
			t.Errorf("altering %+v gave %v", bad, err)
		}
	}
}

func TestAPurgeDropsAllButDeadLettersAndLaterMessages(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, Backoff: time.Hour, Lease: time.Hour})
	ctx := t.Context()
	f.send(0, 6, func(i int) string { return string("abcdab"[i]) })
	f.settle(brokerapi.Action_RETRY, f.next(0, 1))
	leased := f.next(1, 1)
	f.settle(brokerapi.Action_REJECT, f.next(2, 1))
	f.awaitCounts(counts{ready: 1, leased: 1, waiting: 3, dead: 1})

	// These reach the queue between the purge's two calls.
	ends := testkit.Must(f.api().QueueEnds(ctx, queue, 0))(t)
	f.send(6, 8, keyed("a"))
	f.awaitCounts(counts{ready: 1, leased: 1, waiting: 5, dead: 1})
	f.check(f.api().PurgeQueue(ctx, queue, 0, ends))
	if f.settle(brokerapi.Action_ACK, leased) != 1 {
		t.Error("a purged job was acked")
	}
	f.awaitCounts(counts{ready: 1, waiting: 1, dead: 1})
	f.settle(brokerapi.Action_ACK, f.next(6, 1))
	f.check(f.client.PurgeQueue(ctx, queue))
	f.awaitCounts(counts{dead: 1})
}

func TestAQueueStartsAtTheLatestMessageOrAtATime(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	ctx := t.Context()
	f.send(0, 3, nil)
	between := f.ReadAll(f.topic)[2].AppendTime.Add(time.Millisecond)
	f.Until("the clock has moved on", func() bool { return time.Now().After(between.Add(time.Second / 10)) })
	f.send(3, 5, nil)
	for want, from := range map[int]client.Position{0: client.Earliest(), 3: client.AtTime(between), 5: client.Latest()} {
		f.check(f.client.DeleteQueue(ctx, queue))
		testkit.Must(f.client.CreateQueue(ctx, queue, client.QueueSettings{Topic: f.topic.Name, From: from}))(t)
		f.awaitCounts(counts{ready: int64(5 - want)})
	}
}

func TestAWorkerTakesFromItsFirstQueueThatHasAJob(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	ctx, cancel := context.WithCancel(t.Context())
	f.CreateTopic("urgent", client.TopicSettings{})
	testkit.Must(f.client.CreateQueue(ctx, "urgent", client.QueueSettings{Topic: "urgent"}))(t)
	urgent := testkit.Must(f.client.NewProducer(ctx, "urgent", client.ProducerConfig{}))(t)
	testkit.Must(urgent.Send(ctx, client.Message{}))(t)
	f.send(0, 2, nil)
	f.Until("the urgent queue has read its job", func() bool {
		leased, err := f.api().Lease(ctx, &brokerapi.LeaseRequest{Queue: "urgent", Worker: "w", WaitMs: 200, Peek: true})
		return err == nil && leased.HasJobs
	})

	began, ended := make(chan string), make(chan error)
	go func() {
		ended <- f.client.WorkQueues(ctx, []string{"urgent", queue}, client.WorkerConfig{}, func(_ context.Context, job client.Job) error {
			began <- job.Queue
			return nil
		})
	}()
	got := []string{<-began, <-began, <-began}
	// The worker now waits for both queues.
	f.awaitCounts(counts{})
	f.send(2, 3, nil)
	got = append(got, <-began)
	f.awaitCounts(counts{})
	testkit.Must(urgent.Send(ctx, client.Message{}))(t)
	got = append(got, <-began)
	cancel()
	if err, want := <-ended, []string{"urgent", queue, queue, queue, "urgent"}; !errors.Is(err, context.Canceled) || !slices.Equal(got, want) {
		t.Errorf("the worker took from %q, and ended with %v", got, err)
	}
}

// makeSuspects leaves two jobs whose last attempts have expired together, so that each must run alone.
func (f *fixture) makeSuspects(first int) {
	f.t.Helper()
	f.send(first, first+2, nil)
	for leased := 0; leased < 2; {
		leased += len(f.lease("doomed", 2))
	}
	f.Until("their leases have expired", func() bool {
		return len(f.jobs(client.JobFilter{State: client.JobRetrying})) == 2
	})
}

func TestAJobRunsAloneThroughAnOperatorsChange(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Second, MaxAttempts: 1})
	f.makeSuspects(0)
	testkit.Must(f.client.AlterQueue(t.Context(), queue, client.QueueSettings{Lease: time.Hour}))(t)
	first := f.lease("w", 10)
	if jobs := f.tryLease("w", 10); len(first) != 1 || len(jobs) > 0 {
		t.Fatalf("the worker got %d jobs and then %d", len(first), len(jobs))
	}
	f.reload()
	f.awaitCounts(counts{ready: 1, leased: 1})
	request := &brokerapi.LeaseRequest{Queue: queue, Worker: "w", MaxJobs: 10, WaitMs: 1000}
	if jobs := testkit.Must(f.api().Lease(t.Context(), request))(t).Jobs; len(jobs) > 0 {
		t.Errorf("the worker got job %d while it had job %d, and each was to run alone", number(jobs[0]), number(first[0]))
	}
}

func TestAStuckKeysBacklogCanBeDiscarded(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, Backoff: time.Hour})
	f.send(0, 1002, keyed("k"))
	f.settle(brokerapi.Action_RETRY, f.next(0, 1))
	f.awaitCounts(counts{waiting: 1002})
	var ids []client.JobID
	for offset := range int64(1000) {
		ids = append(ids, at(offset+1))
	}
	f.check(f.client.DiscardJobs(t.Context(), queue, ids...))
	f.check(f.client.DiscardJobs(t.Context(), queue, at(0)))
	f.settle(brokerapi.Action_ACK, f.next(1001, 1))
	f.awaitCounts(counts{})
}

func TestAPurgeSparesAJobWhoseLetterIsOnItsWay(t *testing.T) {
	r := startRejection(t, 0)
	r.Net.Cut(r.coordinator.Host, r.letterOwner.Host)
	r.reject()
	r.AwaitHeld(r.coordinator, r.letterOwner, jobBytes)
	r.check(r.coordinator.BrokerAPI().PurgeQueue(t.Context(), queue, 0, nil))
	if span := r.State().QueueCursor(r.State().QueueNamed(queue).ID, 0).SpanAt(1); span.State != meta.DeadLettering {
		t.Errorf("the job is %v", span.State)
	}
	r.Net.Heal()
	r.awaitCounts(counts{dead: 1})
}

func TestADiscardedJobsKeyWaitsUntilItsHandlerHasReturned(t *testing.T) {
	t.Parallel()
	for name, drop := range map[string]func(*fixture) error{
		"discard": func(f *fixture) error { return f.client.DiscardJobs(f.t.Context(), queue, at(0)) },
		"purge":   func(f *fixture) error { return f.api().PurgeQueue(f.t.Context(), queue, 0, []int64{1}) },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, Lease: 4 * time.Second})
			f.send(0, 2, keyed("a"))
			began, returned := make(chan struct{}), make(chan struct{})
			f.work(2, func(ctx context.Context, job client.Job) error {
				if job.Offset == 0 {
					defer close(returned)
					close(began)
					<-ctx.Done()
					return ctx.Err()
				}
				select {
				case <-returned:
				default:
					t.Error("the key's next job began beside the one that was dropped")
				}
				return nil
			})
			<-began
			f.check(drop(f))
			f.awaitCounts(counts{})
		})
	}
}

func TestAJobWhoseLetterCannotBeWrittenIsDiscardedAndItsKeyGoesOn(t *testing.T) {
	f := start(t, client.TopicSettings{Replicas: 1}, client.QueueSettings{})
	f.send(0, 2, keyed("a"))
	f.breakLetters(client.QueueSettings{Ordered: true})
	f.settle(brokerapi.Action_REJECT, f.next(0, 1))
	f.check(f.client.DiscardJobs(t.Context(), queue, at(0)))
	f.settle(brokerapi.Action_ACK, f.next(1, 1))

	f.StartAll()
	f.Until("the letter is stored and discarded", func() bool {
		return f.State().QueueCursor(f.State().QueueNamed(queue).ID, 0).Offset == 2
	})
	f.awaitCounts(counts{})
	f.wantJobs(client.JobFilter{})
	if count := testkit.Must(f.client.RedriveQueue(t.Context(), queue))(t); count != 0 {
		t.Errorf("%d letters were redriven", count)
	}
}
