package entry

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/record"
)

func TestEntriesRoundTripAndAnyFlippedBitShows(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 200 {
		var b record.Builder
		b.Add(record.Record{Value: bytes.Repeat([]byte{'v'}, r.IntN(50))})
		want := Header{Kind(1 + i%5), r.Int32(), r.Int64(), r.Int64(), r.Int64(), r.Int64(), r.Int64(), r.Int64(), 0, r.Int64()}
		if want.IsRewritten() {
			want.LastSnapshot, want.Removed = 0, want.LastSnapshot
		}
		format := 1 + r.Int32N(2)
		if format == 1 {
			want.MaxTimestamp = want.Time
		}
		e := New(format, b.Build(record.Uncompressed))
		e.SetHeader(want)
		if got, err := e.Decode(); err != nil || got != want {
			t.Fatalf("case %d: got %+v, %v; want %+v", i, got, err, want)
		}
		batch := record.Batch(e.Payload())
		if _, err := batch.Validate(100); err != nil || want.Kind == Batch && batch.BaseOffset() != want.Offset {
			t.Fatalf("case %d: the batch is not stamped, or %v", i, err)
		}
		e[r.IntN(len(e))] ^= 1 << r.IntN(8)
		if _, err := e.Decode(); err == nil {
			t.Fatalf("case %d: a flipped bit went unnoticed", i)
		}
	}
}

func TestStoredLayoutDoesNotChange(t *testing.T) {
	e := New(1, []byte{0xAB})
	e.SetHeader(Header{Kind: Snapshot, Count: 1, Offset: 2, Time: 3, LedgerOffset: 4, LedgerTime: 5, LedgerBytes: 6, LastSnapshot: 7})
	const want = "0102" + "00000001" + "0000000000000002" + "0000000000000003" +
		"0000000000000004" + "0000000000000005" + "0000000000000006" + "0000000000000007" + "ab"
	if got := hex.EncodeToString(e[4:]); got != want {
		t.Fatalf("got %s", got)
	}
}

func TestFirstEntryHasItsOriginBeforeItsPayload(t *testing.T) {
	origin := Origin{Topic: 1, Partition: 2, Previous: 3, PreviousLength: 4}
	e := NewFirst(origin, []byte{0xAB})
	e.SetHeader(Header{Kind: Snapshot, MaxTimestamp: 9})
	const want = "0000000000000009" + "0000000000000001" + "00000002" + "0000000000000003" + "0000000000000004" + "ab"
	if got := hex.EncodeToString(e[headerSize:]); got != want || e[4] != 2 {
		t.Fatalf("got %s in version %d", got, e[4])
	}
	_, err := e.Decode()
	if got, _ := e.Origin(); err != nil || got != origin || !bytes.Equal(e.Payload(), []byte{0xAB}) {
		t.Fatalf("got %+v and the payload %x, with error %v", got, e.Payload(), err)
	}
}

func TestNewerEntryIsRefusedByName(t *testing.T) {
	e := New(2, nil)
	e.SetHeader(Header{Kind: Snapshot})
	e[4] = latestVersion + 1
	binary.BigEndian.PutUint32(e, crc32.Checksum(e[4:], castagnoli))
	if _, err := e.Decode(); err == nil || !strings.Contains(err.Error(), "format 3") {
		t.Fatalf("got %v", err)
	}
}

func FuzzOpen(f *testing.F) {
	seed := New(2, []byte("payload"))
	seed.SetHeader(Header{Kind: Snapshot, Offset: 9})
	f.Add([]byte(seed[4:]))
	f.Fuzz(func(t *testing.T, body []byte) {
		// A right checksum lets the fuzzer reach what lies behind it.
		e := Entry(append(binary.BigEndian.AppendUint32(nil, crc32.Checksum(body, castagnoli)), body...))
		h, err := e.Decode()
		if err != nil || h.Kind != Snapshot {
			return
		}
		again := New(int32(e[4]), e.Payload())
		if origin, ok := e.Origin(); ok {
			again = NewFirst(origin, e.Payload())
		}
		again.SetHeader(h)
		if !bytes.Equal(again, e) {
			t.Fatal("decoded what Stamp would not have made")
		}
	})
}
