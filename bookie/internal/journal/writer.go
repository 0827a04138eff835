package journal

import (
	"errors"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// idleTime is how long the last sync waits for a group to vouch for it, before an
	// empty one is written to do so.
	idleTime = 100 * time.Millisecond
	// Buffered entries go to the disk in steps of writeBackBytes. The sync that comes
	// for them then has little to do, and holds up nobody for long.
	writeBackBytes = 2 << 20
	// The first write to an allocated block changes the file system's own records, and
	// a sync waits for those too. So a group under smallGroup that reaches such blocks
	// writes zeros over the next primeBytes, and many that follow are spared that.
	smallGroup = 32 << 10
	primeBytes = 256 << 10
	// Groups reach largeGroup under a flood, and then pass the page cache by. Copying
	// them there would take more processor time than all the bookie's other work.
	largeGroup = 256 << 10
)

// The writer commits one group at a time, while the next gathers.
type writer struct {
	*Journal
	// segment and file are nil until the first group.
	segment *segment
	file    disk.File
	synced  position
	// primed is how far zeros have been written ahead.
	primed int64
	// deadline is when the buffered entries must be synced; zero if there are none.
	deadline time.Time
	// unvouched says that no durable group records the last sync. Until one does,
	// damage to what that covered would pass for a torn write.
	unvouched bool
	due, idle *time.Timer
	// buffer takes turns with that of the pending group.
	buffer []byte
}

func (w *writer) run() {
	defer close(w.written)
	defer close(w.full)
	w.due, w.idle = time.NewTimer(idleTime), time.NewTimer(idleTime)
	defer w.due.Stop()
	defer w.idle.Stop()
	for {
		select {
		case <-w.wake:
			w.commit()
		case <-w.due.C:
			w.attempt(w.sync)
		case <-w.idle.C:
			w.attempt(w.vouch)
		case <-w.closing:
			w.commit()
			w.attempt(w.sync)
			w.attempt(w.vouch)
			w.retire()
			return
		}
	}
}

// attempt does something that nobody waits for, unless the journal has failed.
func (w *writer) attempt(do func() error) {
	if w.ReadOnly() == nil {
		w.check(do())
	}
}

// vouch writes an empty group, if one is needed and there is room.
func (w *writer) vouch() error {
	if !w.unvouched {
		return nil
	}
	// Its own sync must cover nothing else, or that would need vouching for in turn.
	if err := w.sync(); err != nil {
		return err
	}
	g := newGroup(nil)
	g.urgent = true
	err := w.write(g)
	if w.unvouched = false; errors.Is(err, errDiskFull) {
		w.abandon(g)
		return nil
	}
	return err
}

// commit takes the pending group and settles its fate.
func (w *writer) commit() {
	w.mu.Lock()
	g, failure := w.pending, w.failure
	if g.empty() && !g.urgent {
		w.mu.Unlock()
		return
	}
	w.pending = newGroup(w.buffer)
	if !g.empty() {
		w.space.writing = int64(len(g.bytes))
	}
	w.mu.Unlock()
	close(g.taken)

	if failure == nil && g.empty() {
		failure = w.sync()
	} else if failure == nil {
		failure = w.write(g)
	}
	if errors.Is(failure, errDiskFull) {
		w.abandon(g)
	} else if !w.check(failure) {
		g.commit.err = w.ReadOnly()
	}
	close(g.commit.done)
	// The room that a rare huge entry took is not kept.
	if w.buffer = g.bytes; cap(w.buffer) > 2*groupLimit {
		w.buffer = nil
	}
}

// abandon fails a group that there is no room for, and the pending one, whose
// records follow from it. Nothing of either was written, so the journal goes on.
func (w *writer) abandon(g *group) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.runShort(errDiskFull)
	next := w.pending
	w.pending, w.space.writing = newGroup(nil), 0
	for _, g := range []*group{g, next} {
		for _, r := range g.records {
			w.rewind(r.ledger)
		}
		g.commit.err = errDiskFull
	}
	close(next.taken)
	close(next.commit.done)
}

func (w *writer) write(g *group) error {
	if err := w.makeRoom(int64(len(g.bytes))); err != nil {
		return err
	}
	at := w.segment.written
	padded := pad(g.bytes, padding(at, int64(len(g.bytes))))
	size := int64(len(padded))
	g.bytes = padded[:len(g.bytes)]
	signGroup(padded, w.segment.label, at, w.synced)
	w.busySince.Store(new(time.Now()))
	defer w.busySince.Store(nil)
	if err := w.put(padded, at, g.urgent); err != nil {
		return err
	}
	deadline := sooner(w.deadline, g.deadline)
	// A size goes in the manifest, so one that has grown must be durable.
	if g.urgent || at+size > w.segment.Size || !time.Now().Before(deadline) {
		if err := w.syncTo(at + size); err != nil {
			return err
		}
	} else {
		w.postpone(at, size, deadline)
	}
	w.publish(g, at, size)
	return nil
}

// put writes a group in the way that suits its size.
func (w *writer) put(group []byte, at int64, urgent bool) error {
	if len(group) >= largeGroup {
		return w.file.WriteDirect(group, at)
	}
	_, err := w.file.WriteAt(group, at)
	if end := at + int64(len(group)); err == nil && urgent && len(group) < smallGroup && end > w.primed && end < w.segment.Size {
		w.primed = min(end+primeBytes, w.segment.Size)
		_, err = w.file.WriteAt(make([]byte, w.primed-end), end)
	}
	return err
}

// postpone leaves a group that has been written to be synced by the deadline.
func (w *writer) postpone(at, size int64, deadline time.Time) {
	if w.unsynced.Add(size); deadline != w.deadline {
		w.deadline = deadline
		w.due.Reset(time.Until(deadline))
	}
	if from, to := at/writeBackBytes*writeBackBytes, (at+size)/writeBackBytes*writeBackBytes; from < to {
		w.file.WriteBack(from, to-from)
	}
}

// sync makes the buffered entries durable, if there are any.
func (w *writer) sync() error {
	if w.unsynced.Load() == 0 {
		return nil
	}
	w.busySince.Store(new(time.Now()))
	defer w.busySince.Store(nil)
	return w.syncTo(w.segment.written)
}

// syncTo syncs the segment, which has been written up to end.
func (w *writer) syncTo(end int64) error {
	began := time.Now()
	if err := w.file.Sync(); err != nil {
		return err
	}
	w.Synced(w.unsynced.Swap(0)+end-w.segment.written, time.Since(began))
	w.synced, w.deadline, w.unvouched = position{w.segment.Number, end}, time.Time{}, true
	w.due.Stop()
	w.idle.Reset(idleTime)
	return nil
}

// makeRoom sees that a group has its space allocated, or fails with errDiskFull.
func (w *writer) makeRoom(size int64) error {
	if s := w.segment; s != nil && s.written < w.SegmentSize && !s.missing.Load() {
		if err := w.grow(size); !errors.Is(err, errDiskFull) || s.written == firstGroup {
			return err
		}
	}
	if err := w.roll(); err != nil {
		return err
	}
	return w.grow(size)
}

// grow lengthens the segment if a group would run past its end.
func (w *writer) grow(size int64) error {
	s := w.segment
	end := s.written + size + padding(s.written, size)
	if end <= s.Size {
		return nil
	}
	err := w.makeWay(end - s.Size)
	if err == nil {
		err = resize(w.file, end)
	}
	if w.ranOut(err) {
		return errDiskFull
	}
	return err
}

// publish shows readers a group that is committed.
func (w *writer) publish(g *group, at, size int64) {
	s := w.segment
	s.mu.Lock()
	defer s.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	s.written, w.space.writing = at+size, 0
	s.Size = max(s.Size, s.written)
	moves := g.moves
	for i, r := range g.records {
		s.memory.apply(r, slot{uint32(at) + uint32(i), uint32(recordSize(g.bytes[i:]))})
		l := w.table.ledgers[r.ledger]
		if len(moves) > 0 && moves[0].at == i {
			source := moves[0].source
			if moves = moves[1:]; l.move(r.entry, source.Number, s.Number) {
				source.measured.Store(false)
				signal(w.sweep)
				continue
			}
		}
		w.vacate(l, r.displaces())
		w.table.apply(r, s.Number)
		switch r.kind {
		case kindDrop:
			w.settleDrop(r)
		case kindLoss:
			w.suspects.add(r.ledger)
		}
	}
}

// roll moves on to the segment that the preparer has ready.
func (w *writer) roll() error {
	if err := w.sync(); err != nil {
		return err
	}
	select {
	case next := <-w.prepared:
		if next.segment == nil {
			return errDiskFull
		}
		w.retire()
		w.segment, w.file, w.primed = next.segment, next.file, 0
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
	s.End = s.written
	checkpoint := encodeCheckpoint(w.table, s.Number)
	w.mu.Unlock()
	select {
	case w.full <- sealing{s, checkpoint}:
	case <-w.failed:
	}
}
