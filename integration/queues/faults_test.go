package queues_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strconv"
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
			if seen++; number(job)%2 == 0 {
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
	var done journal
	var mended atomic.Bool
	handle := func(_ context.Context, job client.Job) error {
		if string(job.Value) == "0" && !mended.Load() {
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
			f.must(err)
		}
	}
	mended.Store(true)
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
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: 2 * time.Second, MaxAttempts: 2, Backoff: time.Millisecond})
	f.send(0, total, nil)
	// Each worker takes all that it can, and dies with all of it if the poison is there.
	acked := 0
	for life, last := 0, false; acked < total-1 || !last; life++ {
		jobs, killed := f.lease(fmt.Sprint("life-", life), total), false
		for _, job := range jobs {
			killed = killed || number(job) == poison
		}
		if last = last || killed && len(jobs) == 1 && jobs[0].Attempt == 2; !killed {
			acked += len(jobs) - f.settle(brokerapi.Action_ACK, jobs...)
		}
	}
	f.awaitCounts(counts{dead: 1})
	dead := f.ReadAll(client.Topic{Name: queue + ".dead"})
	if len(dead) != 1 || string(dead[0].Value) != fmt.Sprint(poison) {
		t.Fatalf("the dead letters are %+v", dead)
	}
}
