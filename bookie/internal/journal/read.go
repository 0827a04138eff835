package journal

// This file follows a read from start to end. The table gives the range of segments that holds an entry, a binary
// search of their indexes gives its slot, and its record is then fetched and checked. An entry that is not found, or
// fails the check, is recorded as damaged.

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// One Read returns no more than these, except that it always returns its first entry.
	maxReadBytes   = 8 << 20
	maxReadEntries = 16 << 10
	// Records that are no further apart than readGap are fetched together.
	readGap = 512
	// A read of largeRead or more uses direct I/O. Read-ahead would fetch other ledgers' entries, and push pages that
	// are in use out of the cache.
	largeRead = 128 << 10
	// A read that meets damage looks for where the damage ends, in up to maxProbes reads of probeBytes each.
	maxProbes  = 64
	probeBytes = 1 << 20
)

// A DamageError is the error for an entry that is damaged, or may have been lost. It matches ErrDamaged.
type DamageError struct {
	// Next is the next entry that the journal may be able to supply, or 0 if there is none.
	Next int64
}

func (*DamageError) Error() string { return ErrDamaged.Error() }
func (*DamageError) Unwrap() error { return ErrDamaged }

// Read returns one or more consecutive entries of a ledger, from first and below limit. They fit in maxBytes, unless
// the first alone is larger. The journal remembers any damage that it meets.
func (j *Journal) Read(ledger, first, limit int64, maxBytes int) ([][]byte, error) {
	return j.ReadReserving(ledger, first, limit, maxBytes, nil)
}

// ReadReserving is Read for a caller that bounds its memory. Before any entry is fetched, it calls reserve with the
// most bytes that the entries can take. reserve may wait, or end the read by returning context.Canceled.
func (j *Journal) ReadReserving(
	ledger, first, limit int64, maxBytes int, reserve func(bytes int) error,
) ([][]byte, error) {
	if first < 0 || limit <= first {
		return nil, fmt.Errorf("%w: there are no entries from %d up to %d", ErrInvalid, first, limit)
	}
	entries, err := j.reader.read(ledger, interval{first, limit}, maxBytes, reserve)
	if damage, ok := errors.AsType[*DamageError](err); ok {
		j.reader.findEndOfDamage(ledger, damage)
	}
	return entries, err
}

// A reader serves the reads of callers, of compaction and of the scrub. It is safe for concurrent use.
type reader struct {
	*state
	store     *segmentStore
	admission *admission
	queue     *writeQueue
	damage    *DamageReports
	health    readHealth
}

func (r *reader) read(ledger int64, want interval, maxBytes int, reserve func(int) error) ([][]byte, error) {
	op := readOp{
		reader:  r,
		ledger:  ledger,
		want:    interval{want.first, want.first + min(want.limit-want.first, maxReadEntries)},
		room:    min(maxBytes, maxReadBytes),
		reserve: reserve,
	}
	for !op.want.empty() {
		if err := op.step(); err != nil && len(op.entries) == 0 {
			r.health.observe(err)
			return nil, fmt.Errorf("entry %d of ledger %d: %w", want.first, ledger, err)
		} else if err != nil {
			break
		}
	}
	r.health.observe(nil)
	return op.entries, nil
}

// A readOp is one read in progress. It belongs to the caller's goroutine.
type readOp struct {
	*reader
	ledger int64
	// want is the entries that are still to be read, and room is the bytes that are left for them.
	want    interval
	room    int
	entries [][]byte
	// reserve, unless it is nil, is called before the first entry is fetched.
	reserve func(bytes int) error
}

// step reads what one segment has of the entries wanted next. It records any that are damaged, and the next step then
// returns the error.
func (op *readOp) step() error {
	op.mu.Lock()
	l := op.table.ledgers[op.ledger]
	span, err := op.nextSpan(l)
	if err != nil {
		op.mu.Unlock()
		return err
	}
	revision := l.revision
	segments := op.segments.between(span.firstSegment, span.lastSegment)
	op.mu.Unlock()

	s, found, err := op.search(segments, span.interval)
	if err != nil {
		return err
	}
	var lost entrySet
	if s == nil {
		// No segment has the wanted entry, so every entry from there up to found.next is lost.
		lost = entrySet{{op.want.first, found.next}}
	} else if lost, err = op.fetch(s, found.slots); err != nil {
		return err
	}
	if len(lost) > 0 {
		op.recordLoss(l, revision, lost)
	}
	return nil
}

// nextSpan returns the span that has the next entry. The caller holds the journal's lock.
func (op *readOp) nextSpan(l *storedLedger) (span, error) {
	entry := op.want.first
	if l != nil && entry < l.length {
		later := l.overlapping(interval{entry, math.MaxInt64})
		if len(later) == 0 {
			return span{}, new(DamageError)
		}
		if later[0].first > entry {
			return span{}, &DamageError{Next: later[0].first}
		}
		return later[0], nil
	}
	ws := op.admission.ledgers[op.ledger]
	begunInThisRun := ws != nil && ws.appended
	neverUnsure := op.history.UnsureThrough == 0
	if neverUnsure || begunInThisRun || op.table.deleted(op.ledger) {
		return span{}, ErrNoEntry
	}
	// The disk may have lost entries without trace, so it cannot say that this one never existed. A DamageError prints
	// as "damaged", so the message ends with "has been damaged".
	return span{}, fmt.Errorf("not found, and this disk has been %w", new(DamageError))
}

// A lookup is what one segment's index has of a span.
type lookup struct {
	// slots locates the next entry and some that follow it. It is nil if the segment does not have the next entry.
	slots []slot
	// next is the first later entry that the segment has, or else the span's limit.
	next int64
	// overlaps is true if the segment has any entry of the span.
	overlaps bool
}

// search does a binary search of a span's segments for the next entry. If no segment has it, the lookup gives the
// first later entry that one does have.
func (op *readOp) search(segments segmentList, span interval) (*segment, lookup, error) {
	next := span.limit
	for len(segments) > 0 {
		middle := len(segments) / 2
		var found lookup
		// A segment with none of the span does not say which way to go, so step back to one that has some.
		at := middle + 1
		for at > 0 && !found.overlaps {
			at--
			err := op.store.withIndex(segments[at], func(x index) (err error) {
				found, err = op.lookUp(x, span)
				return err
			})
			if err != nil {
				return nil, found, err
			}
		}
		switch {
		case found.slots != nil:
			return segments[at], found, nil
		case found.next < span.limit:
			segments, next = segments[:at], found.next
		default:
			segments = segments[middle+1:]
		}
	}
	return nil, lookup{next: next}, nil
}

func (op *readOp) lookUp(x index, span interval) (lookup, error) {
	found := lookup{next: span.limit}
	rows, err := x.rowsOf(op.ledger)
	if err != nil {
		return found, err
	}
	// A later row supersedes an earlier one, so the search goes backwards.
	for _, row := range slices.Backward(rows) {
		has := row.intersect(span)
		if has.empty() {
			continue
		}
		found.overlaps = true
		if has.first > op.want.first {
			found.next = min(found.next, has.first)
		} else if has.limit > op.want.first {
			found.slots, err = x.slotsOf(row, interval{op.want.first, min(op.want.limit, has.limit, found.next)})
			break
		}
	}
	return found, err
}

// fetch reads as many slots as there is room for. It keeps the entries up to the first damaged one, and returns all
// that are damaged.
func (op *readOp) fetch(s *segment, slots []slot) (lost entrySet, err error) {
	first, room := op.want.first, op.room
	for i, slot := range slots {
		room -= int(slot.size) - recordHeaderSize
		if room < 0 && len(op.entries)+i > 0 {
			slots = slots[:i]
			op.want.limit = first + int64(i)
			break
		}
	}
	if op.reserve != nil && len(op.entries) == 0 {
		if err := op.reserve(op.mostBytes(slots)); err != nil {
			return nil, err
		}
	}
	records := make([][]byte, len(slots))
	err = op.dir.withSegment(s.Number, func(file disk.File) error { return readSlots(file, slots, records) })
	if isMissing(err) {
		s.missing.Store(true)
	} else if err != nil {
		return nil, err
	}
	salt := s.salt()
	for i, b := range records {
		entry := first + int64(i)
		if data, ok := op.verify(b, salt, slots[i], entry); !ok {
			lost = lost.with(only(entry))
		} else if len(lost) == 0 {
			op.entries = append(op.entries, data)
			op.room -= len(data)
			op.want.first = entry + 1
		}
	}
	return lost, nil
}

// mostBytes bounds the size of all the entries that the read will return, given the slots of its first ones.
func (op *readOp) mostBytes(slots []slot) (bytes int) {
	for _, slot := range slots {
		bytes += int(slot.size) - recordHeaderSize
	}
	if op.want.first+int64(len(slots)) < op.want.limit {
		return max(bytes, op.room) // The read may go on in another segment.
	}
	return bytes
}

// readSlots fills in the record of each slot. Records that lie past the end of the file come back short.
func readSlots(file disk.File, slots []slot, records [][]byte) error {
	for from, to := 0, 1; from < len(slots); from, to = to, to+1 {
		for to < len(slots) && int64(slots[to].offset)-slots[to-1].end() <= readGap {
			to++
		}
		start := int64(slots[from].offset)
		b, err := readRange(file, start, slots[to-1].end()-start)
		if err != nil {
			return err
		}
		for i := from; i < to; i++ {
			records[i] = b[min(int64(slots[i].offset)-start, int64(len(b))):min(slots[i].end()-start, int64(len(b)))]
		}
	}
	return nil
}

func readRange(file disk.File, at, size int64) ([]byte, error) {
	if size >= largeRead {
		return file.ReadDirect(at, size)
	}
	return disk.ReadRange(file, at, size)
}

// verify returns a record's data, if its checksums are good and it holds the expected entry.
func (op *readOp) verify(b []byte, salt salt, at slot, entry int64) ([]byte, bool) {
	r, ok := parseRecord(b, salt, int64(at.offset))
	if !ok || r.kind != kindEntry || r.ledger != op.ledger || r.entry != entry {
		return nil, false
	}
	return recordData(b)
}

// recordLoss remembers that entries are damaged. It does nothing if the ledger has changed since they were looked up,
// because they may have been replaced, or their segment freed.
func (op *readOp) recordLoss(l *storedLedger, revision int, lost entrySet) {
	op.mu.Lock()
	if op.table.ledgers[op.ledger] != l || l.revision != revision {
		op.mu.Unlock()
		return
	}
	// A loss record that followed a tombstone would be applied to a later copy of the ledger.
	durable := op.queue.checkWritable() == nil && op.admission.isCurrent(op.ledger, l)
	for _, entries := range lost {
		op.noteGarbage(l, entries)
		l.remove(entries)
		op.Counts.DamagedEntries.Add(entries.limit - entries.first)
		if durable {
			op.queue.add(intervalRecord(kindLoss, op.ledger, entries), nil)
		}
	}
	op.damage.enqueue(op.ledger)
	op.mu.Unlock()
	op.logger.Warn("entries are damaged", "ledger", op.ledger, "first", lost[0].first, "last", lost[len(lost)-1].limit-1)
}

// findEndOfDamage moves damage.Next past any further damage that no read has met yet.
func (r *reader) findEndOfDamage(ledger int64, damage *DamageError) {
	for i := 0; i < maxProbes && damage.Next > 0; i++ {
		_, err := r.read(ledger, interval{damage.Next, damage.Next + maxReadEntries}, probeBytes, nil)
		more, ok := errors.AsType[*DamageError](err)
		if !ok {
			return
		}
		damage.Next = more.Next
	}
}

// A chunk is consecutive entries of a ledger, numbered from first.
type chunk struct {
	first   int64
	entries [][]byte
}

// readAll yields all that can be read of some entries, skipping damage. After an I/O error it stops, and reports the
// ledger as unreadable.
func (r *reader) readAll(ledger int64, rest interval, maxBytes int) iter.Seq2[chunk, error] {
	return func(yield func(chunk, error) bool) {
		for !rest.empty() {
			entries, err := r.read(ledger, rest, maxBytes, nil)
			damage, damaged := errors.AsType[*DamageError](err)
			switch {
			case damaged && damage.Next > 0:
				rest.first = damage.Next
			case damaged, errors.Is(err, ErrNoEntry):
				return
			case err != nil:
				r.damage.reportUnreadable(ledger, rest.first)
				yield(chunk{}, err)
				return
			case !yield(chunk{rest.first, entries}, nil):
				return
			default:
				rest.first += int64(len(entries))
			}
		}
	}
}
