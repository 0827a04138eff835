package record

import (
	"bytes"
	stdgzip "compress/gzip"
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/golang/snappy"

	"github.com/quire-mq/quire/internal/limits"
)

var codecs = []Codec{Gzip, Snappy, LZ4, Zstd}

// xerial frames blocks as Java does.
func xerial(blocks ...[]byte) []byte {
	framed := []byte(xerialMagic + "\x00\x00\x00\x01\x00\x00\x00\x01")
	for _, block := range blocks {
		block = snappy.Encode(nil, block)
		framed = append(binary.BigEndian.AppendUint32(framed, uint32(len(block))), block...)
	}
	return framed
}

func withCompressed(b Batch, codec Codec, body []byte) Batch {
	b = slices.Concat(b[:HeaderSize], body)
	b.putInt16(atAttributes, int16(codec))
	return resealed(b)
}

func TestOtherEncodersBatchesAreReadAndNeedFormat2(t *testing.T) {
	records := []Record{{Value: bytes.Repeat([]byte("ab"), 100)}, {Offset: 1, Key: []byte("k")}}
	plain := build(Uncompressed, records...)
	body := plain[HeaderSize:]
	var zipped bytes.Buffer
	w := stdgzip.NewWriter(&zipped)
	_, _ = w.Write(body)
	_ = w.Close()
	for _, b := range []Batch{withCompressed(plain, Snappy, xerial(body[:50], body[50:])), withCompressed(plain, Gzip, zipped.Bytes())} {
		if wantRecords(t, b, records); b.Format() != 2 {
			t.Errorf("a batch in %s is of format %d", b.codec(), b.Format())
		}
	}
	if ours := build(Snappy, records...); plain.Format() != 1 || ours.Format() != 1 {
		t.Errorf("the formats of what the release reads are %d and %d", plain.Format(), ours.Format())
	}
}

func TestNoCodecExpandsPastTheLimit(t *testing.T) {
	header, zeros := build(Uncompressed, Record{}), make([]byte, limits.BatchBytes/2+1)
	bombs := []Batch{withCompressed(header, Snappy, xerial(zeros, zeros))}
	for _, codec := range codecs {
		bombs = append(bombs, withCompressed(header, codec, codec.compress(nil, make([]byte, limits.BatchBytes+1))))
	}
	// These are many frames, none of which is too large by itself.
	for _, codec := range []Codec{Gzip, Zstd} {
		bombs = append(bombs, withCompressed(header, codec, bytes.Repeat(codec.compress(nil, zeros), 200)))
	}
	for _, bomb := range bombs {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := bomb.Validate(limits.MessageBytes)
		runtime.ReadMemStats(&after)
		if took := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrTooLarge) || took > 8*limits.BatchBytes {
			t.Errorf("%d bytes of %s took %d bytes, and gave %v", len(bomb), bomb.codec(), took, err)
		}
	}
}

func TestTheLargestMessageFitsInEveryCodec(t *testing.T) {
	for _, codec := range codecs {
		b := build(codec, Record{Value: make([]byte, limits.MessageBytes)})
		if _, err := b.Validate(limits.MessageBytes); err != nil || b.codec() != codec {
			t.Errorf("%s gave a batch in %s, and %v", codec, b.codec(), err)
		}
	}
}

func FuzzDecompress(f *testing.F) {
	text := bytes.Repeat([]byte("quire "), 100)
	f.Add(uint8(Snappy-1), xerial(text, text))
	for i, codec := range codecs {
		f.Add(uint8(i), codec.compress(nil, text))
	}
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		codec := codecs[int(which)%len(codecs)]
		if out, err := codec.decompress(nil, data); len(out) > limits.BatchBytes && !errors.Is(err, errExpandsTooFar) {
			t.Fatalf("%s gave %d bytes, and %v", codec, len(out), err)
		}
		if back, err := codec.decompress(nil, codec.compress(nil, data)); len(data) > 0 && (err != nil || !bytes.Equal(back, data)) {
			t.Fatalf("%s does not give back what it compressed: %v", codec, err)
		}
	})
}
