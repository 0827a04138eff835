package guarantees_test

import (
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestNothingIsAcknowledgedBeforeItIsSynced(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	f.wantOffset(<-f.submit(b, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	for _, bookie := range f.Bookies[1:] {
		defer bookie.Disk.HoldSyncs("").Release()
	}
	// The writer gives up on the two bookies, and no later ledger can start without one.
	if receipt := f.produce(b, batch(0, 0, "b")); receipt.Error == nil {
		t.Fatalf("offset %d was acknowledged while only one bookie could sync", receipt.Offset)
	}
}
