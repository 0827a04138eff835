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
// That is version 1. A ledger's first entry is a snapshot of version 2, once the
// cluster's format allows, which has the ledger's origin before its payload:
//
//	58  topic                         8
//	66  partition                     4
//	70  previous ledger               8
//	78  previous ledger's length      8
//	86  payload
//
// Integers are big-endian. Offsets and times never go back along a ledger, so it can be searched by either. The four
// fields from byte 26 to 57 describe the whole ledger so far, so its last entry is all that a new owner needs to close
// it and find its producers.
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
	plainVersion  = 1
	originVersion = 2
	headerSize    = 58
	originSize    = 28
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

	// These are the ledger's first offset, its first message's time, and its size up to the end of this entry.
	LedgerOffset, LedgerTime, LedgerBytes int64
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
func (e Entry) Payload() []byte { return e[e.payloadStart():] }

func (e Entry) payloadStart() int {
	if e[4] == originVersion {
		return headerSize + originSize
	}
	return headerSize
}

// An Origin says which partition a ledger belongs to and which ledger it follows. It is read after a restore, when the
// metadata may know neither.
type Origin struct {
	Topic     int64
	Partition int32
	// Previous is the last earlier ledger whose messages were still retained, or 0.
	// PreviousLength is how many entries it takes to hold them.
	Previous, PreviousLength int64
}

// NewFirst is New for the snapshot that begins a ledger.
func NewFirst(o Origin, snapshot []byte) Entry {
	e := make(Entry, headerSize, headerSize+originSize+len(snapshot))
	e[4] = originVersion
	e = binary.BigEndian.AppendUint64(e, uint64(o.Topic))
	e = binary.BigEndian.AppendUint32(e, uint32(o.Partition))
	e = binary.BigEndian.AppendUint64(e, uint64(o.Previous))
	e = binary.BigEndian.AppendUint64(e, uint64(o.PreviousLength))
	return append(e, snapshot...)
}

// Origin returns the entry's origin, if it has one. The entry must have passed Decode.
func (e Entry) Origin() (Origin, bool) {
	if e[4] != originVersion {
		return Origin{}, false
	}
	return Origin{
		Topic:          e.field(58),
		Partition:      int32(binary.BigEndian.Uint32(e[66:])),
		Previous:       e.field(70),
		PreviousLength: e.field(78),
	}, true
}

func (e Entry) field(at int) int64 { return int64(binary.BigEndian.Uint64(e[at:])) }

// Stamp writes the header, and a batch's base offset.
func (e Entry) Stamp(h Header) {
	if h.Kind == Batch {
		record.Batch(e.Payload()).SetBaseOffset(h.Offset)
	}
	e[4] = max(e[4], plainVersion)
	e[5] = byte(h.Kind)
	b := binary.BigEndian.AppendUint32(e[:6], uint32(h.Count))
	for _, field := range [...]int64{h.Offset, h.Time, h.LedgerOffset, h.LedgerTime, h.LedgerBytes, h.LastSnapshot} {
		b = binary.BigEndian.AppendUint64(b, uint64(field))
	}
	binary.BigEndian.PutUint32(e, crc32.Checksum(e[4:], castagnoli))
}

// Decode verifies the entry's checksum and version, and returns its header.
func (e Entry) Decode() (Header, error) {
	if len(e) < headerSize || len(e) < e.payloadStart() ||
		binary.BigEndian.Uint32(e) != crc32.Checksum(e[4:], castagnoli) {
		return Header{}, errDamaged
	}
	kind := Kind(e[5])
	if e[4] != plainVersion && e[4] != originVersion || kind != Batch && kind != Snapshot {
		return Header{}, fmt.Errorf(
			"entry of format %d and kind %d was written by a newer release of Quire; this one reads up to %d",
			e[4], kind, originVersion)
	}
	return Header{
		Kind:         kind,
		Count:        int32(binary.BigEndian.Uint32(e[6:])),
		Offset:       e.field(10),
		Time:         e.field(18),
		LedgerOffset: e.field(26),
		LedgerTime:   e.field(34),
		LedgerBytes:  e.field(42),
		LastSnapshot: e.field(50),
	}, nil
}
