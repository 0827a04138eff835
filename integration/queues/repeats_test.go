package queues_test

import (
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
)

// jobBytes tells a dead letter from the small calls that cross the same link.
const jobBytes = 32 << 10

func (f *fixture) otherBroker(not *testcluster.Node) *testcluster.Node {
	return f.Brokers[1-slices.Index(f.Brokers, not)]
}

// moveQueue gives the queue to the broker that does not have it.
func (f *fixture) moveQueue() {
	f.t.Helper()
	from := f.Owner(f.topic, 0)
	f.check(f.client.MovePartition(f.t.Context(), f.topic.Name, 0, f.otherBroker(from).Addr()))
	f.Owner(f.topic, 0, from)
}

// A rejection is a job that is about to be rejected, with its dead-letter topic on the other broker.
type rejection struct {
	*fixture
	coordinator, letterOwner *testcluster.Node
	job                      *brokerapi.Job
	// earlier counts the letters that the job has been redriven from.
	earlier int64
}

func startRejection(t *testing.T, redrives int64) *rejection {
	t.Helper()
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour})
	r := &rejection{fixture: f, coordinator: f.Owner(f.topic, 0), earlier: redrives}
	r.letterOwner = f.otherBroker(r.coordinator)
	f.check(f.client.MovePartition(t.Context(), queue+".dead", 0, r.letterOwner.Addr()))
	dead, err := f.client.DescribeTopic(t.Context(), queue+".dead")
	f.check(err)
	f.Owner(dead.Topic, 0, r.coordinator)

	// The first message keeps the job's offset apart from that of its letter.
	f.send(0, 1, nil)
	f.settle(brokerapi.Action_ACK, f.lease("worker", 1)...)
	value := make([]byte, jobBytes)
	_, _ = rand.Read(value)
	_, err = f.producer.Send(t.Context(), client.Message{Value: value})
	f.check(err)
	for range redrives {
		f.settle(brokerapi.Action_REJECT, f.lease("worker", 1)...)
		f.awaitCounts(counts{dead: 1})
		_, err = f.client.RedriveQueue(t.Context(), queue)
		f.check(err)
	}
	r.job = f.lease("worker", 1)[0]
	// Describing it leaves the coordinator connected to the other broker.
	f.awaitCounts(counts{leased: 1})
	return r
}

func (r *rejection) reject() {
	r.t.Helper()
	_, err := r.coordinator.BrokerAPI().Settle(r.t.Context(), &brokerapi.SettleRequest{
		Queue: queue, Settlements: []*brokerapi.Settlement{{Ticket: r.job.Ticket, Action: brokerapi.Action_REJECT}},
	})
	r.check(err)
}

func (r *rejection) awaitLetter() {
	r.t.Helper()
	request := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: queue + ".dead"}}}
	r.Until("the letter is stored", func() bool {
		found, err := r.letterOwner.BrokerAPI().Seek(r.t.Context(), request)
		return err == nil && found[0].EndOffset > r.earlier
	})
}

func (r *rejection) wantOneLetterAndOneJob() {
	r.t.Helper()
	r.Until("the message is done", func() bool {
		d, err := r.client.DescribeQueue(r.t.Context(), queue)
		return err == nil && d.Waiting == 0 && d.Note == ""
	})
	letters := slices.DeleteFunc(r.deadLetters(), func(m client.Message) bool { return m.Headers == nil })
	if got := int64(len(letters)) - r.earlier; got != 1 {
		r.t.Fatalf("the message was dead-lettered %d times", got)
	}
	_, err := r.client.RedriveQueue(r.t.Context(), queue)
	r.check(err)
	r.settle(brokerapi.Action_ACK, r.lease("worker", 1)...)
	r.awaitCounts(counts{})
}

func TestADeadLetterWhoseReplyIsLostIsStoredOnce(t *testing.T) {
	r := startRejection(t, 0)
	r.Net.Cut(r.letterOwner.Host, r.coordinator.Host)
	r.reject()
	r.awaitLetter()
	r.Net.Reset(r.coordinator.Host, r.letterOwner.Host)
	r.Net.Heal()
	r.wantOneLetterAndOneJob()
}

func TestADeadLetterWhoseCoordinatorDiesAfterTheWriteIsStoredOnce(t *testing.T) {
	t.Parallel()
	for redrives := range int64(2) {
		t.Run(fmt.Sprint(redrives, " redrives"), func(t *testing.T) {
			r := startRejection(t, redrives)
			r.Net.Cut(r.letterOwner.Host, r.coordinator.Host)
			r.reject()
			r.awaitLetter()
			r.coordinator.Kill()
			r.wantOneLetterAndOneJob()
		})
	}
}

func TestADeposedCoordinatorsLateDeadLetterIsRefused(t *testing.T) {
	r := startRejection(t, 0)
	r.Net.Cut(r.coordinator.Host, r.letterOwner.Host)
	r.reject()
	r.AwaitHeld(r.coordinator, r.letterOwner, jobBytes)
	r.check(r.Client(r.letterOwner).MovePartition(t.Context(), r.topic.Name, 0, r.letterOwner.Addr()))
	r.awaitLetter()
	r.Net.Heal()
	// This follows the late write on its connection.
	receipts, err := r.coordinator.BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{
		Topic: queue + ".dead", Messages: []*brokerapi.Message{{Value: []byte("no letter")}},
	})
	r.check(err)
	if receipts[0].Error != nil {
		t.Fatal(receipts[0].Error)
	}
	r.wantOneLetterAndOneJob()
}

func TestRepeatedAnswersAreConfirmedAfterAMoveAndARestartAndOthersAreNot(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour, Backoff: time.Hour})
	actions := []brokerapi.Action{
		brokerapi.Action_ACK, brokerapi.Action_RETRY, brokerapi.Action_REJECT, brokerapi.Action_EXTEND,
		brokerapi.Action_RELEASE,
	}
	f.send(0, len(actions), nil)
	var jobs []*brokerapi.Job
	for _, action := range actions {
		job := f.lease("worker", 1)[0]
		jobs = append(jobs, job)
		f.settle(action, job)
	}
	// The job that was handed back is acked under another lease.
	f.settle(brokerapi.Action_ACK, f.lease("other", 1)...)
	restart := func() {
		f.CutPower(f.Nodes()...)
		f.StartAll()
	}
	for _, disruption := range []func(){f.moveQueue, restart} {
		disruption()
		for i, action := range actions {
			if f.settle(action, jobs[i]) > 0 {
				t.Errorf("a repeated %v was refused", action)
			}
			late := action != brokerapi.Action_ACK && action != brokerapi.Action_EXTEND
			if late && f.settle(brokerapi.Action_ACK, jobs[i]) == 0 {
				t.Errorf("an ack was confirmed under a lease that ended with %v", action)
			}
		}
		f.awaitCounts(counts{leased: 1, waiting: 1, dead: 1})
	}
}
