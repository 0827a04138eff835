package journal

// A segment file is a header and then groups, end to end. Integers are big-endian, and every checksum is a CRC-32C.
// The header is wrapped as package versioned describes.
//
//	segment  | header (number: 8, nonce: 8) | unused, to 512 | group | group | ...
//	group    | nonce: 8 | size of its records: 4 | synced segment: 8 | synced offset: 4 | checksum: 4 | record... |
//	record   | kind: 1 | size of data: 3 | ledger: 8 | entry: 8 | stamp: 8 | checksum of data: 4 | checksum: 4 | data |
//
// The nonce is drawn at random each time a file becomes a segment, and never leaves the bookie. A scan looks for it to
// find the next group after bad bytes, so neither a user's data nor the old contents of a reused file can pass for a
// group. A scan never searches for records. The checksum of each header is salted with the segment's number and nonce
// and with the header's own offset, so it is valid in one place only.
//
// A group records how far the journal had been synced when it was written, which is how recovery tells damage from a
// torn write. A large group ends with padding up to the next block, so that the next can be written by direct I/O.

import (
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

const (
	segmentHeaderSize = 26
	// firstGroup is the offset of a segment's first group. It leaves the header a sector that is never rewritten.
	firstGroup       = 512
	groupHeaderSize  = 28
	recordHeaderSize = 36
	sumSize          = 4

	// MaxEntry is the size of the largest entry.
	MaxEntry = 1<<24 - 1
	// MaxSegment is the largest segment size. It keeps offsets within 32 bits.
	MaxSegment = 1 << 30
)

var (
	be            = binary.BigEndian
	castagnoli    = crc32.MakeTable(crc32.Castagnoli)
	segmentFormat = versioned.Format{Name: "segment header", Magic: [4]byte{'Q', 'S', 'E', 'G'}, Version: 1}
)

// A segmentID tells a segment from every other, and from the earlier uses of its file.
type segmentID struct {
	Number int64  `json:"number"`
	Nonce  uint64 `json:"mark"`
}

func (id segmentID) bytes() []byte {
	return be.AppendUint64(be.AppendUint64(nil, uint64(id.Number)), id.Nonce)
}

func (id segmentID) header() []byte { return segmentFormat.Wrap(id.bytes()) }

func parseSegmentHeader(header []byte) (segmentID, error) {
	b, err := segmentFormat.Unwrap(header)
	if err != nil {
		return segmentID{}, err
	}
	if len(b) != 16 {
		return segmentID{}, versioned.ErrDamaged
	}
	return segmentID{Number: int64(be.Uint64(b)), Nonce: be.Uint64(b[8:])}, nil
}

// A salt binds checksums to one segment. Its methods take bytes that end with their checksum, and their file offset.
type salt uint32

func (id segmentID) salt() salt { return salt(crc32.Checksum(id.bytes(), castagnoli)) }

func (s salt) checksum(b []byte, at int64) uint32 {
	return crc32.Update(uint32(s)^uint32(at), castagnoli, b[:len(b)-sumSize])
}

func (s salt) putChecksum(b []byte, at int64) { be.PutUint32(b[len(b)-sumSize:], s.checksum(b, at)) }

func (s salt) valid(b []byte, at int64) bool {
	return be.Uint32(b[len(b)-sumSize:]) == s.checksum(b, at)
}

// A position is a place in the journal.
type position struct{ segment, offset int64 }

type groupHeader struct {
	size   int64
	synced position
}

// finishGroup fills in a group's header and the checksums of its records' headers, for writing at an offset of a
// segment. The slice begins with space for the header, followed by what appendRecord has added.
func finishGroup(group []byte, id segmentID, at int64, synced position) {
	salt := id.salt()
	be.PutUint64(group, id.Nonce)
	be.PutUint32(group[8:], uint32(len(group)-groupHeaderSize))
	be.PutUint64(group[12:], uint64(synced.segment))
	be.PutUint32(group[20:], uint32(synced.offset))
	salt.putChecksum(group[:groupHeaderSize], at)
	for i := groupHeaderSize; i < len(group); i += recordSize(group[i:]) {
		salt.putChecksum(group[i:i+recordHeaderSize], at+int64(i))
	}
}

func parseGroupHeader(b []byte, nonce uint64, salt salt, at int64) (groupHeader, bool) {
	if len(b) < groupHeaderSize || be.Uint64(b) != nonce || !salt.valid(b[:groupHeaderSize], at) {
		return groupHeader{}, false
	}
	return groupHeader{
		size:   int64(be.Uint32(b[8:])),
		synced: position{int64(be.Uint64(b[12:])), int64(be.Uint32(b[20:]))},
	}, true
}

type recordKind byte

const (
	// kindEntry holds an entry, and supersedes any earlier record of it.
	kindEntry recordKind = iota + 1
	// kindStamp raises the stamp of a ledger's copy, as an entry's record also does.
	kindStamp
	// kindTombstone deletes a ledger. Its stamp is the tombstone's.
	kindTombstone
	// kindLoss says that an interval of entries is unreadable.
	kindLoss
	// kindIgnore says that damage to an interval of entries is not to be reported.
	kindIgnore
	// kindPadding only fills space.
	kindPadding
)

type record struct {
	kind                 recordKind
	ledger, entry, stamp int64
}

// intervalRecord returns a record of kindLoss or kindIgnore. These keep the interval's limit in place of a stamp.
func intervalRecord(kind recordKind, ledger int64, entries interval) record {
	return record{kind: kind, ledger: ledger, entry: entries.first, stamp: entries.limit}
}

func (r record) interval() interval { return interval{r.entry, r.stamp} }

// supersedes returns the entries whose earlier records this one makes garbage.
func (r record) supersedes() interval {
	switch r.kind {
	case kindEntry:
		return only(r.entry)
	case kindLoss:
		return r.interval()
	case kindTombstone:
		return interval{0, math.MaxInt64}
	}
	return interval{}
}

// appendRecord adds a record to a group. It leaves the header's checksum to finishGroup, which knows the offset.
func appendRecord(group []byte, r record, data []byte) []byte {
	group = be.AppendUint32(group, uint32(r.kind)<<24|uint32(len(data)))
	group = be.AppendUint64(group, uint64(r.ledger))
	group = be.AppendUint64(group, uint64(r.entry))
	group = be.AppendUint64(group, uint64(r.stamp))
	group = be.AppendUint32(group, crc32.Checksum(data, castagnoli))
	group = be.AppendUint32(group, 0)
	return append(group, data...)
}

// paddingSize returns how much padding a group of some size needs at an offset.
func paddingSize(at, size int64) int64 {
	if size < largeGroup {
		return 0
	}
	return recordHeaderSize + -(at+size+recordHeaderSize)&(disk.Block-1)
}

func appendPadding(group []byte, size int64) []byte {
	if size == 0 {
		return group
	}
	return appendRecord(group, record{kind: kindPadding}, make([]byte, size-recordHeaderSize))
}

// parseRecord decodes the record header at the start of b, if its checksum is valid for that offset.
func parseRecord(b []byte, salt salt, at int64) (record, bool) {
	if len(b) < recordHeaderSize || b[0] == 0 || !salt.valid(b[:recordHeaderSize], at) {
		return record{}, false
	}
	return decodeRecord(b), true
}

// The functions below take bytes that begin with a record header which is known to be good.

func decodeRecord(b []byte) record {
	return record{recordKind(b[0]), int64(be.Uint64(b[4:])), int64(be.Uint64(b[12:])), int64(be.Uint64(b[20:]))}
}

// recordSize includes the header.
func recordSize(b []byte) int { return recordHeaderSize + int(be.Uint32(b)&MaxEntry) }

func storedDataSum(b []byte) uint32 { return be.Uint32(b[28:]) }

// recordData returns the record's data, and whether that is complete and matches its checksum.
func recordData(b []byte) ([]byte, bool) {
	size := recordSize(b)
	if size > len(b) {
		return nil, false
	}
	data := b[recordHeaderSize:size:size]
	return data, crc32.Checksum(data, castagnoli) == storedDataSum(b)
}
