package record

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/limits"
)

func TestAFilteredBatchKeepsItsRecordsAtTheirOffsets(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	for i := range 300 {
		var records []Record
		for range 1 + r.IntN(9) {
			records = append(records, Record{Key: []byte{byte(r.Int())}, Value: bytes.Repeat([]byte("v"), 1+r.IntN(300)), Timestamp: r.Int64() >> r.IntN(64)})
		}
		batch := build(Codec(i%5), records...)
		batch.SetBaseOffset(1 << 40)
		size := len(build(Uncompressed, records...))
		want, _ := collect(batch)
		// The second round filters a batch that has holes already.
		for round := 0; round < 2 && batch != nil; round++ {
			keep := func(record *Record) bool { return record.Key[0]>>round&1 == 0 }
			want = slices.DeleteFunc(want, func(record Record) bool { return !keep(&record) })
			var err error
			if batch, err = batch.Filter(keep); err != nil || (batch == nil) != (len(want) == 0) {
				t.Fatalf("case %d: %d records are to be kept, and got %v, %v", i, len(want), batch, err)
			}
			if batch == nil {
				break
			}
			got, err := collect(batch)
			if err != nil || !reflect.DeepEqual(got, want) || batch.BaseOffset() != want[0].Offset || batch.End() != want[len(want)-1].Offset+1 || len(batch) > size {
				t.Fatalf("case %d: got %+v, %v; want %+v", i, got, err, want)
			}
			_, err = batch.Validate(limits.MessageBytes)
			if hasHoles := batch.End()-batch.BaseOffset() > int64(len(want)); errors.Is(err, ErrCorrupt) != hasHoles {
				t.Fatalf("case %d: a producer's batch with holes (%v) gave %v", i, hasHoles, err)
			}
		}
	}
}
