package partition

import (
	"testing"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
)

func TestAnAbortedBatchIsNotShownIfItsLedgerIsRewrittenDuringTheRead(t *testing.T) {
	const producer, input, output = 7, 1, 2
	var builder record.Builder
	builder.Add(record.Record{Value: []byte("aborted")})
	aborted := builder.Build(record.Uncompressed)
	aborted.SetTransactional(producer, 0, 0)
	producers := dedup.NewTable(0)
	for offset, b := range []record.Batch{aborted, record.NewMarker(producer, 0, record.Aborted, 0)} {
		producers.Record(dedup.Describe(b, 1), int64(offset), 0)
	}
	p, extent := new(Partition), &metaapi.Extent{EndOffset: 2}
	p.log.extend(readableLedger{id: input, Extent: extent}, &producers.Transactions)
	isolated := func() *brokerapi.Fetched {
		result := &brokerapi.Fetched{EndOffset: 2, Batches: []*brokerapi.StoredBatch{{Batch: aborted}}}
		p.isolate(t.Context(), input, result, &brokerapi.Position{})
		return result
	}
	if result := isolated(); len(result.Batches) > 0 || result.Gap == nil {
		t.Errorf("before the rewrite the result is %v", result)
	}
	removals := p.log.current().removals
	p.log.replace(readableLedger{id: output, rewritten: true, Extent: extent})
	if result := isolated(); len(result.Batches) > 0 || !p.mayHaveReadRemoved(result.Error, removals) {
		t.Errorf("after the rewrite the result is %v, and is not read again", result)
	}
}
