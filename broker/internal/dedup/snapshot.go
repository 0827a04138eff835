package dedup

import (
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/limits"
)

// A snapshot is a run of signed varints. Its entry has the version and checksum.
//
//	floor
//	for each producer, by id:  id, last append time, number of batches
//	  for each, newest first:  sequence, count, first offset

var errMalformed = errors.New("producer snapshot is malformed")

// Snapshot encodes the table.
func (t *Table) Snapshot() []byte {
	data := binary.AppendVarint(nil, t.floor)
	put := func(fields ...int64) {
		for _, field := range fields {
			data = binary.AppendVarint(data, field)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(t.producers)) {
		p := t.producers[id]
		recent := slices.DeleteFunc(p.recent[:], func(s stored) bool { return s.count == 0 })
		put(id, p.lastTime, int64(len(recent)))
		for _, s := range recent {
			put(int64(s.sequence), int64(s.count), s.offset)
		}
	}
	return data
}

// Restore decodes a snapshot.
func Restore(data []byte) (*Table, error) {
	ok := true
	next := func() int64 {
		field, n := binary.Varint(data)
		if ok = ok && n > 0; ok {
			data = data[n:]
		}
		return field
	}
	t := NewTable(next())
	for ok && len(data) > 0 {
		id, p, batches := next(), producer{lastTime: next()}, next()
		if batches < 1 || batches > limits.ProducerWindow {
			return nil, errMalformed
		}
		for i := range batches {
			p.recent[i] = stored{sequence: int32(next()), count: int32(next()), offset: next()}
			ok = ok && p.recent[i].count > 0
		}
		t.producers[id] = p
	}
	if !ok {
		return nil, errMalformed
	}
	return t, nil
}
