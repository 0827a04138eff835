package meta

// This file packs a ledger's record into about 50 bytes. The Thrift struct takes 700 in memory and 400 in a frame.
// Ledgers are nearly all of a large cluster's metadata, so they stay packed in memory, in snapshots and on their way to
// a mirror. Snapshots and backups store this form, so to change it takes a new format.
//
// A packed ledger is a series of signed varints, in the order in which pack writes them. A list begins with its length,
// and a bookie is its index in a bookieList.

import (
	"encoding/binary"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A packedLedger never changes.
type packedLedger = []byte

// A bookieList holds the id of every bookie that a packed ledger has named. It only grows.
type bookieList []string

func (ids *bookieList) indexOf(id string) int64 {
	i := slices.Index(*ids, id)
	if i < 0 {
		i, *ids = len(*ids), append(*ids, id)
	}
	return int64(i)
}

func (ids *bookieList) pack(l *metaapi.Ledger) packedLedger {
	packed := make([]byte, 0, 128)
	put := func(numbers ...int64) {
		for _, n := range numbers {
			packed = binary.AppendVarint(packed, n)
		}
	}
	put(l.ID, l.Topic, int64(l.Partition), int64(l.State), int64(l.Quorum), int64(l.Layout), l.OffsetLimit)
	put(bit(l.Roll)|bit(l.Buffered)<<1|bit(l.Rewritten)<<2, int64(len(l.WriteSet)))
	for _, m := range l.WriteSet {
		put(ids.indexOf(m.Bookie), m.Run)
	}
	put(int64(len(l.Copies)))
	for _, c := range l.Copies {
		put(ids.indexOf(c.Bookie), c.Stamp-l.ID, bit(c.Whole))
	}
	put(int64(len(l.Lost)))
	for _, r := range l.Lost {
		put(r.First, r.Limit)
	}
	put(bit(l.Extent != nil))
	if e := l.Extent; e != nil {
		put(e.Length, e.Bytes, e.FirstOffset, e.EndOffset-e.FirstOffset, e.FirstTime, e.LastTime-e.FirstTime, bit(e.Doubtful))
		put(e.MaxTimestamp-e.LastTime, e.Removed, e.RemovedAtEnd)
	}
	return slices.Clone(packed)
}

func bit(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

// unpack returns a new record, or nil for nil.
func (ids *bookieList) unpack(packed packedLedger) *metaapi.Ledger {
	if packed == nil {
		return nil
	}
	l := new(metaapi.Ledger)
	ids.unpackInto(l, packed)
	return l
}

// unpackInto overwrites a record that has not been published, and reuses its memory where it can.
func (ids *bookieList) unpackInto(l *metaapi.Ledger, packed packedLedger) {
	u, old := unpacker{packed, *ids}, *l
	*l = metaapi.Ledger{
		ID: u.number(), Topic: u.number(), Partition: int32(u.number()), State: metaapi.LedgerState(u.number()),
		Quorum: int32(u.number()), Layout: int32(u.number()), OffsetLimit: u.number(),
	}
	flags := u.number()
	l.Roll, l.Buffered, l.Rewritten = flags&1 != 0, flags&2 != 0, flags&4 != 0
	l.WriteSet = listOf(old.WriteSet, u.length(), func() metaapi.Member {
		return metaapi.Member{Bookie: u.bookie(), Run: u.number()}
	})
	l.Copies = listOf(old.Copies, u.length(), func() metaapi.Copy {
		return metaapi.Copy{Bookie: u.bookie(), Stamp: l.ID + u.number(), Whole: u.bit()}
	})
	l.Lost = listOf(old.Lost, u.length(), func() metaapi.Range {
		return metaapi.Range{First: u.number(), Limit: u.number()}
	})
	if u.bit() {
		e := old.Extent
		if e == nil {
			e = new(metaapi.Extent)
		}
		*e = metaapi.Extent{Length: u.number(), Bytes: u.number(), FirstOffset: u.number()}
		e.EndOffset, e.FirstTime = e.FirstOffset+u.number(), u.number()
		e.LastTime, e.Doubtful = e.FirstTime+u.number(), u.bit()
		e.MaxTimestamp, e.Removed, e.RemovedAtEnd = e.LastTime+u.number(), u.number(), u.number()
		l.Extent = e
	}
}

// listOf overwrites a list if that has the right length. Otherwise it makes one, with two allocations.
func listOf[T any](list []*T, length int, next func() T) []*T {
	if length == 0 {
		return nil
	}
	if len(list) != length {
		records := make([]T, length)
		list = make([]*T, length)
		for i := range records {
			list[i] = &records[i]
		}
	}
	for _, record := range list {
		*record = next()
	}
	return list
}

// An unpacker reads the parts of a packed ledger. Damage is for the checksums of files to find, so it only has to come
// to no harm, and gives zeros for what is malformed.
type unpacker struct {
	rest    []byte
	bookies bookieList
}

func (u *unpacker) number() int64 {
	n, size := binary.Varint(u.rest)
	u.rest = u.rest[max(size, 0):]
	return n
}

func (u *unpacker) bit() bool { return u.number() != 0 }

func (u *unpacker) length() int {
	n := u.number()
	return int(min(max(n, 0), int64(len(u.rest))))
}

func (u *unpacker) bookie() string {
	if i := u.number(); 0 <= i && i < int64(len(u.bookies)) {
		return u.bookies[i]
	}
	return ""
}
