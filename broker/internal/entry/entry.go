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
//	42  ledger's size with this entry 8
//	50  ledger's latest snapshot      8
//	58  payload
//
// That is version 1. If the cluster's format allows it, an entry has version 2, with one more field:
//
//	58  ledger's greatest timestamp   8
//	66  payload
//
// A ledger's first entry then has the top bit of its kind set, and the ledger's Origin before the payload:
//
//	66  topic                         8
//	74  partition                     4
//	78  previous ledger               8
//	86  previous ledger's length      8
//	94  payload
//
// A transaction's batch or marker has the next bit of its kind set, and the transaction's number before the payload:
//
//	66  transaction                   8
//	74  payload
//
// A rewritten ledger has neither an origin nor snapshots. Its entries count the offsets that compaction has removed
// from it so far, in place of the latest snapshot. Each batch's entry begins where the one before it ends, and so also
// spans the offsets that were removed before the batch.
//
// Integers are big-endian. Offsets and times never go back along a ledger, so it can be searched by either. The fields
// from byte 26 to 65 describe the whole ledger so far, so its last entry is all that a new owner needs to close it and
// find its producers.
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
	latestVersion = 2
	// headerSize is that of version 1.
	headerSize    = 58
	timestampSize = 8
	originSize    = 28
	hasOrigin     = 0x80

	transactionSize = 8
	hasTransaction  = 0x40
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
	// Kept is what a rewrite has kept of a batch. Its records have the offsets that they had.
	Kept Kind = 3
	// Lost has no payload. In a rewritten ledger, it stands for entries that its inputs had lost.
	Lost Kind = 4
	// Seal ends a rewritten ledger, and has the ledger's record. It is read only after a restore.
	Seal Kind = 5
)

// A Header is an entry's envelope.
type Header struct {
	Kind Kind
	// Count is how many offsets the entry spans. It is zero for a snapshot, whose Offset is that of the next message.
	Count  int32
	Offset int64
	Time   int64

	// These are the ledger's first offset, its first message's time, and its size up to the end of this entry.
	LedgerOffset, LedgerTime, LedgerBytes int64
	// LastSnapshot is the id of the latest snapshot, which may be this entry.
	LastSnapshot int64
	// Removed is set instead in a rewritten ledger.
	Removed int64
	// MaxTimestamp is the greatest of the messages' own timestamps in the ledger so far, and at least 1. Version 1 has
	// none, and gives Time in its place.
	MaxTimestamp int64
}

// HasBatch reports whether the entry's payload is a record batch.
func (h Header) HasBatch() bool { return h.Kind == Batch || h.Kind == Kept }

// IsRewritten reports whether the entry is of a rewritten ledger.
func (h Header) IsRewritten() bool { return h.Kind >= Kept }

// End returns the offset after the entry's messages.
func (h Header) End() int64 { return h.Offset + int64(h.Count) }

// An Entry is a header and a payload, in one piece.
type Entry []byte

// New copies a payload into an entry for a cluster of a format. The header is blank until SetHeader is called.
func New(format int32, payload []byte) Entry {
	var header [headerSize + timestampSize]byte
	header[4] = byte(min(format, latestVersion))
	// Unlike Concat, Join does not clear the memory that it is about to fill.
	return bytes.Join([][]byte{header[:Entry(header[:]).payloadStart()], payload}, nil)
}

// Payload returns the entry's payload, in place.
func (e Entry) Payload() []byte { return e[e.payloadStart():] }

func (e Entry) payloadStart() int {
	switch {
	case e[4] < latestVersion:
		return headerSize
	case e[5]&hasOrigin != 0:
		return headerSize + timestampSize + originSize
	case e[5]&hasTransaction != 0:
		return headerSize + timestampSize + transactionSize
	}
	return headerSize + timestampSize
}

// NewInTransaction is New for a batch or marker of the transaction that has a number, from format 2 on.
func NewInTransaction(number int64, payload []byte) Entry {
	var header [headerSize + timestampSize + transactionSize]byte
	header[4], header[5] = latestVersion, hasTransaction
	binary.BigEndian.PutUint64(header[headerSize+timestampSize:], uint64(number))
	return bytes.Join([][]byte{header[:], payload}, nil)
}

// Transaction returns the number of the entry's transaction, or 0 for none. The entry must have passed Decode.
func (e Entry) Transaction() int64 {
	if e[5]&hasTransaction == 0 {
		return 0
	}
	return e.field(headerSize + timestampSize)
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

// NewFirst is New for the snapshot that begins a ledger, from format 2 on.
func NewFirst(o Origin, snapshot []byte) Entry {
	e := make(Entry, headerSize+timestampSize, headerSize+timestampSize+originSize+len(snapshot))
	e[4], e[5] = latestVersion, hasOrigin
	e = binary.BigEndian.AppendUint64(e, uint64(o.Topic))
	e = binary.BigEndian.AppendUint32(e, uint32(o.Partition))
	e = binary.BigEndian.AppendUint64(e, uint64(o.Previous))
	e = binary.BigEndian.AppendUint64(e, uint64(o.PreviousLength))
	return append(e, snapshot...)
}

// Origin returns the entry's origin, if it has one. The entry must have passed Decode.
func (e Entry) Origin() (Origin, bool) {
	if e[5]&hasOrigin == 0 {
		return Origin{}, false
	}
	return Origin{
		Topic:          e.field(66),
		Partition:      int32(binary.BigEndian.Uint32(e[74:])),
		Previous:       e.field(78),
		PreviousLength: e.field(86),
	}, true
}

func (e Entry) field(at int) int64 { return int64(binary.BigEndian.Uint64(e[at:])) }

// SetHeader writes the header and the checksum. For a batch, it also sets the base offset in the payload.
func (e Entry) SetHeader(h Header) {
	if h.Kind == Batch {
		record.Batch(e.Payload()).SetBaseOffset(h.Offset)
	}
	e[5] = e[5]&(hasOrigin|hasTransaction) | byte(h.Kind)
	b := binary.BigEndian.AppendUint32(e[:6], uint32(h.Count))
	snapshotOrRemoved := h.LastSnapshot + h.Removed
	for _, field := range [...]int64{h.Offset, h.Time, h.LedgerOffset, h.LedgerTime, h.LedgerBytes, snapshotOrRemoved} {
		b = binary.BigEndian.AppendUint64(b, uint64(field))
	}
	if e[4] == latestVersion {
		binary.BigEndian.PutUint64(e[headerSize:], uint64(h.MaxTimestamp))
	}
	binary.BigEndian.PutUint32(e, crc32.Checksum(e[4:], castagnoli))
}

// Decode verifies the entry's checksum and version, and returns its header.
func (e Entry) Decode() (Header, error) {
	if len(e) < headerSize || len(e) < e.payloadStart() ||
		binary.BigEndian.Uint32(e) != crc32.Checksum(e[4:], castagnoli) {
		return Header{}, errDamaged
	}
	kind, maxTimestamp := Kind(e[5]), e.field(18)
	if e[4] == latestVersion {
		kind, maxTimestamp = kind&^(hasOrigin|hasTransaction), e.field(headerSize)
	}
	if e[4] < 1 || e[4] > latestVersion || kind < Batch || kind > Seal {
		return Header{}, fmt.Errorf(
			"entry of format %d and kind %d was written by a newer release of Quire; this one reads up to %d",
			e[4], kind, latestVersion)
	}
	h := Header{
		Kind:         kind,
		Count:        int32(binary.BigEndian.Uint32(e[6:])),
		Offset:       e.field(10),
		Time:         e.field(18),
		LedgerOffset: e.field(26),
		LedgerTime:   e.field(34),
		LedgerBytes:  e.field(42),
		MaxTimestamp: maxTimestamp,
	}
	if h.IsRewritten() {
		h.Removed = e.field(50)
	} else {
		h.LastSnapshot = e.field(50)
	}
	return h, nil
}
