package journal

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
)

func testID() segmentID { return segmentID{Number: 7, Nonce: 0x0123456789abcdef} }

type placed struct {
	record
	slot
}

// randomSegment returns a segment's bytes, and the records in it.
func randomSegment(seed uint64) (segment []byte, records []placed) {
	random := rand.New(rand.NewPCG(seed, 3))
	segment = append(testID().header(), make([]byte, firstGroup-segmentHeaderSize)...)
	next := make(map[int64]int64)
	for range random.IntN(8) {
		group := make([]byte, groupHeaderSize)
		for range random.IntN(8) {
			r, data := record{kindEntry, 1 + random.Int64N(4), 0, random.Int64()}, []byte(nil)
			switch r.entry = next[r.ledger]; random.IntN(10) {
			case 0:
				r.kind = kindTombstone
			case 1:
				r = intervalRecord(kindLoss, r.ledger, interval{r.entry / 2, r.entry})
			case 2:
				r.entry = random.Int64N(r.entry + 1)
			case 3:
				r = intervalRecord(kindIgnore, r.ledger, interval{random.Int64N(r.entry + 1), r.entry + random.Int64N(3)})
			default:
				data = payload(r.ledger, r.entry)
				next[r.ledger]++
			}
			records = append(records, placed{r, slot{uint32(len(segment) + len(group)), uint32(recordHeaderSize + len(data))}})
			group = appendRecord(group, r, data)
		}
		at := int64(len(segment))
		finishGroup(group, testID(), at, position{testID().Number, at})
		segment = append(segment, group...)
	}
	return segment, records
}

func replayBytes(segment []byte, l segmentID) (records []placed, r replayResult, err error) {
	scan := newScanner(bytes.NewReader(segment), int64(len(segment)), l)
	synced := make(map[int64]int64)
	if _, err := scan.collectSyncs(synced); err != nil {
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
		if len(l.ignored) == 0 {
			l.ignored = nil
		}
	}
	return index, table
}

func TestSegmentRoundTrips(t *testing.T) {
	for seed := range uint64(200) {
		segment, want := randomSegment(seed)
		got, r, err := replayBytes(append(segment, make([]byte, seed)...), testID())
		if err != nil || r != (replayResult{end: int64(len(segment))}) || !slices.Equal(got, want) {
			t.Fatalf("seed %d: replayed %d of %d records, %+v, %v", seed, len(got), len(want), r, err)
		}
		if got, _, _ := replayBytes(segment, segmentID{Number: 8, Nonce: testID().Nonce}); len(got) > 0 {
			t.Fatalf("seed %d: records pass for those of another segment", seed)
		}
	}
}

func FuzzSegment(f *testing.F) {
	for seed := range uint64(4) {
		segment, _ := randomSegment(seed)
		f.Add(segment)
	}
	f.Fuzz(func(t *testing.T, segment []byte) {
		records, _, _ := replayBytes(segment, testID())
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

func TestPaddingIsAWholeRecordThatEndsOnABlock(t *testing.T) {
	for at := range int64(2 * disk.Block) {
		bytes := paddingSize(at, largeGroup)
		if (at+largeGroup+bytes)%disk.Block != 0 || bytes < recordHeaderSize || bytes >= recordHeaderSize+disk.Block {
			t.Fatalf("a large group at %d gets %d bytes", at, bytes)
		}
		if bytes := paddingSize(at, largeGroup-1); bytes != 0 {
			t.Fatalf("a small group at %d gets %d bytes", at, bytes)
		}
	}
}
