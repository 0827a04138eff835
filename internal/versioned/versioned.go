// Package versioned wraps stored bytes with their kind, a format version and a checksum. Damaged data and data from a
// newer release are thus told apart, and neither is misread. Integers are big-endian:
//
//	| magic: 4 | version: 2 | payload | CRC-32C of all before: 4 |
package versioned

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"slices"
)

// The errors of Unwrap match one of these.
var (
	ErrDamaged = errors.New("is damaged")
	ErrNewer   = errors.New("was written by a newer release of Quire")
)

const (
	headerSize = 6
	sumSize    = 4
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A Format is one kind of wrapped data, at the version that this build writes.
type Format struct {
	// Name is what errors call the data.
	Name    string
	Magic   [4]byte
	Version uint16
}

// At returns the Format at the cluster's version, for data that nodes of an older release must be able to read.
func (f Format) At(format int32) Format {
	f.Version = uint16(format)
	return f
}

// Wrap returns a copy of the payload, which may be given in parts, with its header and checksum.
func (f Format) Wrap(payload ...[]byte) []byte {
	data := slices.Concat(slices.Concat([][]byte{f.header()}, payload, [][]byte{make([]byte, sumSize)})...)
	data = data[:len(data)-sumSize]
	return binary.BigEndian.AppendUint32(data, crc32.Checksum(data, castagnoli))
}

// WrapEach is Wrap for a payload that is made a part at a time. It yields the header, the parts and the checksum, and
// stops after an error.
func (f Format) WrapEach(payload iter.Seq2[[]byte, error]) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		sum := crc32.Checksum(f.header(), castagnoli)
		if !yield(f.header(), nil) {
			return
		}
		for part, err := range payload {
			sum = crc32.Update(sum, castagnoli, part)
			if !yield(part, err) || err != nil {
				return
			}
		}
		yield(binary.BigEndian.AppendUint32(nil, sum), nil)
	}
}

func (f Format) header() []byte { return binary.BigEndian.AppendUint16(f.Magic[:], f.Version) }

// Unwrap checks what Wrap made and returns the payload, which points into it.
func (f Format) Unwrap(data []byte) ([]byte, error) {
	end := len(data) - sumSize
	if end < headerSize || [4]byte(data) != f.Magic ||
		binary.BigEndian.Uint32(data[end:]) != crc32.Checksum(data[:end], castagnoli) {
		return nil, fmt.Errorf("%s %w", f.Name, ErrDamaged)
	}
	if version := binary.BigEndian.Uint16(data[len(f.Magic):]); version > f.Version {
		return nil, fmt.Errorf("%s %w: it has format %d, and this release reads up to %d",
			f.Name, ErrNewer, version, f.Version)
	}
	return data[headerSize:end], nil
}
