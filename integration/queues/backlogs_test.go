package queues_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// manyJobs is more than a coordinator keeps open.
const manyJobs = 52_000

func keyed(key string) func(int) string { return func(int) string { return key } }

func TestABacklogHoldsUpNoOtherKeyThroughAResizeAndAFailover(t *testing.T) {
	f := start(t, client.TopicSettings{Partitions: 2}, client.QueueSettings{Ordered: true, Backoff: time.Hour})
	ctx := t.Context()
	f.send(0, manyJobs, keyed("stuck"))
	head := f.lease("w", 1)[0]
	f.settle(brokerapi.Action_RETRY, head)
	runOther := func(n int) {
		t.Helper()
		f.send(n, n+1, keyed("other"))
		job := f.lease("w", 10)[0]
		if number(job) != n {
			t.Fatalf("job %d came in place of %d", number(job), n)
		}
		f.settle(brokerapi.Action_ACK, job)
	}
	runOther(-1)
	_, err := f.client.ResizeTopic(ctx, f.topic.Name, 5)
	f.check(err)
	f.send(manyJobs, manyJobs+100, keyed("stuck"))
	f.Kill(f.Owner(f.topic, 0))
	runOther(-2)
	if d := f.awaitCounts(counts{waiting: manyJobs + 100}); len(d.Blocked) != 1 || d.Blocked[0].Waiting != manyJobs+99 {
		t.Fatalf("the blocked keys are %+v", d.Blocked)
	}

	// A purge up to near the end of the first layout leaves a backlog that is quick to run.
	const first = manyJobs - 100
	ends := make([]int64, head.Partition+1)
	ends[head.Partition] = first
	f.Await("the purge is made", func() error { return f.api().PurgeQueue(ctx, queue, 0, ends) })
	var next atomic.Int64
	next.Store(first)
	f.work(4, func(_ context.Context, job client.Job) error {
		if want := next.Add(1) - 1; string(job.Value) != strconv.FormatInt(want, 10) {
			t.Errorf("job %s came in place of %d", job.Value, want)
		}
		return nil
	})
	if d := f.awaitCounts(counts{}); next.Load() != manyJobs+100 || d.Skipped != 0 {
		t.Errorf("the backlog ran up to %d, and %d were skipped", next.Load(), d.Skipped)
	}
}

func TestWaitingRetriesHoldUpNoJobAndOutlastAFailover(t *testing.T) {
	f := start(t, client.TopicSettings{Partitions: 2}, client.QueueSettings{Ordered: true, Backoff: time.Hour, Lease: time.Hour})
	f.send(0, manyJobs, func(i int) string { return fmt.Sprint("key-", i) })
	for failed := 0; failed < manyJobs; {
		jobs := f.lease("w", limits.Jobs)
		failed += len(jobs) - f.settle(brokerapi.Action_RETRY, jobs...)
	}
	f.Kill(f.Owner(f.topic, 0))
	f.send(manyJobs, manyJobs+1, keyed("key-7"))
	f.send(-1, 0, keyed("new"))
	if jobs := f.lease("w", 10); len(jobs) != 1 || number(jobs[0]) != -1 {
		t.Fatalf("the jobs are %v", jobs)
	}
	f.awaitCounts(counts{leased: 1, waiting: manyJobs + 1})

	retries := f.jobs(client.JobFilter{Key: []byte("key-7")})
	f.check(f.client.RetryJobs(t.Context(), queue, retries[0].ID))
	for _, want := range []int{7, manyJobs} {
		job := f.lease("w", 10)[0]
		if number(job) != want {
			t.Fatalf("job %d came in place of %d", number(job), want)
		}
		f.settle(brokerapi.Action_ACK, job)
	}
}

func TestAJobThatRunsTooLongIsCancelledAndFreesItsKey(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, JobTimeout: time.Second, MaxAttempts: 1})
	f.send(0, 2, keyed("k"))
	cause, hung := make(chan error, 1), make(chan struct{})
	defer close(hung)
	f.work(2, func(ctx context.Context, job client.Job) error {
		if job.Offset == 0 {
			<-ctx.Done()
			cause <- context.Cause(ctx)
			<-hung
		}
		return nil
	})
	f.awaitCounts(counts{dead: 1})
	if err := <-cause; !errors.Is(err, client.ErrJobTimedOut) {
		t.Errorf("the handler was cancelled by %v", err)
	}
	f.wantJobs(client.JobFilter{}, "0:0 k dead 1 it timed out after 1s")
}

func TestTheQueueTimesOutAJobWhoseWorkerDoesNot(t *testing.T) {
	settings := client.QueueSettings{JobTimeout: time.Second, Lease: time.Hour, Backoff: time.Hour}
	f := start(t, client.TopicSettings{}, settings)
	f.send(0, 1, nil)
	job := f.lease("w", 1)[0]
	f.awaitCounts(counts{waiting: 1})
	f.wantJobs(client.JobFilter{}, "0:0  retrying 1 it timed out after 1s")
	if f.settle(brokerapi.Action_ACK, job) != 1 {
		t.Error("the job was acked after its timeout")
	}
}
