package journal

// A segment file is a header and then groups, end to end. Integers are
// big-endian, and every checksum is a CRC-32C.
//
//	segment  | sealed number: 8, mark: 8 | unused, to 512 | group | group | ...
//
//	group    | mark: 8 | size of its records: 4 | synced segment: 8 |
//	         | synced offset: 4 | checksum: 4 | record | record | ...
//
//	record   | kind: 1 | size of its data: 3 | ledger: 8 | entry: 8 | stamp: 8 |
//	         | checksum of its data: 4 | checksum: 4 | data |
//
// The mark is drawn at random each time a file becomes a segment, and never
// leaves the bookie. A search past bad bytes looks for it, so neither a user's
// data nor what a reused file held before can pass for a group. Records are
// never searched for. The checksum of each header is salted with the segment's
// number and mark and the header's own offset, so it holds in one place only.
//
// A large group ends with a record of padding, up to the next block, so that
// the one after it can be written straight to the disk.
//
// A group says how far the journal had been synced when it was written, which
// is what tells damage from a write that was never finished.

import (
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

const (
	segmentHeaderSize = 26
	// firstGroup leaves the segment's header a sector that is never rewritten.
	firstGroup       = 512
	groupHeaderSize  = 28
	recordHeaderSize = 36
	sumSize          = 4

	// MaxEntry is the size of the largest entry.
	MaxEntry = 1<<24 - 1
	// MaxSegment keeps offsets within 32 bits.
	MaxSegment = 1 << 30
)

var (
	be            = binary.BigEndian
	castagnoli    = crc32.MakeTable(crc32.Castagnoli)
	segmentFormat = versioned.Format{Name: "segment header", Magic: [4]byte{'Q', 'S', 'E', 'G'}, Version: 1}
)

// A label tells a segment from every other, and from its file's earlier uses.
type label struct {
	Number int64  `json:"number"`
	Mark   uint64 `json:"mark"`
}

func (l label) bytes() []byte {
	return be.AppendUint64(be.AppendUint64(nil, uint64(l.Number)), l.Mark)
}

func (l label) header() []byte { return segmentFormat.Wrap(l.bytes()) }

func parseSegmentHeader(header []byte) (label, error) {
	b, err := segmentFormat.Unwrap(header)
	if err != nil {
		return label{}, err
	}
	if len(b) != 16 {
		return label{}, versioned.ErrDamaged
	}
	return label{Number: int64(be.Uint64(b)), Mark: be.Uint64(b[8:])}, nil
}

// A salt binds checksums to one segment.
type salt uint32

func (l label) salt() salt { return salt(crc32.Checksum(l.bytes(), castagnoli)) }

func (s salt) sum(b []byte, at int64) uint32 {
	return crc32.Update(uint32(s)^uint32(at), castagnoli, b[:len(b)-sumSize])
}

// sign fills in the checksum that ends b, which is to be written at an offset.
func (s salt) sign(b []byte, at int64) { be.PutUint32(b[len(b)-sumSize:], s.sum(b, at)) }

func (s salt) signed(b []byte, at int64) bool { return be.Uint32(b[len(b)-sumSize:]) == s.sum(b, at) }

// A position is a place in the journal.
type position struct{ segment, offset int64 }

type groupHeader struct {
	size   int64
	synced position
}

// signGroup readies a group to be written at an offset of a segment. The group
// is room for its header, followed by what appendRecord has added.
func signGroup(group []byte, l label, at int64, synced position) {
	salt := l.salt()
	be.PutUint64(group, l.Mark)
	be.PutUint32(group[8:], uint32(len(group)-groupHeaderSize))
	be.PutUint64(group[12:], uint64(synced.segment))
	be.PutUint32(group[20:], uint32(synced.offset))
	salt.sign(group[:groupHeaderSize], at)
	for i := groupHeaderSize; i < len(group); i += recordSize(group[i:]) {
		salt.sign(group[i:i+recordHeaderSize], at+int64(i))
	}
}

func parseGroupHeader(b []byte, mark uint64, salt salt, at int64) (groupHeader, bool) {
	if len(b) < groupHeaderSize || be.Uint64(b) != mark || !salt.signed(b[:groupHeaderSize], at) {
		return groupHeader{}, false
	}
	return groupHeader{
		size:   int64(be.Uint32(b[8:])),
		synced: position{int64(be.Uint64(b[12:])), int64(be.Uint32(b[20:]))},
	}, true
}

type kind byte

const (
	// kindEntry holds an entry, and supersedes any earlier record of it.
	kindEntry kind = iota + 1
	// kindStamp raises the stamp of a ledger's copy, as an entry's record does.
	kindStamp
	// kindDrop deletes a ledger. Its stamp is the tombstone's.
	kindDrop
	// kindLoss says that entries are unreadable: those from its entry up to, not
	// including, the one in the place of its stamp.
	kindLoss
	// kindExcuse says that damage to entries, given as for a loss, does not matter.
	kindExcuse
	// kindPadding says nothing.
	kindPadding
)

type record struct {
	kind                 kind
	ledger, entry, stamp int64
}

func lossRecord(ledger int64, lost interval) record {
	return record{kind: kindLoss, ledger: ledger, entry: lost.first, stamp: lost.limit}
}

func excuseRecord(ledger int64, excused interval) record {
	return record{kind: kindExcuse, ledger: ledger, entry: excused.first, stamp: excused.limit}
}

// displaces returns the entries whose earlier records stop counting at this one.
func (r record) displaces() interval {
	switch r.kind {
	case kindEntry:
		return only(r.entry)
	case kindLoss:
		return interval{r.entry, r.stamp}
	case kindDrop:
		return interval{0, math.MaxInt64}
	}
	return interval{}
}

// appendRecord leaves the header's checksum to signGroup, since nobody knows yet
// where the record will lie.
func appendRecord(group []byte, r record, data []byte) []byte {
	group = be.AppendUint32(group, uint32(r.kind)<<24|uint32(len(data)))
	group = be.AppendUint64(group, uint64(r.ledger))
	group = be.AppendUint64(group, uint64(r.entry))
	group = be.AppendUint64(group, uint64(r.stamp))
	group = be.AppendUint32(group, crc32.Checksum(data, castagnoli))
	group = be.AppendUint32(group, 0)
	return append(group, data...)
}

// padding returns how many bytes a group of some size, at an offset, is to be padded by.
func padding(at, size int64) int64 {
	if size < largeGroup {
		return 0
	}
	return recordHeaderSize + -(at+size+recordHeaderSize)&(disk.Block-1)
}

// pad appends a record of so many bytes, if any.
func pad(group []byte, bytes int64) []byte {
	if bytes == 0 {
		return group
	}
	return appendRecord(group, record{kind: kindPadding}, make([]byte, bytes-recordHeaderSize))
}

// recordSize returns the size, with its header, of the record that b begins.
func recordSize(b []byte) int { return recordHeaderSize + int(be.Uint32(b)&MaxEntry) }

// recordAt decodes a header that is known to be good.
func recordAt(b []byte) record {
	return record{kind(b[0]), int64(be.Uint64(b[4:])), int64(be.Uint64(b[12:])), int64(be.Uint64(b[20:]))}
}

// parseRecord decodes the header that b begins, if it belongs at that offset.
func parseRecord(b []byte, salt salt, at int64) (record, bool) {
	if len(b) < recordHeaderSize || b[0] == 0 || !salt.signed(b[:recordHeaderSize], at) {
		return record{}, false
	}
	return recordAt(b), true
}

// recordData returns the data that follows a good header, if that is good too.
func recordData(b []byte) ([]byte, bool) {
	size := recordSize(b)
	if size > len(b) {
		return nil, false
	}
	data := b[recordHeaderSize:size:size]
	return data, crc32.Checksum(data, castagnoli) == be.Uint32(b[28:])
}
