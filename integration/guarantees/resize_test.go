package guarantees_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

func (f fixture) resize(partitions int) {
	f.t.Helper()
	testkit.Must(f.Client().ResizeTopic(f.t.Context(), f.topic.Name, partitions))(f.t)
}

// beginResize commits a resize without waiting for any broker to hear of it.
func (f fixture) beginResize(partitions int32) {
	f.t.Helper()
	resize := &metaapi.Resize{Topic: f.topic.ID, Layout: f.State().Topic(f.topic.ID).Layout, Partitions: partitions}
	if refusal := f.Propose(&metaapi.Command{Resize: resize}).Refusal; refusal != nil {
		f.t.Fatal(refusal)
	}
}

func TestKeysStayInOrderThroughResizesAndABrokersDeath(t *testing.T) {
	f := start(t, config{Brokers: 3, Broker: smallLedgers}, client.TopicSettings{Partitions: 4})
	load, live := f.startKeyedLoad(), f.newGroup("live")
	for range 3 {
		live.join(client.ConsumerConfig{})
	}
	live.awaitCaughtUp(load)
	f.resize(7)
	live.awaitCaughtUp(load)

	// The victim dies after the other owners have made their cuts, and before its own.
	victim := f.Owner(f.topic, 3)
	f.Cut(victim, f.Metastores...)
	f.beginResize(2)
	f.Until("some partition has been cut", func() bool {
		for p := range f.State().Partitions() {
			if p.Layout == 3 {
				return true
			}
		}
		return false
	})
	victim.Kill()
	f.Net.Heal()
	f.resize(2)
	live.awaitCaughtUp(load)
	f.resize(5)
	live.awaitCaughtUp(load)

	sent := load.finish()
	late := f.newGroup("late")
	for range 3 {
		late.join(client.ConsumerConfig{})
	}
	for _, c := range []*testGroup{live, late} {
		c.awaitHandled(sent)
		f.awaitNoLag(c.group)
		c.wantNoRepeats()
	}
}

func TestProducerThatLearnsOfAResizeBeforeAnOwnerKeepsItsKeysInOrder(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 2})
	load, c := f.startKeyedLoad(), f.newGroup("g")
	c.join(client.ConsumerConfig{})
	c.awaitCaughtUp(load)
	// The owner's heartbeats get through, so it keeps its partition, and hears nothing.
	behind := f.owner()
	f.Net.Delay(f.Metastores[0].Host, behind.Host, time.Second)
	f.beginResize(3)

	request := &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{{Topic: "orders", Layout: 2, Batch: batch(0, 0, "early")}}}
	wantCode(t, testkit.Must(behind.BrokerAPI().Produce(t.Context(), request))(t)[0].Error, brokerapi.ErrorCode_UNAVAILABLE, "yet to reach 2")
	f.Until("the owner has caught up", func() bool { return f.State().Partition(meta.PartitionKey{Topic: f.topic.ID}).Layout == 2 })
	f.Net.Heal()
	c.awaitCaughtUp(load)
	c.awaitHandled(load.finish())
	c.wantNoRepeats()
}

func TestOldLayoutsBatchesAreDeduplicatedThenRefused(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 2})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	produce := func(partition, layout, sequence int32) (receipt *brokerapi.Receipt) {
		request := &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{
			{Topic: "orders", Partition: partition, Layout: layout, Batch: batch(id, sequence, "m")},
		}}
		return testkit.Must(b.BrokerAPI().Produce(t.Context(), request))(t)[0]
	}
	f.wantOffset(produce(0, 1, 0), 0)
	f.wantOffset(produce(1, 1, 0), 0)
	f.resize(1)
	for partition := range int32(2) {
		f.wantOffset(produce(partition, 1, 0), 0)
		wantCode(t, produce(partition, 1, 1).Error, brokerapi.ErrorCode_WRONG_LAYOUT, "resized")
		wantCode(t, produce(partition, 1, 2).Error, brokerapi.ErrorCode_WRONG_LAYOUT, "resized")
	}
	f.wantOffset(produce(0, 2, 1), 1)
	wantCode(t, produce(1, 2, 1).Error, brokerapi.ErrorCode_INVALID, "removed")
}

func TestRemovedPartitionIsReadUntilEmptiedAndRemembersItsNextOffset(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 2})
	cl := f.Client()
	sendToSecond := func() int64 {
		producer := testkit.Must(cl.NewProducer(t.Context(), "orders", client.ProducerConfig{}))(t)
		return testkit.Must(producer.SendTo(t.Context(), 1, client.Message{Value: []byte("m")}))(t).Offset
	}
	partitions := func() []client.PartitionDescription {
		return testkit.Must(cl.DescribeTopic(t.Context(), "orders"))(t).Partitions
	}
	sendToSecond()
	f.resize(1)
	if got := partitions(); len(got) != 2 || !got[1].Removed || len(got[1].Bookies) != 0 {
		t.Fatalf("got %+v", got)
	}
	f.wantValues("m")
	f.resize(2)
	if offset := sendToSecond(); offset != 1 {
		t.Fatalf("added again before it had gone, it went on at %d", offset)
	}

	f.resize(1)
	f.alter(client.TopicSettings{Retention: time.Second})
	f.Until("the partition has gone", func() bool { return len(partitions()) == 1 && len(f.Chain(f.topic, 1)) == 0 })
	f.AwaitHealthy()
	f.resize(2)
	if offset := sendToSecond(); offset != 2 {
		t.Fatalf("added again after it had gone, it went on at %d", offset)
	}
}

func TestPlainSendsFollowResizes(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 4})
	c := f.newGroup("g")
	c.join(client.ConsumerConfig{})
	const rounds = 60
	for n := range rounds {
		if n%20 == 10 {
			f.resize(f.topic.Partitions)
			f.topic.Partitions = []int{7, 2, 5}[n/20]
			f.beginResize(int32(f.topic.Partitions))
		}
		request := &brokerapi.SendRequest{Topic: "orders"}
		for key := range keyCount {
			request.Messages = append(request.Messages, &brokerapi.Message{Key: fmt.Append(nil, key), Value: fmt.Append(nil, 0, n)})
		}
		for _, receipt := range testkit.Must(f.Brokers[n%2].BrokerAPI().Send(t.Context(), request))(t) {
			if receipt.Error != nil {
				t.Fatalf("round %d: %v", n, receipt.Error)
			}
		}
	}
	c.awaitHandled(rounds * keyCount)
	f.awaitNoLag("g")
	c.wantNoRepeats()
}

func TestPlainSendsThroughABrokerThatIsBehindKeepAKeyInOrder(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 1})
	var key []byte
	for n := 0; key == nil || record.Partition(key, 2) != 1; n++ {
		key = fmt.Append(nil, n)
	}
	send := func(b *node, n int) {
		request := &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{Key: key, Value: fmt.Append(nil, 0, n)}}}
		f.Await("the message is stored", func() error {
			receipts, err := b.BrokerAPI().Send(t.Context(), request)
			if err == nil && receipts[0].Error != nil {
				return receipts[0].Error
			}
			return err
		})
	}
	behind := f.owner()
	ahead := f.otherBroker(behind)
	send(behind, 0)
	f.Net.Delay(f.Metastores[0].Host, behind.Host, time.Second)
	f.beginResize(2)
	testkit.Must(ahead.BrokerAPI().Route(t.Context(), "orders", 0))(t)
	send(ahead, 1)
	send(behind, 2)
	f.Net.Heal()
	c := f.newGroup("g")
	c.join(client.ConsumerConfig{})
	c.awaitHandled(3)
}

func TestBrokerThatMissedAResizeDoesNotDenyTheNewPartition(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	behind := f.owner()
	fetch := func(partition int32) brokerapi.ErrorCode {
		request := &brokerapi.FetchRequest{MaxBytes: 1, Positions: []*brokerapi.Position{{Topic: f.topic.Name, Partition: partition}}}
		return testkit.Must(behind.BrokerAPI().Fetch(t.Context(), request))(t).Results[0].Error.Code
	}
	if code := fetch(1); code != brokerapi.ErrorCode_INVALID {
		t.Fatalf("before the resize, the answer is %v", code)
	}
	f.Cut(behind, f.Metastores...)
	f.beginResize(2)
	// A reader gives a partition up for good on INVALID.
	if code := fetch(1); code != brokerapi.ErrorCode_UNAVAILABLE {
		t.Fatalf("after it, the answer is %v", code)
	}
}

func TestDeposedOwnerOfARemovedPartitionDoesNotConfirmItsEnd(t *testing.T) {
	f := start(t, config{Brokers: 1, ShortTimeouts: true}, client.TopicSettings{Partitions: 2})
	old := f.Brokers[0]
	send := func(via *node) {
		producer := testkit.Must(f.Client(via).NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
		f.check(producer.SendToAsync(t.Context(), 1, client.Message{Value: []byte("a")}, nil))
		f.check(producer.Close(t.Context()))
	}
	send(old)
	f.resize(1)
	testkit.Must(f.Client(old).Offsets(t.Context(), f.topic.Name))(t)
	f.Cut(old, f.Metastores...)
	next := f.NewBroker()
	next.Start().AwaitReady()
	f.owner(old)
	testkit.Must(f.Client(next).ResizeTopic(t.Context(), f.topic.Name, 2))(t)
	send(next)

	request := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: f.topic.Name, Partition: 1}}}
	if got := testkit.Must(old.BrokerAPI().Seek(t.Context(), request))(t)[0]; got.Error == nil && got.EndOffset != 2 {
		t.Errorf("the old owner says that the partition ends at %d, not 2", got.EndOffset)
	}
	f.Net.Heal()
}
