package journal

// An index says where each entry lies in one segment. It is in memory while the segment is being written, and then in
// a file that is searched in place. The header is wrapped as package versioned describes.
//
//	index  | header (nonce: 8, count of rows: 4) | row... | slot... |
//	row    | ledger: 8 | first entry: 8 | entries: 4 | size of their records: 4 | offset of slots: 4 | checksum: 4 |
//	slot   | offset of the record: 4 | its size: 4 | checksum: 4 |
//
// Rows are in order of ledger, and then in the order they were written. The checksums are salted like the segment's
// own, so a bad index is never taken for bad data: it is rebuilt from the segment.

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sort"

	"github.com/quire-mq/quire/internal/versioned"
)

const (
	indexHeaderSize = 22
	rowSize         = 32
	slotSize        = 12
	// rowsAtOnce is how many rows a walk through an index file reads together.
	rowsAtOnce = 128
)

var (
	indexFormat = versioned.Format{Name: "index", Magic: [4]byte{'Q', 'I', 'D', 'X'}, Version: 1}
	errBadIndex = errors.New("an index is damaged")
)

// A slot is the place of a record in its segment, including its header.
type slot struct{ offset, size uint32 }

func (s slot) end() int64 { return int64(s.offset) + int64(s.size) }

// A row is consecutive entries of one ledger.
type row struct {
	ledger int64
	interval
	// size is the total size of their records.
	size int64
	// slots is set if the index is in memory. Otherwise slotsAt is the offset of the slots in its file.
	slots   []slot
	slotsAt int64
}

type index interface {
	// rowsOf returns a ledger's rows in the order they were written.
	rowsOf(ledger int64) ([]row, error)
	// slotsOf returns the slots of some of a row's entries.
	slotsOf(r row, entries interval) ([]slot, error)
	// walk visits the rows in order, until visit fails.
	walk(visit func(row) error) error
}

// sizeOfEntries returns the size of the records of some of a row's entries.
func sizeOfEntries(x index, r row, entries interval) (size int64, err error) {
	if entries == r.interval {
		return r.size, nil
	}
	slots, err := x.slotsOf(r, entries)
	for _, s := range slots {
		size += int64(s.size)
	}
	return size, err
}

// A memoryIndex has the rows of each ledger. Slots are only ever appended, so those that it has returned stay valid.
type memoryIndex map[int64][]row

func (m memoryIndex) apply(r record, s slot) {
	switch r.kind {
	case kindEntry:
		rows := m[r.ledger]
		if len(rows) == 0 || rows[len(rows)-1].limit != r.entry {
			rows = append(rows, row{ledger: r.ledger, interval: interval{r.entry, r.entry}})
			m[r.ledger] = rows
		}
		last := &rows[len(rows)-1]
		last.limit = r.entry + 1
		last.size += int64(s.size)
		last.slots = append(last.slots, s)
	case kindTombstone:
		// If the ledger is copied back, its old rows would mislead a search.
		delete(m, r.ledger)
	}
}

func (m memoryIndex) rowsOf(ledger int64) ([]row, error) { return m[ledger], nil }

func (m memoryIndex) slotsOf(r row, entries interval) ([]slot, error) {
	return r.slots[entries.first-r.first : entries.limit-r.first], nil
}

func (m memoryIndex) walk(visit func(row) error) error { return visitAll(m.rows(), visit) }

func visitAll(rows []row, visit func(row) error) error {
	for _, r := range rows {
		if err := visit(r); err != nil {
			return err
		}
	}
	return nil
}

func (m memoryIndex) rows() (rows []row) {
	for _, ledger := range slices.Sorted(maps.Keys(m)) {
		rows = append(rows, m[ledger]...)
	}
	return rows
}

func (m memoryIndex) encode(id segmentID) []byte {
	rows := m.rows()
	salt := id.salt()
	slots := 0
	for _, r := range rows {
		slots += len(r.slots)
	}
	rowAt, slotAt := indexHeaderSize, indexHeaderSize+len(rows)*rowSize
	b := make([]byte, slotAt+slots*slotSize)
	copy(b, indexFormat.Wrap(be.AppendUint32(be.AppendUint64(nil, id.Nonce), uint32(len(rows)))))
	for _, r := range rows {
		be.PutUint64(b[rowAt:], uint64(r.ledger))
		be.PutUint64(b[rowAt+8:], uint64(r.first))
		be.PutUint32(b[rowAt+16:], uint32(len(r.slots)))
		be.PutUint32(b[rowAt+20:], uint32(r.size))
		be.PutUint32(b[rowAt+24:], uint32(slotAt))
		salt.putChecksum(b[rowAt:rowAt+rowSize], int64(rowAt))
		rowAt += rowSize
		for _, s := range r.slots {
			be.PutUint32(b[slotAt:], s.offset)
			be.PutUint32(b[slotAt+4:], s.size)
			salt.putChecksum(b[slotAt:slotAt+slotSize], int64(slotAt))
			slotAt += slotSize
		}
	}
	return b
}

// A fileIndex fails with errBadIndex wherever its file is not as it was written.
type fileIndex struct {
	file  io.ReaderAt
	salt  salt
	count int
}

func openFileIndex(file io.ReaderAt, id segmentID) (*fileIndex, error) {
	f := &fileIndex{file: file, salt: id.salt()}
	header, err := f.read(0, indexHeaderSize)
	if err != nil {
		return nil, err
	}
	if header, err = indexFormat.Unwrap(header); err != nil || be.Uint64(header) != id.Nonce {
		return nil, errBadIndex
	}
	f.count = int(be.Uint32(header[8:]))
	return f, nil
}

func (f *fileIndex) read(at int64, size int) ([]byte, error) {
	b := make([]byte, size)
	_, err := f.file.ReadAt(b, at)
	if errors.Is(err, io.EOF) {
		err = errBadIndex
	}
	return b, err
}

// readCells checks and decodes n rows or slots of the given size.
func readCells[T any](f *fileIndex, at int64, n, size int, decode func([]byte) T) ([]T, error) {
	b, err := f.read(at, n*size)
	if err != nil {
		return nil, err
	}
	cells := make([]T, 0, n)
	for cell := range slices.Chunk(b, size) {
		if !f.salt.valid(cell, at) {
			return nil, errBadIndex
		}
		cells = append(cells, decode(cell))
		at += int64(size)
	}
	return cells, nil
}

func (f *fileIndex) rows(from, to int) ([]row, error) {
	return readCells(f, indexHeaderSize+int64(from)*rowSize, to-from, rowSize, func(b []byte) row {
		first := int64(be.Uint64(b[8:]))
		return row{
			ledger:   int64(be.Uint64(b)),
			interval: interval{first, first + int64(be.Uint32(b[16:]))},
			size:     int64(be.Uint32(b[20:])),
			slotsAt:  int64(be.Uint32(b[24:])),
		}
	})
}

func (f *fileIndex) rowsOf(ledger int64) (found []row, err error) {
	// After an error, rowAt reads no more and leaves the error in err.
	rowAt := func(i int) row {
		var rows []row
		if err == nil {
			rows, err = f.rows(i, i+1)
		}
		if err != nil {
			return row{}
		}
		return rows[0]
	}
	for i := sort.Search(f.count, func(i int) bool { return rowAt(i).ledger >= ledger }); i < f.count; i++ {
		r := rowAt(i)
		if err != nil || r.ledger != ledger {
			break
		}
		found = append(found, r)
	}
	return found, err
}

func (f *fileIndex) slotsOf(r row, entries interval) ([]slot, error) {
	at := r.slotsAt + (entries.first-r.first)*slotSize
	return readCells(f, at, int(entries.limit-entries.first), slotSize, func(b []byte) slot {
		return slot{be.Uint32(b), be.Uint32(b[4:])}
	})
}

func (f *fileIndex) walk(visit func(row) error) error {
	for from := 0; from < f.count; from += rowsAtOnce {
		rows, err := f.rows(from, min(from+rowsAtOnce, f.count))
		if err == nil {
			err = visitAll(rows, visit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
