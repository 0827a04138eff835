package queues_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// tryLease makes one call for jobs.
func (f *fixture) tryLease(worker string, most int32) []*brokerapi.Job {
	leased, err := f.api().Lease(f.t.Context(), &brokerapi.LeaseRequest{Queue: queue, Worker: worker, MaxJobs: most, WaitMs: 100})
	if err != nil {
		return nil
	}
	return leased.Jobs
}

// sendLarge stores incompressible messages without keys.
func (f *fixture) sendLarge(count, size int) {
	f.t.Helper()
	for range count {
		value := make([]byte, size)
		_, _ = rand.Read(value)
		f.check(f.producer.SendAsync(f.t.Context(), client.Message{Value: value}, nil))
	}
	f.check(f.producer.Flush(f.t.Context()))
}

// reload makes a change that should have no effect on any job, and that starts a new coordinator.
func (f *fixture) reload() {
	f.t.Helper()
	testkit.Must(f.client.AlterQueue(f.t.Context(), queue, client.QueueSettings{MaxBackoff: 2 * time.Hour}))(f.t)
}

// bookieOf returns the bookie that has the first ledger of a partition with one replica.
func (f *fixture) bookieOf(partition int) *testcluster.Node {
	f.t.Helper()
	id := f.Chain(f.topic, partition)[0].WriteSet[0].Bookie
	return f.Bookies[slices.IndexFunc(f.Bookies, func(n *testcluster.Node) bool { return n.Record().ID == id })]
}

// breakLetters gives the queue a dead-letter topic that cannot be written. The queue's topic must have one replica.
func (f *fixture) breakLetters(settings client.QueueSettings) {
	f.t.Helper()
	ctx := f.t.Context()
	f.CreateTopic("letters", client.TopicSettings{Replicas: 3, Quorum: 3})
	f.check(f.client.DeleteQueue(ctx, queue))
	settings.Topic, settings.DeadLetter = f.topic.Name, "letters"
	testkit.Must(f.client.CreateQueue(ctx, queue, settings))(f.t)
	needed := f.bookieOf(0)
	f.Kill(slices.DeleteFunc(slices.Clone(f.Bookies), func(n *testcluster.Node) bool { return n == needed })...)
}

func TestALeasedJobThatRetentionRemovedHoldsUpNoOtherKey(t *testing.T) {
	f := start(t, client.TopicSettings{RetentionBytes: 64 << 10}, client.QueueSettings{Ordered: true, Lease: time.Hour})
	f.send(0, 1, keyed("slow"))
	f.next(0, 1)
	f.Until("retention has removed the leased message", func() bool {
		f.sendLarge(1, 64<<10)
		f.settle(brokerapi.Action_ACK, f.lease("quick", 10)...)
		return testkit.Must(f.client.Offsets(t.Context(), f.topic.Name))(t)[0].Start > 0
	})
	f.reload()
	f.send(1, 2, keyed("other"))
	f.Until("another key's job is leased", func() bool { return len(f.tryLease("quick", 1)) > 0 })
}

func TestALeaseInAnUnreadablePartitionHoldsUpNoOtherPartition(t *testing.T) {
	t.Parallel()
	for _, leased := range []bool{false, true} {
		t.Run(fmt.Sprint("leased ", leased), func(t *testing.T) {
			const partitions = 6
			f := start(t, client.TopicSettings{Partitions: partitions, Replicas: 1}, client.QueueSettings{Ordered: true, Lease: time.Hour})
			ctx := t.Context()
			producer := testkit.Must(f.client.NewProducer(ctx, f.topic.Name, client.ProducerConfig{
				Partitioner: func(m client.Message, _ int) int { return int(m.Key[0] - '0') },
			}))(t)
			send := func(partition int) {
				testkit.Must(producer.Send(ctx, client.Message{Key: fmt.Append(nil, partition)}))(t)
			}
			for p := range partitions {
				send(p)
				f.settle(brokerapi.Action_ACK, f.lease("w", 1)...)
			}
			bad := 1
			for f.bookieOf(bad) == f.bookieOf(0) {
				bad++
			}
			if leased {
				send(bad)
				f.lease("w", 1)
			}
			// The partition's next owner cannot recover its ledger.
			owner := f.Owner(f.topic, bad)
			f.Kill(f.bookieOf(bad), owner)
			f.Owner(f.topic, 0, owner)
			f.reload()
			send(0)
			f.Until("a job of partition 0 is leased", func() bool { return len(f.tryLease("quick", 1)) > 0 })
		})
	}
}

func TestJobsThatComeStraightBackHoldUpNoOthers(t *testing.T) {
	t.Parallel()
	for name, result := range map[string]error{
		"handed back":     client.ErrUntried,
		"retried at once": client.RetryAfter(0, errors.New("busy")),
		"retried in 1ms":  client.RetryAfter(time.Millisecond, errors.New("busy")),
	} {
		t.Run(name, func(t *testing.T) {
			const bad = 24
			f := start(t, client.TopicSettings{}, client.QueueSettings{MaxAttempts: 1000})
			f.sendLarge(bad, 1<<20)
			f.send(0, 1, nil)
			var ran atomic.Bool
			f.work(1, func(ctx context.Context, job client.Job) error {
				if job.Offset == bad {
					ran.Store(true)
					return nil
				}
				// This is the job's work. A worker prefetches only quicker jobs.
				backoff.Sleep(ctx, 30*time.Millisecond)
				return result
			})
			f.Until("the job behind them has run", ran.Load)
		})
	}
}

func TestAFewLettersThatCannotBeWrittenHoldUpNoOtherJob(t *testing.T) {
	const total = 8000
	f := start(t, client.TopicSettings{Replicas: 1}, client.QueueSettings{})
	f.sendLarge(total, 10<<10)
	f.breakLetters(client.QueueSettings{})
	var handled atomic.Int64
	f.work(4, func(_ context.Context, job client.Job) error {
		if handled.Add(1); job.Offset%100 == 0 {
			return client.Reject(errors.New("bad"))
		}
		return nil
	})
	f.Until("every job has been tried", func() bool { return handled.Load() >= total })
}

func TestAWorkerWithALongJobGoesOnWhileAnotherJobMustRunAlone(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: 2 * time.Second, MaxAttempts: 1})
	f.send(0, 3, nil)
	f.awaitCounts(counts{ready: 3})
	for leased := 0; leased < 2; {
		leased += len(f.lease("doomed", 2-leased))
	}
	var ran atomic.Bool
	f.work(8, func(ctx context.Context, job client.Job) error {
		if job.Offset == 2 {
			<-ctx.Done()
			return ctx.Err()
		}
		ran.Store(ran.Load() || job.Offset == 3)
		return nil
	})
	f.Until("the dead worker's leases have expired", func() bool {
		return len(f.jobs(client.JobFilter{State: client.JobRetrying})) == 2
	})
	f.send(3, 4, nil)
	f.Until("one of seven idle handlers has run a new job", ran.Load)
}

func TestAWorkerGoesOnToItsSecondQueueWhileTheFirstIsDown(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	ctx, cancel := context.WithCancel(t.Context())
	urgent := f.CreateTopic("urgent", client.TopicSettings{})
	testkit.Must(f.client.CreateQueue(ctx, "urgent", client.QueueSettings{Topic: "urgent"}))(t)
	reachable := f.Owner(f.topic, 0)
	cutOff := f.otherBroker(reachable)
	f.check(f.client.MovePartition(ctx, "urgent", 0, cutOff.Addr()))
	f.Owner(urgent, 0, reachable)
	f.send(0, 1, nil)
	// The urgent queue's coordinator keeps its session with the metastore, so the queue stays with it.
	f.Cut(cutOff, reachable)
	f.Net.Cut(f.Clients, cutOff.Host)
	var ran atomic.Bool
	ended := make(chan error)
	c := f.Client(reachable)
	go func() {
		ended <- c.WorkQueues(ctx, []string{"urgent", queue}, client.WorkerConfig{Concurrency: 4}, func(context.Context, client.Job) error {
			ran.Store(true)
			return nil
		})
	}()
	defer func() {
		f.Net.Heal()
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			t.Errorf("the worker ended with %v", err)
		}
	}()
	f.Until("the second queue's job has run", ran.Load)
}
