package journal

// The checkpoint is the table as it stood at the end of one segment, so that recovery reads only the later segments.
// Its payload is all unsigned varints:
//
//	checkpoint  | last segment covered | count | ledger... | count | tombstone... |
//	ledger      | id | stamp | length | count | span... | count | ignored... |
//	span        | first entry | limit | first segment | last segment |
//	ignored     | first entry | limit |
//	tombstone   | ledger | stamp |

import (
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/quire-mq/quire/internal/versioned"
)

const (
	checkpointFile = "checkpoint"
	// sealBacklog is how many full segments may wait for the sealer before the writer has to wait too. It bounds the
	// indexes in memory, and what recovery has to replay.
	sealBacklog = 4
)

var checkpointFormat = versioned.Format{Name: "checkpoint", Magic: [4]byte{'Q', 'C', 'K', 'P'}, Version: 1}

// A fullSegment is a segment that the writer has ended, with the encoded table as it then stood.
type fullSegment struct {
	segment    *segment
	checkpoint []byte
}

// The sealer saves the index of each full segment and then the checkpoint, so that the writer waits for neither.
type sealer struct {
	*state
	space *space
	store *segmentStore
	files *stateFiles
}

func (s *sealer) run(full <-chan fullSegment) {
	var last fullSegment
	var retry <-chan time.Time
	for {
		select {
		case first, ok := <-full:
			if !ok {
				return
			}
			// If several segments are waiting, the last one's checkpoint covers them all.
			waiting := []fullSegment{first}
			for range len(full) {
				waiting = append(waiting, <-full)
			}
			for _, last = range waiting {
				if s.ReadOnlyErr() != nil || !s.checkWrite(s.store.saveIndex(last.segment, last.segment.memoryIndex)) {
					return
				}
			}
		case <-retry:
		}
		retry = nil
		if err := s.files.saveCheckpoint(last.checkpoint, last.segment.Number); s.space.noteIfFull(err) {
			retry = time.After(spaceInterval)
		} else if !s.checkWrite(err) {
			return
		}
		s.wakeReclaimer.Notify()
	}
}

// encodeCheckpoint returns only the payload, so that the checksum is not computed under the journal's lock.
func encodeCheckpoint(t *table, covered int64) []byte {
	b := make([]byte, 0, 24*len(t.ledgers)+8*len(t.tombstoneOrder))
	put := func(numbers ...int64) {
		for _, n := range numbers {
			b = binary.AppendUvarint(b, uint64(n))
		}
	}
	put(covered, int64(len(t.ledgers)))
	for id, l := range t.ledgers {
		put(id, l.stamp, l.length, int64(len(l.spans)))
		for _, s := range l.spans {
			put(s.first, s.limit, s.firstSegment, s.lastSegment)
		}
		put(int64(len(l.ignored)))
		for _, e := range l.ignored {
			put(e.first, e.limit)
		}
	}
	put(int64(len(t.tombstoneOrder)))
	for _, id := range t.tombstoneOrder {
		put(id, t.tombstones[id])
	}
	return b
}

func decodeCheckpoint(b []byte) (t *table, covered int64, err error) {
	ok := true
	next := func() int64 {
		n, size := binary.Uvarint(b)
		if size <= 0 || n > math.MaxInt64 {
			ok = false
			return 0
		}
		b = b[size:]
		return int64(n)
	}
	t = newTable()
	covered = next()
	for n := next(); n > 0 && ok; n-- {
		id := next()
		l := &storedLedger{stamp: next(), length: next()}
		for spans, end := next(), int64(0); spans > 0 && ok; spans-- {
			s := span{interval{next(), next()}, next(), next()}
			ok = ok && end <= s.first && !s.empty() && s.limit <= l.length && s.firstSegment <= s.lastSegment
			l.spans = append(l.spans, s)
			end = s.limit
		}
		for ignored := next(); ignored > 0 && ok; ignored-- {
			l.ignored = l.ignored.with(interval{next(), next()})
		}
		t.add(id, l)
	}
	for n := next(); n > 0 && ok; n-- {
		t.rememberTombstone(next(), next())
	}
	if !ok || len(b) > 0 {
		return nil, 0, fmt.Errorf("%s %w", checkpointFormat.Name, versioned.ErrDamaged)
	}
	return t, covered, nil
}
