package client_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
)

// These names exist only in the test's network.
const (
	balancer = "balancer.test:1"
	deposed  = "deposed.test:1"
)

// behindBalancer returns a client that is given only a balancer's address, and
// for which the addresses that brokers advertise lead as owners says.
func (f *fixture) behindBalancer(owners func(addr string) string) *client.Client {
	f.setResolve(func(addr string) string {
		if addr == balancer || addr == deposed {
			return f.brokers[0]
		}
		return owners(addr)
	})
	return f.connect(client.Config{Brokers: []string{balancer}})
}

func (f *fixture) roundTrip(c *client.Client) {
	f.t.Helper()
	p, r := f.producer(c, client.ProducerConfig{}), f.reader(c, client.ReaderConfig{From: client.Latest()})
	for _, value := range numbers(0, 5) {
		f.send(p, value)
		f.wantValues([]client.Message{f.next(r)}, value)
	}
}

func TestBalancerIsEnoughWhenOwnersCannotBeReached(t *testing.T) {
	t.Parallel()
	for _, fate := range []string{refused, blackHole} {
		t.Run(fate, func(t *testing.T) {
			f := setUp(t, 3)
			f.roundTrip(f.behindBalancer(func(string) string { return fate }))
		})
	}
}

func TestTrafficGoesStraightToTheOwnerOnceItCanBeReached(t *testing.T) {
	f := setUp(t, 1)
	var reachable, direct atomic.Bool
	p := f.producer(f.behindBalancer(func(addr string) string {
		if reachable.Load() {
			return addr
		}
		return refused
	}), client.ProducerConfig{})
	f.onProduce(func(fr *frame, r *brokerapi.ProduceRequest) {
		if direct.Store(r.Direct); r.Direct == (fr.addr == balancer) {
			t.Errorf("a call to %s had direct=%v", fr.addr, r.Direct)
		}
	})
	f.send(p, "forwarded")
	reachable.Store(true)
	for !direct.Load() {
		f.send(p, "v")
	}
}

func TestOwnersAddressThatLeadsToAnotherBrokerIsAvoided(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.behindBalancer(func(addr string) string { return addr }), client.ProducerConfig{})
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool { return r.Direct }, refusing(brokerapi.ErrorCode_NOT_OWNER))
	f.send(p, "v")
}

func TestSilentBrokerIsPassedOverForAnother(t *testing.T) {
	f := setUp(t, 1)
	f.behindBalancer(func(addr string) string { return addr })
	f.setTap(func(fr *frame) { fr.drop = fr.addr == deposed })
	// The timeout is well short of the time after which the connection is dropped.
	f.roundTrip(f.connect(client.Config{Brokers: []string{deposed, balancer}, Timeout: 3 * shortTimeout}))
}

func TestHighestEpochWinsOverABrokerThatIsDisconnected(t *testing.T) {
	f := setUp(t, 1)
	f.behindBalancer(func(addr string) string { return addr })
	// The only broker that the client is given claims the partition at an older
	// epoch. It answers probes and routes, but sits on messages.
	f.setTap(func(fr *frame) {
		switch {
		case fr.addr != deposed:
		case fr.isCall("produce") || fr.isCall("fetch"):
			fr.drop = true
		case fr.isReply("route"):
			var result brokerapi.BrokerRouteResult
			fr.edit(&result, func() {
				result.Success.OutOfTouch = true
				result.Success.Owners[0] = &brokerapi.Owner{Address: deposed, Epoch: result.Success.Owners[0].Epoch - 1}
			})
		}
	})
	f.roundTrip(f.connect(client.Config{Brokers: []string{deposed}}))
}

func TestProducerAndReaderOutliveTheOnlyBrokerTheyWereGiven(t *testing.T) {
	t.Parallel()
	cluster := testcluster.Start(t, testcluster.Config{Brokers: 2})
	f := &fixture{t: t, ctx: t.Context(), client: cluster.Client()}
	owner := cluster.Owner(f.create(topic, client.TopicSettings{}), 0)
	// The owner must know of the other broker, or there is none to learn of.
	narrow := cluster.Client(owner)
	cluster.Until("both brokers have joined", func() bool {
		status, err := narrow.ClusterStatus(f.ctx)
		return err == nil && len(status.Brokers) == 2
	})
	p, r := f.producer(narrow, client.ProducerConfig{BatchBytes: 50}), f.reader(narrow, client.ReaderConfig{})
	var closing sync.WaitGroup
	defer closing.Wait()
	var got []client.Message
	for round := range 40 {
		switch round {
		case 10:
			closing.Go(owner.Stop)
		case 30:
			closing.Wait()
		}
		for _, value := range numbers(50*round, 50*round+50) {
			f.check(p.SendAsync(f.ctx, text(value), nil))
		}
		for range 50 {
			got = append(got, f.next(r))
		}
	}
	f.check(p.Close(f.ctx))
	f.wantValues(got, numbers(0, 2000)...)
	f.wantValues(f.stored(), numbers(0, 2000)...)
}
