package journal

import (
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

// idleTime is how long the last group waits for another to vouch for it, before
// an empty one is written to do so.
const idleTime = 100 * time.Millisecond

// The writer commits one group at a time, while the next gathers.
type writer struct {
	*Journal
	// segment and file are nil until the first group.
	segment *segment
	file    disk.File
	synced  position
	// unvouched says that no group records the last one as synced. Until one does,
	// damage to it would pass for a torn write.
	unvouched bool
	// buffer takes turns with that of the pending group.
	buffer []byte
}

func (w *writer) run() {
	defer close(w.written)
	defer close(w.full)
	idle := time.NewTimer(idleTime)
	defer idle.Stop()
	for {
		select {
		case <-w.wake:
			w.commit(false)
			idle.Reset(idleTime)
		case <-idle.C:
			w.commit(w.unvouched)
		case <-w.closing:
			w.commit(false)
			w.commit(w.unvouched)
			w.retire()
			return
		}
	}
}

// commit takes the pending group and settles its fate.
func (w *writer) commit(evenIfEmpty bool) {
	w.mu.Lock()
	g, failure := w.pending, w.failure
	if g.empty() && !evenIfEmpty {
		w.mu.Unlock()
		return
	}
	w.pending = newGroup(w.buffer)
	w.mu.Unlock()
	close(g.taken)

	if failure != nil || !w.check(w.write(g.bytes)) {
		g.commit.err = w.ReadOnly()
	}
	close(g.commit.done)
	w.unvouched = !g.empty()
	// The room that a rare huge entry took is not kept.
	if w.buffer = g.bytes; cap(w.buffer) > 2*groupLimit {
		w.buffer = nil
	}
}

func (w *writer) write(group []byte) error {
	if w.segment == nil || w.synced.offset >= w.SegmentSize {
		if err := w.roll(); err != nil {
			return err
		}
	}
	at := int64(firstGroup)
	if w.synced.segment == w.segment.Number {
		at = w.synced.offset
	}
	signGroup(group, w.segment.label, at, w.synced)
	if _, err := w.file.WriteAt(group, at); err != nil {
		return err
	}
	began := time.Now()
	if err := w.file.Sync(); err != nil {
		return err
	}
	w.Committed(len(group), time.Since(began))
	w.synced = position{w.segment.Number, at + int64(len(group))}
	w.publish(group, at)
	return nil
}

// publish shows readers a group that is synced.
func (w *writer) publish(group []byte, at int64) {
	s := w.segment
	s.mu.Lock()
	defer s.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	for i := groupHeaderSize; i < len(group); i += recordSize(group[i:]) {
		r := recordAt(group[i:])
		s.memory.apply(r, slot{uint32(at) + uint32(i), uint32(recordSize(group[i:]))})
		w.table.apply(r, s.Number)
		if r.kind == kindDrop {
			w.settleDrop(r)
			signal(w.sweep)
		}
	}
}

// roll moves on to the segment that the preparer has ready.
func (w *writer) roll() error {
	w.retire()
	select {
	case next := <-w.prepared:
		w.segment, w.file = next.segment, next.file
		return nil
	case <-w.failed:
		return w.ReadOnly()
	}
}

// retire ends the current segment, if there is one, and passes it to the sealer.
func (w *writer) retire() {
	s := w.segment
	if s == nil {
		return
	}
	_ = w.file.Close() // All that was confirmed has been synced.
	w.segment, w.file = nil, nil

	w.mu.Lock()
	if w.failure != nil {
		w.mu.Unlock()
		return
	}
	s.End, s.Size = w.synced.offset, max(s.Size, w.synced.offset)
	checkpoint := encodeCheckpoint(w.table, s.Number)
	w.mu.Unlock()
	select {
	case w.full <- sealing{s, checkpoint}:
	case <-w.failed:
	}
}
