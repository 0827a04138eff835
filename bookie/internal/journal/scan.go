package journal

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"iter"
	"math/bits"
	"slices"

	"github.com/quire-mq/quire/internal/versioned"
)

const scanChunk = 256 << 10

// A scanner reads a segment from start to end, trusting nothing in it. After an I/O error the file seems to end, so
// its methods return err along with their conclusions.
type scanner struct {
	file io.ReaderAt
	size int64
	id   segmentID
	salt salt
	err  error

	// window holds the bytes of the file that were last read, from the offset windowAt.
	window   []byte
	windowAt int64
}

func newScanner(file io.ReaderAt, size int64, id segmentID) *scanner {
	return &scanner{file: file, size: size, id: id, salt: id.salt()}
}

// collectSyncs raises each segment's offset in synced to the highest that a group of this segment records for it. It
// returns the offset of the last group.
func (s *scanner) collectSyncs(synced map[int64]int64) (last int64, err error) {
	for at, g, ok := s.nextGroup(firstGroup); ok; at, g, ok = s.nextGroup(at + groupHeaderSize + g.size) {
		synced[g.synced.segment] = max(synced[g.synced.segment], g.synced.offset)
		last = at
	}
	return last, s.err
}

type replayResult struct {
	// end is the offset at which the segment's groups end, and any torn tail begins.
	end int64
	// unknownLoss is true if records were lost and nothing tells which they were.
	unknownLoss bool
}

// replay visits a segment's records in order.
//
// Bad bytes before the offset synced are damage, and the replay goes on past them. An entry with a good header and bad
// data is visited as a loss. From synced on, the first group that is not intact ends the segment, and is a torn write
// unless exactly one bit of it is wrong. A sealed segment ends at synced.
func (s *scanner) replay(synced int64, sealed bool, visit func(record, slot)) (replayResult, error) {
	if _, err := parseSegmentHeader(s.read(0, segmentHeaderSize)); errors.Is(err, versioned.ErrNewer) {
		return replayResult{}, err
	}
	r := replayResult{end: firstGroup}
	for r.end < synced || !sealed {
		at := r.end
		g, ok := s.groupAt(at)
		if at >= synced {
			if intact, oneBitWrong := s.checkGroup(at, g, ok); !intact {
				r.unknownLoss = r.unknownLoss || oneBitWrong
				break
			}
		}
		if ok {
			r.unknownLoss = !s.visitRecords(at, g, visit) || r.unknownLoss
			r.end += groupHeaderSize + g.size
			continue
		}
		r.unknownLoss = true
		r.end = synced
		if next, _, ok := s.nextGroup(at); ok {
			r.end = min(next, synced)
		}
	}
	return r, s.err
}

// visitRecords visits what it can of a group, and reports whether every record's header was good.
func (s *scanner) visitRecords(at int64, g groupHeader, visit func(record, slot)) bool {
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
			visit(intervalRecord(kindLoss, r.ledger, only(r.entry)), slot{})
		}
		i += recordSize(rest)
	}
	return true
}

// checkGroup reports whether the group at an offset is intact and, if not, whether its first fault is a single bit. A
// torn write loses whole sectors, so a group with one wrong bit was most likely synced and confirmed.
func (s *scanner) checkGroup(at int64, g groupHeader, headerOK bool) (intact, oneBitWrong bool) {
	headerOffByOneBit := func(b []byte, size int, at int64) bool {
		return len(b) >= size && offByOneBit(s.salt.checksum(b[:size], at), be.Uint32(b[size-sumSize:]), size-sumSize)
	}
	if !headerOK {
		return false, headerOffByOneBit(s.read(at, groupHeaderSize), groupHeaderSize, at)
	}
	at += groupHeaderSize
	body := s.read(at, g.size)
	for i := 0; i < len(body); i += recordSize(body[i:]) {
		rest := body[i:]
		if _, ok := parseRecord(rest, s.salt, at+int64(i)); !ok {
			return false, headerOffByOneBit(rest, recordHeaderSize, at+int64(i))
		}
		if data, ok := recordData(rest); !ok {
			return false, offByOneBit(crc32.Checksum(data, castagnoli), storedDataSum(rest), len(data))
		}
	}
	return int64(len(body)) == g.size, false
}

// offByOneBit reports whether one wrong bit, in size bytes or in their stored checksum, explains the checksum that was
// computed. A CRC is linear: the difference between the two depends only on how far the bit is from the end, and each
// step back shifts it once through the polynomial.
func offByOneBit(computed, stored uint32, size int) bool {
	difference := computed ^ stored
	if bits.OnesCount32(difference) == 1 {
		return true
	}
	effect := uint32(1)
	for range 8 * size {
		effect = effect>>1 ^ crc32.Castagnoli*(effect&1)
		if effect == difference {
			return true
		}
	}
	return false
}

// dataFrom yields the start and end of each stretch that is not a good header, from an offset at which a group or a
// record begins. After a bad header, all up to the next group counts as data.
func (s *scanner) dataFrom(at int64) iter.Seq2[int64, int64] {
	return func(yield func(start, end int64) bool) {
		// What is no longer than a group's header holds no entry, and need not be read.
		for s.size-at > groupHeaderSize {
			if _, ok := s.groupAt(at); ok {
				at += groupHeaderSize
				continue
			}
			start, end := at, s.size
			header := s.read(at, recordHeaderSize)
			if _, ok := parseRecord(header, s.salt, at); ok {
				start, end = at+recordHeaderSize, min(at+int64(recordSize(header)), s.size)
			} else if next, _, ok := s.nextGroup(at); ok {
				end = next
			}
			if s.err != nil || !yield(start, end) {
				return
			}
			at = end
		}
	}
}

// nextGroup returns the first group at or after an offset.
func (s *scanner) nextGroup(at int64) (int64, groupHeader, bool) {
	nonce := be.AppendUint64(nil, s.id.Nonce)
	for {
		if g, ok := s.groupAt(at); ok {
			return at, g, true
		}
		if len(s.read(at, groupHeaderSize)) < groupHeaderSize {
			return 0, groupHeader{}, false
		}
		rest := s.window[at+1-s.windowAt:]
		if i := bytes.Index(rest, nonce); i >= 0 {
			at += int64(1 + i)
		} else {
			at += int64(1 + len(rest) - len(nonce))
		}
	}
}

func (s *scanner) groupAt(at int64) (groupHeader, bool) {
	return parseGroupHeader(s.read(at, groupHeaderSize), s.id.Nonce, s.salt, at)
}

// read returns n bytes, or as many as the file has. They are valid until the next read.
func (s *scanner) read(at, n int64) []byte {
	if n = min(n, s.size-at); n <= 0 || s.err != nil {
		return nil
	}
	if at < s.windowAt || at+n > s.windowAt+int64(len(s.window)) {
		size := int(min(max(n, scanChunk), s.size-at))
		s.window, s.windowAt = slices.Grow(s.window[:0], size)[:size], at
		if _, s.err = s.file.ReadAt(s.window, at); s.err != nil {
			return nil
		}
	}
	return s.window[at-s.windowAt:][:n]
}
