package partition

import (
	"testing"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// A caller that takes the partition for removed does not add it to the transaction. No marker would end such a batch.
func TestAnOwnerThatIsBehindAResizeRefusesABatchWithoutItsTransaction(t *testing.T) {
	var builder record.Builder
	builder.Add(record.Record{})
	batch := builder.Build(record.Uncompressed)
	batch.SetTransactional(7, 0, 0)
	p := new(Partition)
	_, err := p.Append(t.Context(), &brokerapi.PartitionBatch{Batch: batch}, 0, 0, brokerapi.Acks_QUORUM)
	if err == nil || err.Code != fault.NotOwner || len(p.appends.takeAll()) > 0 {
		t.Errorf("the append gave %v", err)
	}
}
