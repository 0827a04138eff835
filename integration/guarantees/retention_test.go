package guarantees_test

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/testkit"
)

const segmentSize = 1 << 20

func (f fixture) awaitStart(want int64) {
	f.t.Helper()
	f.Await("the partition has been trimmed", func() error {
		switch got := f.seek(f.Brokers[0], nil); {
		case got.Error != nil:
			return got.Error
		case got.StartOffset != want:
			return fmt.Errorf("it starts at %d, not %d", got.StartOffset, want)
		}
		return nil
	})
}

func TestIdleTopicExpiresAndItsReadersAreTold(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a", "b"))
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(2)
	f.Until("only the open ledger is left", func() bool { return len(f.Chain(f.topic, 0)) == 1 })
	f.alter(client.TopicSettings{Retention: client.Forever})

	b.Kill()
	b.Start().AwaitReady()
	if offset := f.store(b, batch(id, 0, "a", "b")); offset != 0 {
		t.Fatalf("a retry of the expired batch was stored again, at %d", offset)
	}
	f.store(b, batch(id, 2, "c"))
	reader := testkit.Must(f.Client().NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}, From: client.AtOffset(1)}))(t)
	_, err := reader.Next(t.Context())
	if gap, _ := errors.AsType[*client.Gap](err); gap == nil || gap.First != 1 || gap.Next != 2 || gap.Reason != client.GapExpired {
		t.Fatalf("got %v, want a gap", err)
	}
	if m := testkit.Must(reader.Next(t.Context()))(t); m.Offset != 2 {
		t.Fatalf("after the gap came offset %d", m.Offset)
	}
}

func TestRetentionBySizeKeepsThatMuchAndLittleMore(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	// Each entry takes a little over paddedSize, so 9.5 of those keep 10.
	limit := client.TopicSettings{RetentionBytes: 19 * paddedSize / 2}
	for range 40 {
		f.store(b, batch(0, 0, padded("m")))
	}
	f.alter(limit)
	f.awaitStart(30)
	zero := int64(0)
	if got := f.seek(b, &zero); got.Offset != 30 {
		t.Fatalf("seeking an expired time gives offset %d", got.Offset)
	}

	for range 40 {
		f.store(b, batch(0, 0, padded("m")))
	}
	f.Await("little more than the limit is kept", func() error {
		switch kept := 80 - f.seek(b, nil).StartOffset; {
		case kept < 10:
			t.Fatalf("only %d messages are kept", kept)
		case kept > 12:
			return fmt.Errorf("%d messages are kept", kept)
		}
		return nil
	})
}

func TestExpiryOfTheLastSnapshotLetsNoRetryBeStoredTwice(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	// With two bookies read-only there can be no later ledger.
	for _, bookie := range f.Bookies[:2] {
		bookie.Disk.Inject(disktest.Nth(1, syscall.EIO, disktest.Write))
	}
	wantCode(t, f.produce(b, batch(0, 0, "refused")).Error, brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES, "")
	f.alter(client.TopicSettings{Retention: time.Second})
	f.Until("the chain is empty", func() bool { return len(f.Chain(f.topic, 0)) == 0 })
	for _, n := range []*node{b, f.Bookies[0], f.Bookies[1]} {
		n.Kill()
	}
	f.StartAll()

	f.owner()
	wantCode(t, f.produce(b, batch(id, 0, "a")).Error, brokerapi.ErrorCode_PRODUCER_EXPIRED, "")
	producer := testkit.Must(f.Client().NewProducer(t.Context(), "orders", client.ProducerConfig{}))(t)
	if receipt := testkit.Must(producer.Send(t.Context(), client.Message{}))(t); receipt.Offset != 1 {
		t.Fatalf("the next message got offset %d", receipt.Offset)
	}
}

// metadataSize counts the records that come and go with ledgers.
func (f fixture) metadataSize() (records int) {
	for _, change := range f.State().Export().Changes {
		if change.Ledger != nil || change.Tombstone != nil {
			records++
		}
	}
	return records
}

// closedUpTo returns the offset at which a topic's closed ledgers end.
func (f fixture) closedUpTo(topic client.Topic) (offset int64) {
	f.t.Helper()
	for _, l := range f.Chain(topic, 0) {
		if l.Extent != nil {
			offset = max(offset, l.Extent.EndOffset)
		}
	}
	return offset
}

func TestDiskAndMetadataFollowTheLiveData(t *testing.T) {
	const (
		retained = 1 << 20
		message  = 32 << 10
		rounds   = 10 * retained / message
	)
	f := start(t, config{}, client.TopicSettings{Retention: client.Forever})
	cl := f.Client()
	producers := make(map[string]*client.Producer)
	var short []client.Topic
	for _, name := range []string{"short-1", "short-2", "deleted"} {
		short = append(short, f.CreateTopic(name, client.TopicSettings{RetentionBytes: retained}))
	}
	for _, name := range []string{"orders", "short-1", "short-2", "deleted"} {
		producers[name] = testkit.Must(cl.NewProducer(t.Context(), name, client.ProducerConfig{}))(t)
	}
	// Every segment gets a little of the long-lived topic, which pins it.
	for round := range int64(rounds) {
		for name, producer := range producers {
			value := randomBytes(message)
			if name == "orders" {
				value = value[:100]
			}
			testkit.Must(producer.Send(t.Context(), client.Message{Value: value}))(t)
		}
		// A ledger grows while the metastore registers the next, and is retained whole.
		for _, topic := range short {
			f.Until("the open ledger is small", func() bool { return round-f.closedUpTo(topic) < retained/4/message })
		}
	}
	if err := cl.DeleteTopic(t.Context(), "deleted"); err != nil {
		t.Fatal(err)
	}

	const live = 2 * retained * 5 / 4
	f.Await("the bookies have freed the space", func() error {
		for _, b := range f.Bookies {
			if used := b.Disk.Used(); used > 2*live+5*segmentSize {
				return fmt.Errorf("%s uses %d bytes", b.Name, used)
			}
		}
		// A topic keeps its retention size in about eight ledgers, and has one open.
		if records := f.metadataSize(); records > 1+2*11 {
			return fmt.Errorf("the metadata has %d ledgers and tombstones", records)
		}
		return nil
	})
	t.Logf("after %d bytes, with about %d live, a bookie uses %d, and the metadata has %d ledgers",
		3*rounds*message, live, f.Bookies[0].Disk.Used(), f.metadataSize())
	if got := len(f.ReadAll(f.topic)); got != rounds {
		t.Fatalf("the long-lived topic has %d of its %d messages", got, rounds)
	}
}

func TestFullDisksRefuseWritesAllowTakeoverAndRecoverByExpiry(t *testing.T) {
	cfg := config{Brokers: 2, Bookie: bookie.Config{MaxDisk: 24 * segmentSize}, Broker: broker.Config{LedgerSize: 2 * segmentSize}}
	f := start(t, cfg, client.TopicSettings{Retention: client.Forever})
	short := f
	short.topic = f.CreateTopic("short", client.TopicSettings{})
	b := f.Brokers[0]
	var want []string
	for refusal := (*brokerapi.QuireError)(nil); refusal == nil; {
		if len(want) > 1000 {
			t.Fatal("the disks never filled")
		}
		value := fmt.Sprint(len(want))
		if refusal = f.produce(b, batch(0, 0, value)).Error; refusal == nil {
			want = append(want, value)
			refusal = short.produce(b, batch(0, 0, string(randomBytes(128<<10)))).Error
		}
		if refusal != nil {
			wantCode(t, refusal, brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES, "space")
		}
	}

	f.Until("the status says that writes are refused", func() bool { return strings.Contains(fmt.Sprint(f.Health().Problems), "cannot take writes") })
	for _, n := range f.Brokers {
		n.Kill()
	}
	f.StartAll()
	f.wantValues(want...)
	short.alter(client.TopicSettings{Retention: time.Second})
	f.store(f.owner(), batch(0, 0, "resumed"))
	f.wantValues(append(want, "resumed")...)
	f.Until("every bookie takes writes again", func() bool {
		for _, n := range f.State().Nodes(metaapi.Role_BOOKIE) {
			if n.ReadOnly != "" {
				return false
			}
		}
		return true
	})
}

func startWithSmallDisks(t *testing.T, secure bool) fixture {
	t.Helper()
	cfg := config{Bookie: bookie.Config{MaxDisk: 24 * segmentSize}, Broker: broker.Config{LedgerSize: 2 * segmentSize}}
	cfg.Secure = secure
	return start(t, cfg, client.TopicSettings{Retention: time.Second})
}

func (f fixture) fillDisks(owner *node) {
	f.t.Helper()
	for sent := 0; f.produce(owner, batch(0, 0, string(randomBytes(128<<10)))).Error == nil; sent++ {
		if sent > 1000 {
			f.t.Fatal("the disks never filled")
		}
	}
}

func TestAQueueThatHoldsBackRetentionIsNamedUntilItIsDeleted(t *testing.T) {
	f := startWithSmallDisks(t, false)
	c, owner := f.Client(), f.owner()
	bystander := f
	bystander.topic = f.CreateTopic("bystander", client.TopicSettings{})
	testkit.Must(c.CreateQueue(t.Context(), "forgotten", client.QueueSettings{Topic: f.topic.Name}))(t)
	testkit.Must(c.CreateQueue(t.Context(), "innocent", client.QueueSettings{Topic: bystander.topic.Name}))(t)
	bystander.store(owner, batch(0, 0, "within its retention"))
	f.fillDisks(owner)

	for _, writer := range []fixture{f, bystander} {
		f.Until("a write to "+writer.topic.Name+" names the queue", func() bool {
			err := writer.produce(owner, batch(0, 0, "x")).Error
			return err != nil && strings.Contains(err.Message, "queue forgotten keeps ") &&
				strings.Contains(err.Message, "of topic orders") && !strings.Contains(err.Message, "innocent")
		})
	}
	holds := func(topic string) []client.RetentionHold {
		return testkit.Must(c.DescribeTopic(t.Context(), topic))(t).Holds
	}
	if got := holds(f.topic.Name); len(got) != 1 || got[0].Queue != "forgotten" || got[0].Bytes < 128<<10 {
		t.Errorf("the topic is held by %+v", got)
	}
	if got := holds(bystander.topic.Name); len(got) > 0 {
		t.Errorf("a topic with nothing past its retention is held by %+v", got)
	}

	f.check(c.DeleteQueue(t.Context(), "forgotten"))
	if got := holds(f.topic.Name); len(got) > 0 {
		t.Errorf("without its queue the topic is held by %+v", got)
	}
	f.store(owner, batch(0, 0, "resumed"))
}

func TestAHoldIsNamedOnlyToATokenWithARightOnItsTopic(t *testing.T) {
	f := startWithSmallDisks(t, true)
	c, owner := f.Client(), f.owner()
	f.CreateTopic("bystander", client.TopicSettings{})
	testkit.Must(c.CreateQueue(t.Context(), "forgotten", client.QueueSettings{Topic: f.topic.Name}))(t)
	narrow := testkit.Must(c.CreateToken(t.Context(), "narrow", client.TokenSettings{Produce: []string{"bystander"}}))(t)
	wide := testkit.Must(c.CreateToken(t.Context(), "wide", client.TokenSettings{Produce: []string{"bystander", "orders"}}))(t)
	f.fillDisks(owner)

	// refusal sends a message as another broker would for the bearer of a secret.
	refusal := func(secret string) string {
		var bearer netserve.Caller
		bearer.Token.Store(new([32]byte(authtoken.HashOf(secret))))
		batches := []*brokerapi.PartitionBatch{{Topic: "bystander", Batch: batch(0, 0, "a")}}
		args := &brokerapi.BrokerProduceArgs{Request: &brokerapi.ProduceRequest{Batches: batches}}
		forwarded := rpcserver.Forwarding(netserve.WithCaller(t.Context(), &bearer), args)
		var result brokerapi.BrokerProduceResult
		testkit.Must(owner.BrokerAPI().Client_().Call(t.Context(), "produce", forwarded, &result))(t)
		return fmt.Sprint(result.Success, result.Error)
	}
	f.Until("the queue is named", func() bool { return strings.Contains(refusal(wide), "queue forgotten keeps") })
	var got string
	f.Until("a queue is given as the cause", func() bool {
		got = refusal(narrow)
		return strings.Contains(got, "retention")
	})
	if strings.Contains(got, "forgotten") || strings.Contains(got, "orders") {
		t.Errorf("a token with no right on orders is told %s", got)
	}
}
