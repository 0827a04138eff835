package access_test

import (
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	kib       = 1 << 10
	throttled = "quire_broker_throttled_seconds_total"
)

// shortTimeoutClient returns a client whose timeout is shorter than the waits that the tests cause.
func (f *fixture) shortTimeoutClient(r rights) *client.Client {
	f.t.Helper()
	return f.connect(client.Config{TLS: f.clientTLS(f.Secrets.Dir), Token: f.createToken(r).secret, Timeout: 2 * time.Second})
}

func TestAWriteWaitsForItsRateLongerThanTheTimeout(t *testing.T) {
	f := start(t)
	p := f.producer(f.shortTimeoutClient(rights{Produce: on(""), ProduceRate: kib}))
	f.check(f.send(p, 4*kib))
	f.check(f.send(p, 1))
	if waited, repeats := f.owner.Metric(throttled), f.owner.Metric("quire_broker_repeated_batches_total"); waited == 0 || repeats > 0 {
		t.Errorf("it waited %v seconds, and sent %v batches again", waited, repeats)
	}
}

func TestAReadWaitsForItsRateLongerThanTheTimeout(t *testing.T) {
	f := start(t)
	p := f.producer(f.admin)
	f.check(f.send(p, 4*kib))
	f.check(f.send(p, 1))
	r := testkit.Must(f.shortTimeoutClient(rights{Consume: on(""), ConsumeRate: kib}).NewReader(t.Context(), client.ReaderConfig{
		Topics: on("orders"), OnWait: func(reason error) { t.Errorf("the reader sees trouble: %v", reason) },
	}))(t)
	testkit.Must(r.Next(t.Context()))(t)
	testkit.Must(r.Next(t.Context()))(t)
	if f.owner.Metric(throttled) == 0 {
		t.Error("it did not wait")
	}
}

// The greedy token runs up a debt of a quarter of an hour in each direction.
func TestASpentRateHoldsBackNothingElse(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	greedy := f.createToken(rights{Admin: on(""), ProduceRate: kib, ConsumeRate: kib})
	c, raw := f.as(greedy.secret), f.thriftClient(f.owner, greedy.secret)
	p := f.producer(c)
	f.check(f.send(p, kib*kib))
	member := testkit.Must(c.NewConsumer(ctx, client.ConsumerConfig{Group: "team", Topics: on("orders"), Commit: client.CommitManual}))(t)
	m := testkit.Must(member.Next(ctx))(t)
	held := make(chan error, 2)
	f.check(p.SendAsync(ctx, client.Message{}, func(_ client.Receipt, err error) { held <- err }))
	sender := f.thriftClient(f.owner, greedy.secret)
	go func() {
		held <- errorOf(sender.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}}))
	}()

	neighbour := f.as(f.createToken(rights{Admin: on(""), ProduceRate: kib, ConsumeRate: kib}).secret)
	f.check(f.send(f.producer(neighbour), 1))
	testkit.Must(testkit.Must(neighbour.NewReader(ctx, client.ReaderConfig{Topics: on("orders")}))(t).Next(ctx))(t)
	member.Mark(m)
	f.check(member.Commit(ctx))
	testkit.Must(f.join(raw, "ada", "payroll"))(t)
	if received := testkit.Must(raw.Receive(ctx, fromStart(0, "orders")))(t); len(received) > 0 {
		t.Error("a read got past a spent rate")
	}

	f.revoke(greedy)
	for range 2 {
		if err := <-held; codeOf(err) != brokerapi.ErrorCode_UNAUTHENTICATED {
			f.want(err, client.ErrUnauthenticated, client.ErrNotStored)
		}
	}
}

func TestAWriteThatCannotBeHeldIsSentAgain(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	hog := f.createToken(rights{Produce: on(""), ProduceRate: kib})
	f.check(f.send(f.producer(f.as(hog.secret)), kib*kib))
	// More small writes than there is room to hold, so that the last are refused.
	refused, conn := make(chan struct{}), f.conn(f.owner, f.clientTLS(f.Secrets.Dir), hog.secret)
	signal := sync.OnceFunc(func() { close(refused) })
	for range 2100 {
		var result brokerapi.BrokerSendResult
		conn.Go("send", &brokerapi.BrokerSendArgs{Request: &brokerapi.SendRequest{Topic: "orders"}}, &result, func(error) {
			if result.Error != nil && result.Error.Code == brokerapi.ErrorCode_OVER_RATE {
				signal()
			}
		})
	}
	<-refused

	testkit.Must(f.producer(f.admin).Send(ctx, client.Message{}))(t)
	p := f.producer(f.shortTimeoutClient(rights{Produce: on(""), ProduceRate: kib}))
	f.check(f.send(p, 4*kib))
	f.check(f.send(p, 1))
	if waited := f.owner.Metric(throttled); waited > 0 {
		t.Errorf("a write was held for %v seconds", waited)
	}
}
