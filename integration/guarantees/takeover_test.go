package guarantees_test

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestTakeoverKeepsTheProducersOfALedgerThatExpiresMeanwhile(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	b.Stop()
	for _, bookie := range f.Bookies {
		bookie.Stop()
	}
	b.Start().AwaitReady()
	f.awaitStart(0)
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(1)
	f.StartAll()
	if offset := f.store(b, batch(id, 1, "b")); offset != 1 {
		t.Fatalf("writing resumed at %d", offset)
	}
}

func TestRecoveryWaitsForADistantBookieThatItNeeds(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Quorum: 3})
	old := f.owner()
	next := f.otherBroker(old)
	f.store(old, batch(0, 0, "a"))
	f.Net.Delay(next.Host, f.Bookies[0].Host, 200*time.Millisecond)
	old.Kill()
	f.store(next, batch(0, 0, "b"))
	f.wantValues("a", "b")
}

func TestPartitionWhoseLedgersKeepFailingRefusesWritesAndSparesItsNeighbours(t *testing.T) {
	f := startAlone(t, config{}, client.TopicSettings{})
	b, strict := f.Brokers[0], f
	strict.topic = f.CreateTopic("strict", client.TopicSettings{Quorum: 3})
	strict.store(b, batch(0, 0, "a"))
	// The controller still finds the bookie live, and goes on handing it out.
	f.Cut(b, f.Bookies[0])
	var stuck []<-chan *brokerapi.Receipt
	for range 4 {
		stuck = append(stuck, strict.submit(b, brokerapi.Acks_QUORUM, batch(0, 0, string(noise(7<<20)))))
	}
	for _, receipt := range stuck {
		f.Until("the write is refused", func() bool { return len(receipt) > 0 })
		if (<-receipt).Error == nil {
			t.Fatal("a write was acknowledged without its quorum")
		}
	}
	f.store(b, batch(0, 0, string(noise(7<<20))))
	f.Net.Heal()
	strict.store(b, batch(0, 0, "b"))
	strict.wantValues("a", "b")
}

func TestDeposedOwnerVouchesForNeitherItsEndNorItsSequences(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	id := f.issueProducer(old)
	f.store(old, batch(id, 0, "a"))
	f.Cut(old, f.Nodes()...)
	next := f.owner(old)
	f.store(next, batch(id, 1, "b"))

	receipt := f.submit(old, brokerapi.Acks_QUORUM, batch(id, 2, "c"))
	if got := f.seek(old, nil); got.Error == nil {
		t.Fatalf("the old owner says that the partition ends at %d", got.EndOffset)
	}
	if err := (<-receipt).Error; err == nil || err.Code == brokerapi.ErrorCode_OUT_OF_SEQUENCE {
		t.Fatalf("the old owner answered a producer's next batch with %v", err)
	}
	if got := must(f.Client(old, next).Offsets(t.Context(), "orders"))(t); got[0].End != 2 {
		t.Fatalf("a client that asks the old owner first got %v", got)
	}
	f.Net.Heal()
}
