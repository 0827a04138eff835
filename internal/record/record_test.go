package record

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/golang/snappy"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/limits"
)

func randomField(rng *rand.Rand) []byte {
	switch rng.IntN(5) {
	case 0:
		return nil
	case 1:
		return []byte{}
	case 2:
		return bytes.Repeat([]byte("quire"), rng.IntN(3000))
	}
	field := make([]byte, rng.IntN(200))
	for i := range field {
		field[i] = byte(rng.Uint32())
	}
	return field
}

func randomRecords(rng *rand.Rand) []Record {
	records := make([]Record, 1+rng.IntN(1<<rng.IntN(8)))
	for i := range records {
		r := Record{Offset: int64(i), Timestamp: int64(rng.Uint64()) >> rng.IntN(64), Key: randomField(rng), Value: randomField(rng)}
		for range rng.IntN(3) {
			r.Headers = append(r.Headers, Header{limits.ValidText(string(randomField(rng))), randomField(rng)})
		}
		records[i] = r
	}
	return records
}

func build(codec Codec, records ...Record) Batch {
	var b Builder
	for _, r := range records {
		b.Add(r)
	}
	return b.Build(codec)
}

func collect(b Batch) ([]Record, error) {
	var records []Record
	for r, err := range b.Records() {
		if err != nil {
			return nil, err
		}
		records = append(records, r)
	}
	return records, nil
}

func wantRecords(t *testing.T, b Batch, want []Record) {
	t.Helper()
	latest := slices.MaxFunc(want, func(a, b Record) int { return cmp.Compare(a.Timestamp, b.Timestamp) }).Timestamp
	if got, err := b.Validate(limits.MessageBytes); err != nil || got != latest {
		t.Fatalf("the greatest timestamp is %d, not %d, with error %v", got, latest, err)
	}
	if got, err := collect(b); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("decoded %v, %v; want %v", got, err, want)
	}
}

// resealed makes the length and checksum right, so that damage gets past them.
func resealed(b Batch) Batch {
	b.putInt32(atLength, int32(len(b)-atLeaderEpoch))
	b.putInt32(atCRC, int32(b.checksum()))
	return b
}

func TestRecordsSurviveARoundTrip(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var b Builder
	for i := range 300 {
		records, base := randomRecords(rng), rng.Int64N(1<<62)
		b.Reset()
		for j, r := range records {
			b.Add(r)
			records[j].Offset += base
		}
		batch := b.Build(Codec(i % 5))
		batch.SetProducer(int64(i), int32(2*i))
		batch.SetBaseOffset(base)
		wantRecords(t, batch, records)
		if int(batch.Count()) != len(records) || batch.Producer() != int64(i) || batch.Sequence() != int32(2*i) {
			t.Fatalf("batch %d has count %d, producer %d, sequence %d", i, batch.Count(), batch.Producer(), batch.Sequence())
		}
	}
}

func TestKmsgDecodesOurBatches(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 2))
	compressed := 0
	for i := range 100 {
		want := randomRecords(rng)
		ours := build(Snappy*Codec(i%2), want...)
		ours.SetProducer(7, 9)
		var theirs kmsg.RecordBatch
		if err := theirs.ReadFrom(ours); err != nil {
			t.Fatal(err)
		}
		body := theirs.Records
		if theirs.Attributes == 2 {
			compressed++
			body, _ = snappy.Decode(nil, body)
		}
		var got []Record
		latest := int64(math.MinInt64)
		for range theirs.NumRecords {
			length, n := binary.Varint(body)
			var k kmsg.Record
			if err := k.ReadFrom(body[:n+int(length)]); err != nil {
				t.Fatal(err)
			}
			body = body[n+int(length):]
			r := Record{Offset: int64(k.OffsetDelta), Timestamp: theirs.FirstTimestamp + k.TimestampDelta64, Key: k.Key, Value: k.Value}
			for _, h := range k.Headers {
				r.Headers = append(r.Headers, Header{h.Key, h.Value})
			}
			got, latest = append(got, r), max(latest, r.Timestamp)
		}
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("kmsg decoded %v, want %v", got, want)
		}
		if theirs.Magic != 2 || theirs.ProducerID != 7 || theirs.FirstSequence != 9 || theirs.MaxTimestamp != latest || theirs.CRC != kafkaCRC(ours) {
			t.Fatalf("kmsg decoded the header as %+v", theirs)
		}
	}
	if compressed == 0 {
		t.Error("no batch was compressed")
	}
}

func kafkaCRC(batch []byte) int32 {
	return int32(crc32.Checksum(batch[21:], crc32.MakeTable(crc32.Castagnoli)))
}

func TestWeDecodeKmsgsBatches(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 3))
	for i := range 100 {
		want := randomRecords(rng)
		theirs := kmsg.RecordBatch{
			Magic: 2, LastOffsetDelta: int32(len(want) - 1), NumRecords: int32(len(want)),
			FirstTimestamp: want[0].Timestamp, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
		}
		for _, r := range want {
			k := kmsg.Record{OffsetDelta: int32(r.Offset), TimestampDelta64: r.Timestamp - want[0].Timestamp, Key: r.Key, Value: r.Value}
			for _, h := range r.Headers {
				k.Headers = append(k.Headers, kmsg.Header{Key: h.Key, Value: h.Value})
			}
			k.Length = int32(len(k.AppendTo(nil)) - 1)
			theirs.Records = k.AppendTo(theirs.Records)
		}
		if i%2 == 0 {
			theirs.Attributes, theirs.Records = 2, snappy.Encode(nil, theirs.Records)
		}
		theirs.Length = int32(len(theirs.AppendTo(nil)) - 12)
		theirs.CRC = kafkaCRC(theirs.AppendTo(nil))
		wantRecords(t, theirs.AppendTo(nil), want)
	}
}

func TestBatchIsCompressedOnlyIfItShrinks(t *testing.T) {
	short, long := Record{Value: []byte("x")}, Record{Value: make([]byte, limits.MessageBytes)}
	if !bytes.Equal(build(Snappy, short), build(Uncompressed, short)) {
		t.Error("a batch that cannot shrink was compressed")
	}
	batch := build(Snappy, long)
	if len(batch) > limits.MessageBytes/10 {
		t.Errorf("zeros were compressed to %d bytes", len(batch))
	}
	if _, err := batch.Validate(limits.MessageBytes); err != nil {
		t.Errorf("the densest batch was refused: %v", err)
	}
}

func TestEveryFlippedBitAndTruncationIsNoticed(t *testing.T) {
	good := build(Uncompressed, Record{Key: []byte("k"), Value: []byte("v"), Headers: []Header{{"h", nil}}})
	for at := range good {
		if _, err := collect(good[:at]); !errors.Is(err, ErrCorrupt) {
			t.Errorf("cut to %d bytes: %v", at, err)
		}
		if at < atLength || atLeaderEpoch <= at && at < atMagic {
			continue // outside the checksum
		}
		for bit := range 8 {
			bad := slices.Clone(good)
			bad[at] ^= 1 << bit
			if _, err := bad.Validate(100); !errors.Is(err, ErrCorrupt) {
				t.Errorf("bit %d of byte %d flipped: %v", bit, at, err)
			}
		}
	}
}

func TestBadBatchesAreRefusedWithTheReason(t *testing.T) {
	edit := func(change func(Batch)) Batch {
		b := build(Uncompressed, Record{Value: []byte("v")})
		change(b)
		return resealed(b)
	}
	withBody := func(attributes Codec, body []byte) Batch {
		b := edit(func(b Batch) { b.putInt16(atAttributes, int16(attributes)) })
		return resealed(append(b[:HeaderSize], body...))
	}
	claim := func(size uint64) Batch { return withBody(Snappy, binary.AppendUvarint(nil, size)) }
	for name, c := range map[string]struct {
		batch Batch
		is    error
		says  string
	}{
		"large message":      {build(Snappy, Record{Key: make([]byte, 50), Headers: []Header{{"h", make([]byte, 50)}}}), ErrTooLarge, "101 bytes and the limit is 100"},
		"many headers":       {build(Uncompressed, Record{Headers: make([]Header, 1025)}), ErrTooLarge, "limit is 1024"},
		"large batch":        {withBody(Uncompressed, make([]byte, limits.BatchBytes+1)), ErrTooLarge, "9 MiB"},
		"snappy bomb":        {claim(1<<31 - 1), ErrTooLarge, "9 MiB"},
		"impossible snappy":  {claim(1 << 20), ErrCorrupt, "snappy"},
		"empty gzip":         {withBody(Gzip, nil), ErrCorrupt, "not valid gzip"},
		"unknown codec":      {withBody(5, nil), ErrCorrupt, "attributes"},
		"transactional":      {withBody(0x10, nil), ErrCorrupt, "attributes"},
		"no records":         {edit(func(b Batch) { b.putInt32(atCount, 0); b.putInt32(atLastDelta, -1) }), ErrCorrupt, "0 records"},
		"missing records":    {edit(func(b Batch) { b.putInt32(atCount, 1<<30); b.putInt32(atLastDelta, 1<<30-1) }), ErrCorrupt, "record 1"},
		"negative sequence":  {edit(func(b Batch) { b.SetProducer(1, -1) }), ErrCorrupt, "sequence -1"},
		"wrong offset delta": {withBody(Uncompressed, []byte{12, 0, 0, 2, 1, 1, 0}), ErrCorrupt, "offset delta 1"},
		"wrong length":       {withBody(Uncompressed, []byte{10, 0, 0, 0, 1, 1, 0}), ErrCorrupt, "malformed"},
		"null header key":    {withBody(Uncompressed, []byte{16, 0, 0, 0, 1, 1, 2, 1, 1}), ErrCorrupt, "malformed"},
		"trailing bytes":     {withBody(Uncompressed, []byte{12, 0, 0, 0, 1, 1, 0, 0}), ErrCorrupt, "follow"},
	} {
		if _, err := c.batch.Validate(100); !errors.Is(err, c.is) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: got %v, want %v saying %q", name, err, c.is, c.says)
		}
	}
}

func TestOnlyALettersHeadersMayPassTheLimits(t *testing.T) {
	const roomy = limits.MessageBytes + limits.DeadLetterBytes
	added := slices.Repeat([]Header{{Key: DeadLetterQueueHeader}}, deadLetterHeaders)
	large := make([]byte, limits.MessageBytes+1)
	for name, c := range map[string]struct {
		record Record
		want   error
	}{
		"the largest letter":         {Record{Value: large[1:], Headers: append(make([]Header, limits.Headers), added...)}, nil},
		"a large message":            {Record{Value: large}, ErrTooLarge},
		"a large letter":             {Record{Value: large, Headers: added}, ErrTooLarge},
		"a message of many headers":  {Record{Headers: make([]Header, limits.Headers+1)}, ErrTooLarge},
		"a letter with many headers": {Record{Headers: append(make([]Header, limits.Headers+1), added...)}, ErrTooLarge},
	} {
		if _, err := build(Uncompressed, c.record).Validate(roomy); !errors.Is(err, c.want) {
			t.Errorf("%s: Validate gave %v", name, err)
		}
		if err := c.record.Check(roomy); c.want != nil && !errors.Is(err, c.want) {
			t.Errorf("%s: Check gave %v", name, err)
		}
	}
}

func TestValidateAllocatesNothingPerRecord(t *testing.T) {
	records := slices.Repeat([]Record{{Value: make([]byte, 100), Headers: []Header{{"header", []byte("v")}}}}, 1000)
	batch := build(Snappy, records...)
	// The race detector makes a sync.Pool drop some of what it is given.
	if allocs := testing.AllocsPerRun(50, func() { _, _ = batch.Validate(1000) }); allocs > 2 {
		t.Errorf("%v allocations for 1,000 records", allocs)
	}
}

func TestSequenceWraps(t *testing.T) {
	if got := NextSequence(math.MaxInt32-1, 5); got != 3 {
		t.Errorf("got %d, want 3", got)
	}
}

func FuzzBatch(f *testing.F) {
	r := Record{Timestamp: 5, Key: []byte{}, Value: make([]byte, 80), Headers: []Header{{"h", nil}}}
	for codec := range Zstd + 1 {
		f.Add([]byte(build(codec, r, r)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		batch := Batch(slices.Clone(data))
		if len(batch) >= HeaderSize {
			resealed(batch)
		}
		_, invalid := batch.Validate(math.MaxInt)
		records, err := collect(batch)
		// Only Validate asks whether a record's extra headers are a dead letter's, and whether their keys are text.
		if (invalid == nil) != (err == nil) && !errors.Is(invalid, ErrTooLarge) && !errors.Is(invalid, ErrHeaderKey) {
			t.Fatalf("Validate says %v and Records says %v", invalid, err)
		}
		if err == nil {
			again := build(Snappy, records...)
			again.SetBaseOffset(batch.BaseOffset())
			wantRecords(t, again, records)
		}
	})
}

func BenchmarkValidate(b *testing.B) {
	batch := build(Uncompressed, slices.Repeat([]Record{{Value: make([]byte, 100)}}, 1000)...)
	b.SetBytes(int64(len(batch)))
	for b.Loop() {
		if _, err := batch.Validate(1000); err != nil {
			b.Fatal(err)
		}
	}
}

func TestLargeBatchIsCompressedIfEitherEndShrinks(t *testing.T) {
	random := make([]byte, 8*sampleSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	noise, zeros := Record{Value: random}, Record{Value: make([]byte, 2*sampleSize)}
	for i, records := range [][]Record{{noise}, {zeros, noise}, {noise, zeros}} {
		if got := build(Snappy, records...).codec() == Snappy; got != (i > 0) {
			t.Errorf("batch %d is compressed: %t", i, got)
		}
	}
}

func TestOnlyALentBatchSharesItsBuildersMemory(t *testing.T) {
	var b Builder
	b.Add(Record{Value: make([]byte, 1000)})
	built := b.Build(Uncompressed)
	borrowed, lent := b.BuildNoCopy(Uncompressed)
	b.Reset()
	b.Add(Record{Value: []byte("small")})
	_, lentAgain := b.BuildNoCopy(Uncompressed)
	if _, err := built.Validate(1000); err != nil || !lent || lentAgain || bytes.Equal(built, borrowed) {
		t.Errorf("the built batch gives %v; the large one was lent: %t, and the small one: %t", err, lent, lentAgain)
	}
}
