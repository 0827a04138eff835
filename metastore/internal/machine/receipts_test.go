package machine

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// receiptsOf has one for each lease from first up to limit.
func receiptsOf(first, limit int64) (packed []byte) {
	for lease := first; lease < limit; lease++ {
		packed = meta.PackQueueReceipt(packed, meta.QueueReceiptKey{Lease: lease, Source: meta.DeadLetters}, 1)
	}
	return packed
}

func answered(s *script, queue, sequence int64, receipts []byte) command {
	c := advance(s.claim(), queue, sequence, 0)
	c.AdvanceQueue.Receipts = receipts
	return c
}

func TestAQueueKeepsItsShareOfTheLatestReceipts(t *testing.T) {
	const kept = meta.QueueReceiptsKept
	s, q := newQueueScript(t)
	wantReceipts := func(first, limit int64) {
		t.Helper()
		restored := must(meta.DecodeBackup(must(meta.EncodeBackup(s.Export()))))
		if got := restored.QueueReceipts(q); !bytes.Equal(got, receiptsOf(first, limit)) {
			t.Fatalf("%d receipts are kept, and not those from %d to %d", len(got)/meta.QueueReceiptBytes, first, limit)
		}
	}
	s.twice(answered(s, q, 1, receiptsOf(0, kept-1)))
	s.twice(answered(s, q, 2, receiptsOf(kept-1, kept+5)))
	wantReceipts(5, kept+5)
	s.refused(answered(s, q, 3, []byte{1}), metaapi.Code_INVALID, "malformed")

	for i := range int64(2*allQueueReceipts/kept - 1) {
		s.do(createQueue(fmt.Sprint("q", i), s.topic, fmt.Sprint("dead", i), 2+i))
	}
	s.do(answered(s, q, 3, receiptsOf(kept+5, kept+6)))
	wantReceipts(kept/2+6, kept+6)
	s.do(dropQueue(q))
	wantReceipts(0, 0)
}
