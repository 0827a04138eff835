package journal

// The checkpoint is the table as it stood at the end of one segment, so that
// recovery reads only the later ones. It is sealed, and all unsigned varints.
//
//	checkpoint  | last segment covered | count | ledger... | count | grave... |
//	ledger      | id | stamp | length | count | span... | count | excuse... |
//	span        | first entry | limit | first segment | last segment |
//	excuse      | first entry | limit |
//	grave       | ledger | stamp |

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/quire-mq/quire/internal/versioned"
)

const checkpointFile = "checkpoint"

var checkpointFormat = versioned.Format{Name: "checkpoint", Magic: [4]byte{'Q', 'C', 'K', 'P'}, Version: 1}

// encodeCheckpoint returns the payload, to be sealed without holding the table.
func encodeCheckpoint(t *table, covered int64) []byte {
	b := make([]byte, 0, 24*len(t.ledgers)+8*len(t.buried))
	put := func(numbers ...int64) {
		for _, n := range numbers {
			b = binary.AppendUvarint(b, uint64(n))
		}
	}
	put(covered, int64(len(t.ledgers)))
	for id, l := range t.ledgers {
		put(id, l.stamp, l.length, int64(len(l.spans)))
		for _, s := range l.spans {
			put(s.first, s.limit, s.from, s.to)
		}
		put(int64(len(l.excused)))
		for _, e := range l.excused {
			put(e.first, e.limit)
		}
	}
	put(int64(len(t.buried)))
	for _, id := range t.buried {
		put(id, t.graves[id])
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
	t, covered = newTable(), next()
	for n := next(); n > 0 && ok; n-- {
		id, l := next(), &ledger{stamp: next(), length: next()}
		for spans, end := next(), int64(0); spans > 0 && ok; spans-- {
			s := span{interval{next(), next()}, next(), next()}
			ok = ok && end <= s.first && !s.empty() && s.limit <= l.length && s.from <= s.to
			l.spans, end = append(l.spans, s), s.limit
		}
		for excuses := next(); excuses > 0 && ok; excuses-- {
			l.excused = l.excused.with(interval{next(), next()})
		}
		t.ledgers[id], t.last = l, max(t.last, id)
	}
	for n := next(); n > 0 && ok; n-- {
		t.bury(next(), next())
	}
	if !ok || len(b) > 0 {
		return nil, 0, fmt.Errorf("%s %w", checkpointFormat.Name, versioned.ErrDamaged)
	}
	return t, covered, nil
}
