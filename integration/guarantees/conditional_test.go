package guarantees_test

import (
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestAConditionalWriteIsRefusedOnlyIfAnotherMayLieBeyondWhatWasRead(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	other := f.otherBroker(owner)
	write := func(readTo int64, value string) *brokerapi.Receipt {
		batches := []*brokerapi.PartitionBatch{{Topic: f.topic.Name, Batch: batch(0, 0, value), ReadTo: &readTo}}
		return must(other.BrokerAPI().Produce(t.Context(), &brokerapi.ProduceRequest{Batches: batches}))(t)[0]
	}
	f.store(owner, batch(0, 0, "plain"))
	f.wantOffset(write(0, "first"), 1)
	wantCode(t, write(1, "rival").Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "offset 1")

	owner.Kill()
	f.owner(owner)
	wantCode(t, write(1, "late").Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "offset 1")
	f.wantOffset(write(2, "second"), 2)
	f.wantValues("plain", "first", "second")
}
