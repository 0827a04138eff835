package guarantees_test

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

// A twoOwners is a topic of two partitions with an owner each. Partition 0 is the one
// that gets into trouble.
type twoOwners struct {
	fixture
	bad, good *node
}

func startTwoOwners(t *testing.T, cfg config, settings client.TopicSettings) twoOwners {
	t.Helper()
	cfg.Brokers, settings.Partitions = 2, 2
	f := twoOwners{fixture: start(t, cfg, settings)}
	f.bad, f.good = f.Brokers[0], f.Brokers[1]
	for partition, owner := range f.Brokers {
		if err := f.Client().MovePartition(t.Context(), f.topic.Name, partition, owner.Addr()); err != nil {
			t.Fatal(err)
		}
		f.Owner(f.topic, partition, f.otherBroker(owner))
	}
	return f
}

// startStalled returns a single-copy topic whose partition 0 has lost its owner and
// its bookie, and so cannot be taken over until that bookie is back.
func startStalled(t *testing.T) twoOwners {
	t.Helper()
	f := startTwoOwners(t, config{Bookies: 1, ShortTimeouts: true}, client.TopicSettings{Replicas: 1})
	f.AddBookie()
	f.Kill(f.bad, f.Bookies[0])
	f.Await("partition 1 takes writes on the other bookie", func() error {
		one := int32(1)
		return f.plainSend(&brokerapi.SendRequest{Partition: &one, Messages: []*brokerapi.Message{{}}})
	})
	return f
}

func (f twoOwners) plainSend(request *brokerapi.SendRequest) error {
	request.Topic = f.topic.Name
	receipts, err := f.good.BrokerAPI().Send(f.t.Context(), request)
	for _, r := range receipts {
		if r.Error != nil {
			return r.Error
		}
	}
	return err
}

// freeze leaves partition 0 with an owner that says nothing, and that nobody can replace.
func (f twoOwners) freeze() {
	f.Kill(f.Metastores...)
	f.Freeze(f.bad)
}

func (f twoOwners) unfreeze() {
	f.Net.Heal()
	f.StartAll()
}

// copies returns the partitions that hold each value, once for each copy.
func (f twoOwners) copies() map[string][]int {
	f.t.Helper()
	copies := map[string][]int{}
	for _, m := range f.ReadAll(f.topic) {
		if m.Value != nil {
			copies[string(m.Value)] = append(copies[string(m.Value)], m.Partition)
		}
	}
	return copies
}

// keyForZero returns a key of partition 0.
func keyForZero() (key []byte) {
	for n := 0; key == nil || record.Partition(key, 2) != 0; n++ {
		key = fmt.Append(nil, n)
	}
	return key
}

// A numberedProducer is a producer whose messages are numbered, and whose receipts are kept.
type numberedProducer struct {
	*client.Producer
	f    twoOwners
	sent int

	mu       sync.Mutex
	receipts map[int]client.Receipt
}

func (f twoOwners) newProducer(c *client.Client, cfg client.ProducerConfig) *numberedProducer {
	f.t.Helper()
	return &numberedProducer{Producer: testkit.Must(c.NewProducer(f.t.Context(), f.topic.Name, cfg))(f.t), f: f, receipts: map[int]client.Receipt{}}
}

// send sends a message without waiting, and returns its number.
func (p *numberedProducer) send(key []byte) int {
	p.f.t.Helper()
	n := p.sent
	p.sent++
	err := p.SendAsync(p.f.t.Context(), client.Message{Key: key, Value: []byte(strconv.Itoa(n))}, func(r client.Receipt, err error) {
		if err == nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.receipts[n] = r
		}
	})
	if err != nil {
		p.f.t.Fatal(err)
	}
	return n
}

func (p *numberedProducer) receipt(n int) (client.Receipt, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r, ok := p.receipts[n]
	return r, ok
}

// await returns the partition that acknowledges a message.
func (p *numberedProducer) await(n int) int {
	p.f.t.Helper()
	p.f.Until(fmt.Sprint("message ", n, " is acknowledged"), func() bool { _, ok := p.receipt(n); return ok })
	r, _ := p.receipt(n)
	return r.Partition
}

// sendUntil sends one unkeyed message at a time until a run of them goes to one partition.
func (p *numberedProducer) sendUntil(partition, run int) {
	p.f.t.Helper()
	count := 0
	p.f.Until(fmt.Sprint(run, " messages in a row go to partition ", partition), func() bool {
		count++
		if p.await(p.send(nil)) != partition {
			count = 0
		}
		return count == run
	})
}

// finish checks that every message is acknowledged, and is where its receipt says. It
// returns the numbers of those that are stored more than once.
func (p *numberedProducer) finish() (duplicated []int) {
	t := p.f.t
	t.Helper()
	if err := p.Close(t.Context()); err != nil {
		t.Fatal(err)
	}
	copies := p.f.copies()
	if len(copies) != p.sent || len(p.receipts) != p.sent {
		t.Fatalf("of %d messages, %d are acknowledged and %d stored", p.sent, len(p.receipts), len(copies))
	}
	for n := range p.sent {
		in := copies[strconv.Itoa(n)]
		if !slices.Contains(in, p.receipts[n].Partition) {
			t.Fatalf("message %d has the receipt %+v, but is in the partitions %v", n, p.receipts[n], in)
		}
		if len(in) > 1 {
			duplicated = append(duplicated, n)
		}
	}
	return duplicated
}

func (p *numberedProducer) wantOnceEachInOrder() {
	p.f.t.Helper()
	if duplicated := p.finish(); len(duplicated) > 0 {
		p.f.t.Fatalf("the messages %v are stored twice", duplicated)
	}
	last := map[int]int64{}
	for n := range p.sent {
		r := p.receipts[n]
		if r.Offset < last[r.Partition] {
			p.f.t.Fatalf("message %d has the receipt %+v, after offset %d", n, r, last[r.Partition])
		}
		last[r.Partition] = r.Offset
	}
}

// sendMixed sends keyed and unkeyed messages in turn, so that they share batches
// and both partitions get some of the unkeyed. The producer must have smallBatches.
func (p *numberedProducer) sendMixed() (keyed, unkeyed []int) {
	for range 20 {
		keyed, unkeyed = append(keyed, p.send(keyForZero())), append(unkeyed, p.send(nil))
	}
	return keyed, unkeyed
}

const smallBatches = 100

// wantInOrderInZero checks messages that have been acknowledged.
func (p *numberedProducer) wantInOrderInZero(messages []int) {
	p.f.t.Helper()
	last := int64(-1)
	for _, n := range messages {
		r, _ := p.receipt(n)
		if r.Partition != 0 || r.Offset <= last {
			p.f.t.Fatalf("message %d has the receipt %+v, after offset %d", n, r, last)
		}
		last = r.Offset
	}
}

func TestProbesAloneBringAStalledPartitionBack(t *testing.T) {
	f := startStalled(t)
	p := f.newProducer(f.Client(), client.ProducerConfig{})
	p.sendUntil(1, 10)
	f.Bookies[0].Start()
	p.sendUntil(0, 1)
	p.wantOnceEachInOrder()
	if stored := len(f.ReadAll(f.topic)); stored != p.sent+1 {
		t.Fatalf("%d messages were sent after the first, and %d are stored", p.sent, stored)
	}
}

func TestMessagesInDoubtWaitForAFrozenOwnerWhileLaterOnesGoRoundIt(t *testing.T) {
	f := startTwoOwners(t, config{}, client.TopicSettings{})
	p := f.newProducer(f.Client(), client.ProducerConfig{BatchBytes: 1})
	p.sendUntil(0, 1)
	p.sendUntil(1, 1)
	f.freeze()
	// This is more than partition 0 can have in flight, so some wait that were never sent.
	for range 60 {
		p.send(nil)
	}
	p.sendUntil(1, 20)
	f.unfreeze()
	p.sendUntil(0, 1)
	p.wantOnceEachInOrder()
}

func TestAllowDuplicatesMovesUnkeyedMessagesInDoubtAndNoOthers(t *testing.T) {
	f := startTwoOwners(t, config{}, client.TopicSettings{})
	c := f.Client(f.good)
	// It lingers, so that batches hold messages of both kinds.
	p := f.newProducer(c, client.ProducerConfig{AllowDuplicates: true, BatchBytes: smallBatches, Linger: 50 * time.Millisecond})
	p.await(p.send(keyForZero()))
	// The owner stores what it gets, but is not heard, directly or through the other.
	f.Kill(f.Metastores...)
	f.Net.Cut(f.bad.Host, f.Clients)
	f.Net.Cut(f.bad.Host, f.good.Host)
	keyed, unkeyed := p.sendMixed()
	for _, n := range unkeyed {
		if partition := p.await(n); partition != 1 {
			t.Fatalf("message %d went to partition %d", n, partition)
		}
	}
	f.unfreeze()
	duplicated := p.finish()
	p.wantInOrderInZero(keyed)
	if len(duplicated) == 0 || slices.ContainsFunc(duplicated, func(n int) bool { return !slices.Contains(unkeyed, n) }) {
		t.Fatalf("%v are stored twice, want some of %v", duplicated, unkeyed)
	}
}

func TestAllowDuplicatesLetsAFlushEndWhileAnOwnerIsFrozen(t *testing.T) {
	f := startTwoOwners(t, config{}, client.TopicSettings{})
	p := f.newProducer(f.Client(), client.ProducerConfig{AllowDuplicates: true, BatchBytes: 1})
	p.sendUntil(0, 1)
	f.freeze()
	for range 40 {
		p.send(nil)
	}
	if err := p.Flush(t.Context()); err != nil {
		t.Fatal(err)
	}
	f.unfreeze()
	p.sendUntil(0, 1)
	p.finish()
}

func TestNewProducerRisksNothingOnAnOwnerThatIsAlreadyFrozen(t *testing.T) {
	f := startTwoOwners(t, config{}, client.TopicSettings{})
	// With a connection to the owner, whatever the other broker forwards is left in doubt.
	if err := f.plainSend(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{Key: keyForZero()}}}); err != nil {
		t.Fatal(err)
	}
	f.freeze()
	p := f.newProducer(f.Client(f.good), client.ProducerConfig{})
	p.sendUntil(1, 10)
	f.unfreeze()
	p.sendUntil(0, 1)
	p.wantOnceEachInOrder()
}

func TestSlowOwnerLosesItsUnkeyedMessagesUntilItIsQuickAgain(t *testing.T) {
	f := startTwoOwners(t, config{}, client.TopicSettings{})
	p := f.newProducer(f.Client(), client.ProducerConfig{})
	f.Net.Delay(f.Clients, f.bad.Host, 600*time.Millisecond)
	p.sendUntil(1, 20)
	if partition := p.await(p.send(keyForZero())); partition != 0 {
		t.Fatalf("a keyed message went to partition %d", partition)
	}
	f.Net.Heal()
	p.sendUntil(0, 1)
	p.wantOnceEachInOrder()
}

func TestPlainSendTakesUnkeyedMessagesPastAStalledPartition(t *testing.T) {
	f := startStalled(t)
	const sends = 20
	for n := range sends {
		if err := f.plainSend(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{Value: fmt.Append(nil, n)}}}); err != nil {
			t.Fatal(err)
		}
	}
	mixed := &brokerapi.SendRequest{Topic: f.topic.Name, Messages: []*brokerapi.Message{
		{Value: []byte("first")}, {Key: keyForZero(), Value: []byte("keyed")}, {Value: []byte("second")},
	}}
	r := testkit.Must(f.good.BrokerAPI().Send(t.Context(), mixed))(t)
	f.wantOffset(r[2], r[0].Offset+1)
	if r[0].Partition != 1 || r[1].Partition != 0 || r[1].Error == nil || r[1].Error.OutcomeUnknown {
		t.Fatalf("got the receipts %v", r)
	}

	f.Bookies[0].Start()
	copies := f.copies()
	for value, in := range copies {
		if !slices.Equal(in, []int{1}) || len(copies) != sends+2 {
			t.Fatalf("of %d messages, %q is in the partitions %v", len(copies), value, in)
		}
	}
}

func TestPlainSendWithoutTheMetastoreAvoidsAFrozenOwner(t *testing.T) {
	f := startTwoOwners(t, config{ShortTimeouts: true}, client.TopicSettings{})
	if err := f.plainSend(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{Key: keyForZero()}}}); err != nil {
		t.Fatal(err)
	}
	f.freeze()
	f.Until("the broker misses the metastore", func() bool {
		return testkit.Must(f.good.BrokerAPI().Route(t.Context(), f.topic.Name, 0))(t).OutOfTouch
	})
	for range 20 {
		if err := f.plainSend(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{}}}); err != nil {
			t.Fatal(err)
		}
	}
	f.unfreeze()
}
