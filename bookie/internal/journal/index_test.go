package journal

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
)

// contentsOf reads the whole of an index, by ledger.
func contentsOf(x index) (rows []row, err error) {
	var ledgers []int64
	if err := x.walk(func(r row) error { ledgers = append(ledgers, r.ledger); return nil }); err != nil {
		return nil, err
	}
	for _, ledger := range slices.Compact(ledgers) {
		some, err := x.rowsOf(ledger)
		if err != nil {
			return nil, err
		}
		for _, r := range some {
			slots, err := x.slotsOf(r, r.intersect(interval{r.first, r.first + maxReadEntries}))
			if err != nil {
				return nil, err
			}
			rows = append(rows, row{ledger: r.ledger, interval: r.interval, size: r.size, slots: slots})
		}
	}
	return rows, nil
}

func decodeIndex(data []byte) ([]row, error) {
	x, err := openFileIndex(bytes.NewReader(data), testID())
	if err != nil {
		return nil, err
	}
	return contentsOf(x)
}

func TestIndexRoundTripsAndShowsAnyFlippedBit(t *testing.T) {
	for seed := range uint64(200) {
		_, records := randomSegment(seed)
		index, _ := derive(records)
		want, _ := contentsOf(index)
		data := index.encode(testID())
		if got, err := decodeIndex(data); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got %v, %v; want %v", seed, got, err, want)
		}
		data[int(seed*31)%len(data)] ^= 1 << (seed % 8)
		if _, err := decodeIndex(data); err == nil {
			t.Fatalf("seed %d: a flipped bit went unseen", seed)
		}
	}
}

func FuzzIndex(f *testing.F) {
	for seed := range uint64(4) {
		_, records := randomSegment(seed)
		index, _ := derive(records)
		f.Add(index.encode(testID()))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if rows, err := decodeIndex(data); err == nil && len(rows)*rowSize > len(data) {
			t.Fatalf("%d rows came of %d bytes", len(rows), len(data))
		}
	})
}
