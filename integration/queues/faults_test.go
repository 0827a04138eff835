package queues_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

func number(job *brokerapi.Job) int {
	n, _ := strconv.Atoi(string(job.Message.Value))
	return n
}

func TestNoConfirmedAckReturnsFromAmongManyHoles(t *testing.T) {
	const total, holes = 24_000, 12_000
	f := start(t, client.TopicSettings{Partitions: 2}, client.QueueSettings{Lease: time.Hour})
	f.send(0, total, nil)
	var odd []*brokerapi.Job
	for seen := 0; seen < total; {
		var even []*brokerapi.Job
		for _, job := range f.lease("first", limits.Jobs) {
			seen++
			if number(job)%2 == 0 {
				even = append(even, job)
			} else {
				odd = append(odd, job)
			}
		}
		if lost := f.settle(brokerapi.Action_ACK, even...); lost > 0 {
			t.Fatalf("%d acks were refused", lost)
		}
	}
	f.CutPower(f.Nodes()...)
	f.StartAll()
	f.awaitCounts(counts{leased: holes})
	if lost := f.settle(brokerapi.Action_RELEASE, odd...); lost > 0 {
		t.Fatalf("%d leases did not outlast the restart", lost)
	}
	f.Kill(f.Owner(f.topic, 0))
	f.awaitCounts(counts{ready: holes})

	again := make(map[int]bool)
	for len(again) < holes {
		jobs := f.lease("second", limits.Jobs)
		for _, job := range jobs {
			if n := number(job); n%2 == 0 || again[n] || job.Attempt != 1 {
				t.Fatalf("message %d has come back, as attempt %d", n, job.Attempt)
			}
			again[number(job)] = true
		}
		f.settle(brokerapi.Action_ACK, jobs...)
	}
	f.awaitCounts(counts{})
}

func TestOtherKeysFlowPastAStuckOneThroughChurnResizesAndFailover(t *testing.T) {
	const keys, rounds, perRound = 10, 4, 200
	f := start(t, client.TopicSettings{Partitions: 3},
		client.QueueSettings{Ordered: true, MaxAttempts: 1 << 20, Backoff: 20 * time.Millisecond, MaxBackoff: 20 * time.Millisecond})
	key := func(i int) string { return fmt.Sprint("key-", i%keys) }
	var done handledValues
	var unstuck atomic.Bool
	handle := func(_ context.Context, job client.Job) error {
		if string(job.Value) == "0" && !unstuck.Load() {
			return errors.New("stuck")
		}
		done.add(job)
		return nil
	}
	for round := range rounds {
		f.send(round*perRound, (round+1)*perRound, key)
		stopFirst, stopSecond := f.work(3, handle), f.work(1, handle)
		d := f.awaitCounts(counts{waiting: int64((round + 1) * perRound / keys)})
		if len(d.Blocked) != 1 || string(d.Blocked[0].Key) != "key-0" || d.Blocked[0].Waiting != d.Waiting-1 || d.Blocked[0].Reason != "stuck" {
			t.Fatalf("the blocked keys are %+v", d.Blocked)
		}
		stopFirst()
		stopSecond()
		if round == 2 {
			f.Kill(f.Owner(f.topic, 0))
		} else {
			_, err := f.client.ResizeTopic(t.Context(), f.topic.Name, []int{7, 2, 0, 5}[round])
			f.check(err)
		}
	}
	unstuck.Store(true)
	stop := f.work(4, handle)
	f.awaitCounts(counts{})
	stop()
	want := make(map[string][]string)
	for i := range rounds * perRound {
		want[key(i)] = append(want[key(i)], fmt.Sprint(i))
	}
	if !reflect.DeepEqual(done.done, want) {
		t.Errorf("the keys were done as %v", done.done)
	}
}

func TestAMessageThatKillsItsWorkersIsDeadLetteredWithoutItsNeighbours(t *testing.T) {
	const total, poison = 4, 2
	settings := client.QueueSettings{Lease: shortLease(), MaxAttempts: 2, Backoff: time.Millisecond}
	f := start(t, client.TopicSettings{}, settings)
	f.send(0, total, nil)
	// Each worker takes all that it can, and dies with all of it if the poison is there.
	acked := 0
	for worker, last := 0, false; acked < total-1 || !last; worker++ {
		jobs, killed := f.lease(fmt.Sprint("life-", worker), total), false
		for _, job := range jobs {
			killed = killed || number(job) == poison
		}
		last = last || killed && len(jobs) == 1 && jobs[0].Attempt == 2
		if !killed {
			acked += len(jobs) - f.settle(brokerapi.Action_ACK, jobs...)
		}
	}
	f.awaitCounts(counts{dead: 1})
	dead := f.ReadAll(client.Topic{Name: queue + ".dead"})
	if len(dead) != 1 || string(dead[0].Value) != fmt.Sprint(poison) {
		t.Fatalf("the dead letters are %+v", dead)
	}
}

func TestAJobWhoseLeaseReplyIsLostComesAgainWithoutUsingAnAttempt(t *testing.T) {
	t.Parallel()
	for name, between := range map[string]func(*fixture){"in place": func(*fixture) {}, "after a move": (*fixture).moveQueue} {
		t.Run(name, func(t *testing.T) {
			f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour, MaxAttempts: 1})
			f.send(0, 1, nil)
			// The worker knows only the coordinator, so that it has no connection to make during the cut.
			_, host, process := f.IsolatedClient()
			isolated, err := client.New(client.Config{Brokers: []string{f.Owner(f.topic, 0).Addr()}, Dial: process.Dial})
			f.check(err)
			defer isolated.Close()
			ctx, cancel := context.WithCancel(t.Context())
			var working sync.WaitGroup
			defer working.Wait()
			defer cancel()
			busy, cut := make(chan struct{}), make(chan struct{})
			working.Go(func() {
				_ = isolated.Work(ctx, queue, client.WorkerConfig{}, func(ctx context.Context, job client.Job) error {
					if string(job.Value) == "0" {
						close(busy)
						select {
						case <-cut:
						case <-ctx.Done():
						}
					}
					return nil
				})
			})
			<-busy
			f.send(1, 2, nil)
			f.awaitCounts(counts{ready: 1, leased: 1})
			for _, broker := range f.Brokers {
				f.Net.Cut(broker.Host, host)
			}
			close(cut)
			f.awaitCounts(counts{leased: 1})
			between(f)
			for _, broker := range f.Brokers {
				f.Net.Reset(broker.Host, host)
			}
			f.Net.Heal()
			f.awaitCounts(counts{})
		})
	}
}

func TestRetriesAreDueByTheClusterTime(t *testing.T) {
	const (
		ahead   = 8 * 24 * time.Hour
		backoff = 2 * time.Second
	)
	f := start(t, client.TopicSettings{}, client.QueueSettings{Backoff: backoff})
	// The other nodes agree on a later time, so it is the brokers' clocks that are wrong.
	for _, n := range f.Brokers {
		n.Stop()
	}
	for _, n := range slices.Concat(f.Bookies, f.Metastores) {
		n.Stop()
		n.SetClockOffset(ahead)
	}
	f.StartAll()
	f.send(0, 1, nil)
	f.settle(brokerapi.Action_RETRY, f.lease("first", 1)...)

	state := f.State()
	var due time.Time
	for _, cursor := range state.QueueCursors(state.Queues()[0].ID) {
		for span := range cursor.Spans.From(0) {
			due = time.UnixMilli(span.Due)
		}
	}
	if off := time.Until(due) - ahead; off.Abs() > time.Minute {
		t.Fatalf("the retry is due at %v, which is %v from the cluster time", due, off)
	}
	f.Owner(f.topic, 0).Stop()
	if job := f.lease("second", 1)[0]; job.Attempt != 2 {
		t.Fatalf("the job came back as attempt %d", job.Attempt)
	}
	if d := f.awaitCounts(counts{leased: 1}); d.Oldest <= 0 || d.Oldest > time.Hour {
		t.Fatalf("the oldest message is %v old", d.Oldest)
	}
}
