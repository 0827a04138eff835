package broker_test

import (
	"testing"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/wake"
)

// lease waits for the next job of the queue "jobs".
func (f *fixture) lease(b *brokerapi.BrokerClient) *brokerapi.Job {
	f.t.Helper()
	jobs := testkit.Must(b.Lease(f.ctx, &brokerapi.LeaseRequest{Queue: "jobs", Worker: "w", WaitMs: 30_000}))(f.t).Jobs
	if len(jobs) != 1 {
		f.t.Fatalf("got the jobs %v", jobs)
	}
	return jobs[0]
}

// settle returns the error of one settlement in the queue "jobs".
func (f *fixture) settle(job *brokerapi.Job, action brokerapi.Action) error {
	f.t.Helper()
	settlements := []*brokerapi.Settlement{{Ticket: job.Ticket, Action: action}}
	request := &brokerapi.SettleRequest{Queue: "jobs", Settlements: settlements}
	if failures := testkit.Must(f.other.Settle(f.ctx, request))(f.t); len(failures) > 0 {
		return failures[0].Error
	}
	return nil
}

func (f *fixture) describeQueue() *brokerapi.QueueDescription {
	f.t.Helper()
	return testkit.Must(f.other.DescribeQueue(f.ctx, "jobs", false))(f.t)
}

func TestLeasesAndAcksOutliveTheirCoordinator(t *testing.T) {
	f := start(t)
	testkit.Must(f.other.CreateQueue(f.ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders"}, 0))(t)
	f.send(1, "acked", "leased", "ready")
	testkit.Check(t, f.settle(f.lease(f.other), brokerapi.Action_ACK))
	leased := f.lease(f.owner)

	f.move(0, f.otherNode)
	if d := f.describeQueue(); d.Coordinator != f.otherNode.Addr() || d.Leased != 1 || d.Ready != 1 {
		t.Errorf("after the move the queue is %v", d)
	}
	if next := f.lease(f.owner); string(next.Message.Value) != "ready" {
		t.Errorf("the new coordinator gave out %q", next.Message.Value)
	}
	testkit.Check(t, f.settle(leased, brokerapi.Action_ACK))
	f.wantCode(f.settle(leased, brokerapi.Action_RETRY), fault.LeaseLost)
}

func TestARejectedJobIsDeadLetteredAndCanBeRedriven(t *testing.T) {
	f := start(t)
	testkit.Must(f.other.CreateQueue(f.ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders"}, 0))(t)
	f.send(1, "bad")
	testkit.Check(t, f.settle(f.lease(f.other), brokerapi.Action_REJECT))
	f.Until("the job is a dead letter", func() bool {
		d := f.describeQueue()
		return d.Dead == 1 && d.Waiting == 0
	})
	if count := testkit.Must(f.other.RedriveQueue(f.ctx, "jobs", 0))(t); count != 1 {
		t.Errorf("%d letters were redriven", count)
	}
	if job := f.lease(f.other); string(job.Message.Value) != "bad" || job.Partition != 1 || job.Attempt != 1 {
		t.Errorf("after the redrive the job is %v", job)
	}
}

func TestAJobIsNotLeasedToACallThatIsHeld(t *testing.T) {
	f := start(t)
	testkit.Must(f.other.CreateQueue(f.ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders"}, 0))(t)
	f.describeQueue()
	request := &brokerapi.LeaseRequest{Queue: "jobs", Worker: "frozen", WaitMs: 1, Direct: true}
	var result brokerapi.BrokerLeaseResult
	held, done := wake.NewSignal(), make(chan error, 1)
	conn := f.NewPool().OfClient(1, false).Conn(f.ownerNode.Addr())
	conn.GoPoll("lease", &brokerapi.BrokerLeaseArgs{Request: request}, &result, held.Notify, func(err error) { done <- err })
	f.Until("the call is held", func() bool { return len(held) > 0 })
	f.send(0, "job")
	f.Until("the call is recalled", func() bool { return len(done) > 0 })
	if err := <-done; err != nil || result.Error != nil || len(result.Success.Jobs) > 0 {
		t.Fatalf("got %v, %v", &result, err)
	}
	if job := f.lease(f.owner); job.Attempt != 1 {
		t.Errorf("the job is %v", job)
	}
}
