package journal

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// One Read returns no more than this, apart from its first entry.
	maxReadBytes   = 8 << 20
	maxReadEntries = 16 << 10
	// Records no further apart than readGap are fetched together.
	readGap = 512
	// A read of largeRead gains nothing from reading ahead, which would fetch other
	// ledgers' entries, and push out of the page cache what is being used.
	largeRead = 128 << 10
)

// Read returns one or more consecutive entries of a ledger, from first and below
// limit, within maxBytes but for the first. Damage that it meets is remembered.
func (j *Journal) Read(ledger, first, limit int64, maxBytes int) ([][]byte, error) {
	if first < 0 || limit <= first {
		return nil, fmt.Errorf("%w: there are no entries from %d up to %d", ErrInvalid, first, limit)
	}
	entries, err := j.read(ledger, interval{first, limit}, maxBytes)
	if damage, ok := errors.AsType[*DamageError](err); ok {
		j.probe(ledger, damage)
	}
	return entries, err
}

func (j *Journal) read(ledger int64, want interval, maxBytes int) ([][]byte, error) {
	r := reading{
		Journal: j,
		ledger:  ledger,
		want:    interval{want.first, want.first + min(want.limit-want.first, maxReadEntries)},
		room:    min(maxBytes, maxReadBytes),
	}
	for !r.want.empty() {
		if err := r.step(); err != nil && len(r.entries) == 0 {
			j.noteRead(err)
			return nil, fmt.Errorf("entry %d of ledger %d: %w", want.first, ledger, err)
		} else if err != nil {
			break
		}
	}
	j.noteRead(nil)
	return r.entries, nil
}

// readAll yields what can be read of some entries, passing over damage and ending
// with any error of the disk. At each yield, rest begins with the entries yielded.
func (j *Journal) readAll(ledger int64, rest *interval, maxBytes int) iter.Seq2[[][]byte, error] {
	return func(yield func([][]byte, error) bool) {
		for !rest.empty() {
			entries, err := j.read(ledger, *rest, maxBytes)
			damage, damaged := errors.AsType[*DamageError](err)
			switch {
			case damaged && damage.Next > 0:
				rest.first = damage.Next
			case damaged, errors.Is(err, ErrNoEntry):
				return
			case err != nil:
				j.distrust(ledger, rest.first)
				yield(nil, err)
				return
			case !yield(entries, nil):
				return
			default:
				rest.first += int64(len(entries))
			}
		}
	}
}

// A reading is a Read in progress.
type reading struct {
	*Journal
	ledger  int64
	want    interval
	room    int
	entries [][]byte
}

// step reads what one segment has of the entries wanted next, or else records
// them as lost for the next step to report.
func (r *reading) step() error {
	r.mu.Lock()
	l := r.table.ledgers[r.ledger]
	span, err := r.spanOf(l)
	if err != nil {
		r.mu.Unlock()
		return err
	}
	revision, segments := l.revision, r.between(span.from, span.to)
	r.mu.Unlock()

	s, found, err := r.search(segments, span.interval)
	if err != nil {
		return err
	}
	lost := entrySet{{r.want.first, found.next}}
	if s != nil {
		if lost, err = r.fetch(s, found.slots); err != nil {
			return err
		}
	}
	if len(lost) > 0 {
		r.lose(r.ledger, l, revision, lost)
	}
	return nil
}

// spanOf returns the span that has the next entry. The caller holds the lock.
func (r *reading) spanOf(l *ledger) (span, error) {
	entry := r.want.first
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
	g := r.gates[r.ledger]
	if r.history.Doubted == 0 || g != nil && g.appended || r.table.dropped(r.ledger) {
		return span{}, ErrNoEntry
	}
	return span{}, fmt.Errorf("not found, and this disk has been %w", new(DamageError))
}

// A finding is what a segment has of a span, as seen from the next entry.
type finding struct {
	// slots are those of the next entry and some that follow it.
	slots []slot
	// next is the first of any later entries, or else the span's limit.
	next int64
	// any says that the segment has some of the span.
	any bool
}

// search bisects a span's segments for the next entry. If none has it, the
// finding says which is the next that one has.
func (r *reading) search(segments []*segment, span interval) (*segment, finding, error) {
	next := span.limit
	for len(segments) > 0 {
		middle := len(segments) / 2
		var f finding
		at := middle + 1
		for at > 0 && !f.any {
			at--
			err := r.withIndex(segments[at], func(x index) (err error) {
				f, err = r.find(x, span)
				return err
			})
			if err != nil {
				return nil, f, err
			}
		}
		switch {
		case f.slots != nil:
			return segments[at], f, nil
		case f.next < span.limit:
			segments, next = segments[:at], f.next
		default:
			segments = segments[middle+1:]
		}
	}
	return nil, finding{next: next}, nil
}

func (r *reading) find(x index, span interval) (finding, error) {
	f := finding{next: span.limit}
	rows, err := x.rowsOf(r.ledger)
	if err != nil {
		return f, err
	}
	// Backwards, because a later row supersedes an earlier one.
	for _, row := range slices.Backward(rows) {
		has := row.within(span)
		if has.empty() {
			continue
		}
		f.any = true
		if has.first > r.want.first {
			f.next = min(f.next, has.first)
		} else if has.limit > r.want.first {
			f.slots, err = x.slotsOf(row, interval{r.want.first, min(r.want.limit, has.limit, f.next)})
			break
		}
	}
	return f, err
}

// fetch reads the next entries from their slots, as far as there is room and up
// to the first that is damaged. It returns all that it found to be.
func (r *reading) fetch(s *segment, slots []slot) (lost entrySet, err error) {
	first, room := r.want.first, r.room
	for i, slot := range slots {
		if room -= int(slot.size) - recordHeaderSize; room < 0 && len(r.entries)+i > 0 {
			slots, r.want.limit = slots[:i], first+int64(i)
			break
		}
	}
	records := make([][]byte, len(slots))
	err = r.withFile(r.pathOf(s.Number, segmentSuffix), func(file disk.File) error {
		return readSlots(file, slots, records)
	})
	if isMissing(err) {
		s.missing.Store(true)
	} else if err != nil {
		return nil, err
	}
	salt := s.salt()
	for i, b := range records {
		entry := first + int64(i)
		if data, ok := r.verify(b, salt, slots[i], entry); !ok {
			lost = lost.with(only(entry))
		} else if len(lost) == 0 {
			r.entries, r.room, r.want.first = append(r.entries, data), r.room-len(data), entry+1
		}
	}
	return lost, nil
}

// readSlots fills in records, leaving short those that the file ends before.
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

func (r *reading) verify(b []byte, salt salt, at slot, entry int64) ([]byte, bool) {
	rec, ok := parseRecord(b, salt, int64(at.offset))
	if !ok || rec.kind != kindEntry || rec.ledger != r.ledger || rec.entry != entry {
		return nil, false
	}
	return recordData(b)
}
