package record

// This file compresses and decompresses a batch's records, in each of Kafka's codecs. No codec may produce more than
// limits.BatchBytes, whatever its input claims.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/golang/snappy"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/quire-mq/quire/internal/limits"
)

// A Codec is a way to compress a batch's records. The values are Kafka's.
type Codec uint16

// The codecs.
const (
	Uncompressed Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

func (c Codec) String() string {
	return [...]string{"uncompressed", "gzip", "snappy", "lz4", "zstd"}[c]
}

// errExpandsTooFar is a codec's error for records that are over the limit.
var errExpandsTooFar = errors.New("the records expand too far")

// compress appends the compressed form of data to out.
func (c Codec) compress(out, data []byte) []byte {
	switch c {
	case Gzip:
		return compressStream(&gzipWriters, out, data)
	case LZ4:
		return compressStream(&lz4Writers, out, data)
	case Zstd:
		return zstdEncoder().EncodeAll(data, out)
	default:
		out = slices.Grow(out, snappy.MaxEncodedLen(len(data)))
		return out[:len(out)+len(snappy.Encode(out[len(out):cap(out)], data))]
	}
}

// decompress appends the decompressed form of data to out, which must be empty.
func (c Codec) decompress(out, data []byte) ([]byte, error) {
	switch c {
	case Gzip:
		r := gzipReaders.Get().(*gzip.Reader)
		defer gzipReaders.Put(r)
		if err := r.Reset(bytes.NewReader(data)); err != nil {
			return out, err
		}
		return readBounded(out, r)
	case LZ4:
		r := lz4Readers.Get().(*lz4.Reader)
		defer lz4Readers.Put(r)
		r.Reset(bytes.NewReader(data))
		return readBounded(out, r)
	case Zstd:
		out, err := zstdDecoder().DecodeAll(data, out)
		if errors.Is(err, zstd.ErrDecoderSizeExceeded) || errors.Is(err, zstd.ErrWindowSizeExceeded) {
			err = errExpandsTooFar
		}
		return out, err
	default:
		return decompressSnappy(out, data)
	}
}

// The libraries' encoders and decoders have large tables, so they are reused. Their options here are all valid.
var (
	gzipWriters = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}
	gzipReaders = sync.Pool{New: func() any { return new(gzip.Reader) }}
	lz4Writers  = sync.Pool{New: func() any {
		w := lz4.NewWriter(nil)
		_ = w.Apply(lz4.BlockSizeOption(lz4.Block64Kb), lz4.ChecksumOption(false))
		return w
	}}
	lz4Readers  = sync.Pool{New: func() any { return lz4.NewReader(nil) }}
	zstdEncoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithWindowSize(1<<20), zstd.WithEncoderCRC(false))
		return e
	})
	zstdDecoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(limits.BatchBytes))
		return d
	})
)

type streamWriter interface {
	io.WriteCloser
	Reset(io.Writer)
}

func compressStream(writers *sync.Pool, out, data []byte) []byte {
	w, buf := writers.Get().(streamWriter), bytes.NewBuffer(out)
	defer writers.Put(w)
	w.Reset(buf)
	// A buffer takes any bytes.
	_, _ = w.Write(data)
	_ = w.Close()
	return buf.Bytes()
}

func readBounded(out []byte, r io.Reader) ([]byte, error) {
	buf := bytes.NewBuffer(out)
	n, err := buf.ReadFrom(io.LimitReader(r, limits.BatchBytes+1))
	if n > limits.BatchBytes {
		err = errExpandsTooFar
	}
	return buf.Bytes(), err
}

// Java frames snappy in xerial's way: this magic, two version numbers, and then blocks that each follow their length.
// Other clients, and Quire's, write one raw block.
const (
	xerialMagic      = "\x82SNAPPY\x00"
	xerialHeaderSize = 16
	// maxSnappyExpansion bounds how far snappy expands: its densest element turns 3 bytes into 64.
	maxSnappyExpansion = 22
)

func isXerial(data []byte) bool {
	return len(data) >= xerialHeaderSize && string(data[:len(xerialMagic)]) == xerialMagic
}

func decompressSnappy(out, data []byte) (_ []byte, err error) {
	if !isXerial(data) {
		return appendSnappyBlock(out, data)
	}
	for rest := data[xerialHeaderSize:]; len(rest) > 0 && err == nil; {
		if len(rest) < 4 || int64(binary.BigEndian.Uint32(rest)) > int64(len(rest)-4) {
			return out, io.ErrUnexpectedEOF
		}
		end := 4 + binary.BigEndian.Uint32(rest)
		out, err = appendSnappyBlock(out, rest[4:end])
		rest = rest[end:]
	}
	return out, err
}

func appendSnappyBlock(out, block []byte) ([]byte, error) {
	size, err := snappy.DecodedLen(block)
	switch {
	case err != nil:
		return out, err
	case size > limits.BatchBytes-len(out):
		return out, errExpandsTooFar
	case size > maxSnappyExpansion*len(block):
		return out, snappy.ErrCorrupt
	}
	out = slices.Grow(out, size)
	_, err = snappy.Decode(out[len(out):len(out)+size], block)
	return out[:len(out)+size], err
}
