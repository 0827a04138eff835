package journal

import (
	"reflect"
	"testing"
)

func TestCheckpointRoundTrips(t *testing.T) {
	for seed := range uint64(200) {
		_, records := randomSegment(seed)
		_, want := derive(records)
		// A checkpoint gives back the highest ledger that is still held, and not one that was deleted.
		want.lastLedger = 0
		for id := range want.ledgers {
			want.lastLedger = max(want.lastLedger, id)
		}
		got, covered, err := decodeCheckpoint(encodeCheckpoint(want, int64(seed)))
		if err != nil || covered != int64(seed) || !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got %+v, %d, %v; want %+v", seed, got, covered, err, want)
		}
	}
}

func FuzzCheckpoint(f *testing.F) {
	for seed := range uint64(4) {
		_, records := randomSegment(seed)
		_, table := derive(records)
		f.Add(encodeCheckpoint(table, 3))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		first, covered, err := decodeCheckpoint(data)
		if err != nil {
			return
		}
		if second, _, err := decodeCheckpoint(encodeCheckpoint(first, covered)); err != nil || !reflect.DeepEqual(first.ledgers, second.ledgers) {
			t.Fatalf("changed on the way round: %v", err)
		}
	})
}

func TestSealingDoesNotStallAppends(t *testing.T) {
	bubble(t, func(r *fixture) {
		hold := r.disk.HoldSyncs(indexSuffix)
		r.fill(1, 0, 60)
		<-hold.Reached()
		r.wantEntries(1, 0, 60)
	})
}
