package journal

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func testLabel() label { return label{Number: 7, Mark: 0x0123456789abcdef} }

type placed struct {
	record
	slot
}

// randomSegment returns a segment's bytes, and the records in it.
func randomSegment(seed uint64) (segment []byte, records []placed) {
	random := rand.New(rand.NewPCG(seed, 3))
	segment = append(testLabel().header(), make([]byte, firstGroup-segmentHeaderSize)...)
	next := make(map[int64]int64)
	for range random.IntN(8) {
		group := make([]byte, groupHeaderSize)
		for range random.IntN(8) {
			r, data := record{kindEntry, 1 + random.Int64N(4), 0, random.Int64()}, []byte(nil)
			switch r.entry = next[r.ledger]; random.IntN(10) {
			case 0:
				r.kind = kindDrop
			case 1:
				r = lossRecord(r.ledger, interval{r.entry / 2, r.entry})
			case 2:
				r.entry = random.Int64N(r.entry + 1)
			case 3:
				r = excuseRecord(r.ledger, interval{random.Int64N(r.entry + 1), r.entry + random.Int64N(3)})
			default:
				data = payload(r.ledger, r.entry)
				next[r.ledger]++
			}
			records = append(records, placed{r, slot{uint32(len(segment) + len(group)), uint32(recordHeaderSize + len(data))}})
			group = appendRecord(group, r, data)
		}
		at := int64(len(segment))
		signGroup(group, testLabel(), at, position{testLabel().Number, at})
		segment = append(segment, group...)
	}
	return segment, records
}

func replayBytes(segment []byte, l label) (records []placed, r replay, err error) {
	scan := newScanner(bytes.NewReader(segment), int64(len(segment)), l)
	synced := make(map[int64]int64)
	if _, err := scan.survey(synced); err != nil {
		return nil, r, err
	}
	r, err = scan.replay(synced[l.Number], false, func(r record, at slot) { records = append(records, placed{r, at}) })
	return records, r, err
}

func derive(records []placed) (memoryIndex, *table) {
	index, table := make(memoryIndex), newTable()
	for i, p := range records {
		index.apply(p.record, p.slot)
		table.apply(p.record, int64(1+i))
	}
	for _, l := range table.ledgers {
		if l.revision = 0; len(l.spans) == 0 {
			l.spans = nil
		}
		if len(l.excused) == 0 {
			l.excused = nil
		}
	}
	return index, table
}

func TestSegmentRoundTrips(t *testing.T) {
	for seed := range uint64(200) {
		segment, want := randomSegment(seed)
		got, r, err := replayBytes(append(segment, make([]byte, seed)...), testLabel())
		if err != nil || r != (replay{end: int64(len(segment))}) || !slices.Equal(got, want) {
			t.Fatalf("seed %d: replayed %d of %d records, %+v, %v", seed, len(got), len(want), r, err)
		}
		if got, _, _ := replayBytes(segment, label{Number: 8, Mark: testLabel().Mark}); len(got) > 0 {
			t.Fatalf("seed %d: records pass for those of another segment", seed)
		}
	}
}

func TestSearchFindsAGroupAcrossAnyChunkBoundary(t *testing.T) {
	for at := int64(firstGroup + scanChunk - 40); at < firstGroup+scanChunk+10; at++ {
		segment := make([]byte, at+groupHeaderSize)
		signGroup(segment[at:], testLabel(), at, position{})
		if got, _, ok := newScanner(bytes.NewReader(segment), int64(len(segment)), testLabel()).search(firstGroup); !ok || got != at {
			t.Fatalf("found %d, %t; want %d", got, ok, at)
		}
	}
}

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
			slots, err := x.slotsOf(r, r.within(interval{r.first, r.first + maxReadEntries}))
			if err != nil {
				return nil, err
			}
			rows = append(rows, row{ledger: r.ledger, interval: r.interval, size: r.size, slots: slots})
		}
	}
	return rows, nil
}

func decodeIndex(data []byte) ([]row, error) {
	x, err := openFileIndex(bytes.NewReader(data), testLabel())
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
		data := index.encode(testLabel())
		if got, err := decodeIndex(data); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got %v, %v; want %v", seed, got, err, want)
		}
		data[int(seed*31)%len(data)] ^= 1 << (seed % 8)
		if _, err := decodeIndex(data); err == nil {
			t.Fatalf("seed %d: a flipped bit went unseen", seed)
		}
	}
}

func TestCheckpointRoundTrips(t *testing.T) {
	for seed := range uint64(200) {
		_, records := randomSegment(seed)
		_, want := derive(records)
		// A checkpoint gives back the highest ledger that is still held, and not one that was dropped.
		want.last = 0
		for id := range want.ledgers {
			want.last = max(want.last, id)
		}
		got, covered, err := decodeCheckpoint(encodeCheckpoint(want, int64(seed)))
		if err != nil || covered != int64(seed) || !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got %+v, %d, %v; want %+v", seed, got, covered, err, want)
		}
	}
}

func TestEntrySetFollowsItsModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 4))
	var set entrySet
	var model [40]bool
	draw := func() interval {
		first := random.Int64N(32)
		return interval{first, first + random.Int64N(8)}
	}
	for step := range 5000 {
		change, in := draw(), random.IntN(2) == 0
		if in {
			set = set.with(change)
		} else {
			set = set.without(change)
		}
		for entry := change.first; entry < change.limit; entry++ {
			model[entry] = in
		}
		if q := draw(); set.covers(q) == slices.Contains(model[q.first:q.limit], false) {
			t.Fatalf("step %d: %v is wrong about %v", step, set, q)
		}
	}
}

func FuzzSegment(f *testing.F) {
	for seed := range uint64(4) {
		segment, _ := randomSegment(seed)
		f.Add(segment)
	}
	f.Fuzz(func(t *testing.T, segment []byte) {
		records, _, _ := replayBytes(segment, testLabel())
		for _, p := range records {
			if p.kind != kindEntry {
				continue
			}
			if _, ok := recordData(segment[p.offset:p.end()]); !ok {
				t.Fatalf("replayed a bad entry at %d", p.offset)
			}
		}
	})
}

func FuzzIndex(f *testing.F) {
	for seed := range uint64(4) {
		_, records := randomSegment(seed)
		index, _ := derive(records)
		f.Add(index.encode(testLabel()))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if rows, err := decodeIndex(data); err == nil && len(rows)*rowSize > len(data) {
			t.Fatalf("%d rows came of %d bytes", len(rows), len(data))
		}
	})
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
