package journal

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/quire-mq/quire/internal/versioned"
)

const scanChunk = 256 << 10

// A scanner reads a segment from start to end, trusting nothing in it. After an
// I/O error the file seems to end, so callers check err before they conclude.
type scanner struct {
	file  io.ReaderAt
	size  int64
	label label
	salt  salt
	err   error

	window []byte
	from   int64
}

func newScanner(file io.ReaderAt, size int64, l label) *scanner {
	return &scanner{file: file, size: size, label: l, salt: l.salt()}
}

// read returns n bytes, or as many as the file has. They last until the next read.
func (s *scanner) read(at, n int64) []byte {
	if n = min(n, s.size-at); n <= 0 || s.err != nil {
		return nil
	}
	if at < s.from || at+n > s.from+int64(len(s.window)) {
		size := int(min(max(n, scanChunk), s.size-at))
		s.window, s.from = slices.Grow(s.window[:0], size)[:size], at
		if _, s.err = s.file.ReadAt(s.window, at); s.err != nil {
			return nil
		}
	}
	return s.window[at-s.from:][:n]
}

func (s *scanner) group(at int64) (groupHeader, bool) {
	return parseGroupHeader(s.read(at, groupHeaderSize), s.label.Mark, s.salt, at)
}

// search returns the first group at or after an offset.
func (s *scanner) search(at int64) (int64, groupHeader, bool) {
	mark := be.AppendUint64(nil, s.label.Mark)
	for {
		if g, ok := s.group(at); ok {
			return at, g, true
		}
		if len(s.read(at, groupHeaderSize)) < groupHeaderSize {
			return 0, groupHeader{}, false
		}
		rest := s.window[at+1-s.from:]
		if i := bytes.Index(rest, mark); i >= 0 {
			at += int64(1 + i)
		} else {
			at += int64(1 + len(rest) - len(mark))
		}
	}
}

// survey raises each segment's offset in synced to what any group here records, and
// returns where the last group begins.
func (s *scanner) survey(synced map[int64]int64) (last int64, err error) {
	for at, g, ok := s.search(firstGroup); ok; at, g, ok = s.search(at + groupHeaderSize + g.size) {
		synced[g.synced.segment], last = max(synced[g.synced.segment], g.synced.offset), at
	}
	return last, s.err
}

// A replay is the outcome of reading a segment's records.
type replay struct {
	// end is where the segment's groups end and any torn tail begins.
	end int64
	// blind says that records were lost, and that nothing tells which.
	blind bool
}

// replay visits a segment's records in order. Bad bytes before synced are
// damage, and it goes on past them; an entry that it can name but not read is
// visited as a loss. From synced on, the first group that is not whole ends the
// segment, and is damage only if one bit of it is wrong. A sealed segment ends at synced.
func (s *scanner) replay(synced int64, sealed bool, visit func(record, slot)) (replay, error) {
	if _, err := parseSegmentHeader(s.read(0, segmentHeaderSize)); errors.Is(err, versioned.ErrNewer) {
		return replay{}, err
	}
	r := replay{end: firstGroup}
	for r.end < synced || !sealed {
		at := r.end
		g, ok := s.group(at)
		if at >= synced && (!ok || !s.whole(at, g)) {
			r.blind = r.blind || s.flipped(at)
			break
		}
		if ok {
			r.blind = !s.records(at, g, visit) || r.blind
			r.end += groupHeaderSize + g.size
			continue
		}
		r.blind, r.end = true, synced
		if next, _, ok := s.search(at); ok {
			r.end = min(next, synced)
		}
	}
	return r, s.err
}

func (s *scanner) whole(at int64, g groupHeader) bool {
	at += groupHeaderSize
	body := s.read(at, g.size)
	for i := 0; i < len(body); i += recordSize(body[i:]) {
		if _, ok := parseRecord(body[i:], s.salt, at+int64(i)); !ok {
			return false
		}
		if _, ok := recordData(body[i:]); !ok {
			return false
		}
	}
	return int64(len(body)) == g.size
}

// records visits what it can of a group, and reports whether it named them all.
func (s *scanner) records(at int64, g groupHeader, visit func(record, slot)) bool {
	at += groupHeaderSize
	body := s.read(at, g.size)
	for i := 0; int64(i) < g.size; {
		rest := body[min(i, len(body)):]
		r, ok := parseRecord(rest, s.salt, at+int64(i))
		if !ok {
			return false
		}
		if r.kind > kindPadding {
			s.err = fmt.Errorf("a record of kind %d %w", r.kind, versioned.ErrNewer)
			return false
		}
		switch _, ok := recordData(rest); {
		case r.kind == kindPadding:
		case ok:
			visit(r, slot{uint32(at) + uint32(i), uint32(recordSize(rest))})
		default:
			visit(record{kind: kindStamp, ledger: r.ledger, stamp: r.stamp}, slot{})
			visit(lossRecord(r.ledger, only(r.entry)), slot{})
		}
		i += recordSize(rest)
	}
	return true
}
