// Package entry defines what a broker stores in a ledger: an envelope around a
// record batch or a snapshot of producer state.
//
//	 0  CRC-32C of all that follows   4
//	 4  format version                1
//	 5  kind                          1
//	 6  count of messages             4
//	10  first offset                  8
//	18  append time, Unix ms          8
//	26  ledger's first offset         8
//	34  ledger's first message's time 8
//	42  ledger's bytes, this included 8
//	50  ledger's latest snapshot      8
//	58  payload
//
// Integers are big-endian. Offsets and times never go back along a ledger, so
// it can be searched by either. The last four fields sum the ledger up, so its
// last entry is all that a new owner needs to close it and find its producers.
package entry

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/quire-mq/quire/internal/record"
)

const (
	version    = 1
	headerSize = 58
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errDamaged = errors.New("entry fails its checksum")
)

// Kind says what an entry's payload is.
type Kind uint8

const (
	// Batch is one record batch, with its base offset.
	Batch Kind = 1
	// Snapshot is the state of the producers after all earlier entries.
	Snapshot Kind = 2
)

// A Header is an entry's envelope.
type Header struct {
	Kind Kind
	// Count is zero for a snapshot, whose Offset is that of the next message.
	Count  int32
	Offset int64
	Time   int64

	LedgerOffset int64
	LedgerTime   int64
	LedgerBytes  int64
	// LastSnapshot is the id of the latest snapshot, which may be this entry.
	LastSnapshot int64
}

// End returns the offset after the entry's messages.
func (h Header) End() int64 { return h.Offset + int64(h.Count) }

// An Entry is a header and a payload, in one piece.
type Entry []byte

// New copies a payload into an entry that has yet to be stamped.
func New(payload []byte) Entry {
	var header [headerSize]byte
	// Unlike Concat, Join does not clear the memory that it is about to fill.
	return bytes.Join([][]byte{header[:], payload}, nil)
}

// Payload returns the entry's payload, in place.
func (e Entry) Payload() []byte { return e[headerSize:] }

// Stamp writes the header, and a batch's base offset.
func (e Entry) Stamp(h Header) {
	if h.Kind == Batch {
		record.Batch(e.Payload()).SetBaseOffset(h.Offset)
	}
	e[4], e[5] = version, byte(h.Kind)
	b := binary.BigEndian.AppendUint32(e[:6], uint32(h.Count))
	for _, field := range [...]int64{h.Offset, h.Time, h.LedgerOffset, h.LedgerTime, h.LedgerBytes, h.LastSnapshot} {
		b = binary.BigEndian.AppendUint64(b, uint64(field))
	}
	binary.BigEndian.PutUint32(e, crc32.Checksum(e[4:], castagnoli))
}

// Open checks the entry and returns its header.
func (e Entry) Open() (Header, error) {
	if len(e) < headerSize || binary.BigEndian.Uint32(e) != crc32.Checksum(e[4:], castagnoli) {
		return Header{}, errDamaged
	}
	kind := Kind(e[5])
	if e[4] != version || kind != Batch && kind != Snapshot {
		return Header{}, fmt.Errorf("entry of format %d and kind %d was written by a newer release of Quire; this one reads format %d",
			e[4], kind, version)
	}
	field := func(at int) int64 { return int64(binary.BigEndian.Uint64(e[at:])) }
	return Header{
		Kind:         kind,
		Count:        int32(binary.BigEndian.Uint32(e[6:])),
		Offset:       field(10),
		Time:         field(18),
		LedgerOffset: field(26),
		LedgerTime:   field(34),
		LedgerBytes:  field(42),
		LastSnapshot: field(50),
	}, nil
}
