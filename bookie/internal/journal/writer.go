package journal

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// idleTime is how long after a sync the writer waits for another group before it writes a sync marker.
	idleTime = 100 * time.Millisecond
	// Buffered entries are written back in steps of writeBackBytes, so that their sync has little left to do.
	writeBackBytes = 2 << 20
	// The first write to an allocated block changes the file system's metadata, and a sync waits for that too. So a
	// group under smallGroup that reaches such blocks also zeroes the next zeroAheadBytes, for the groups that follow.
	smallGroup     = 32 << 10
	zeroAheadBytes = 256 << 10
	// Groups reach largeGroup under heavy load, and are then written by direct I/O. Copying them to the page cache
	// would take more processor time than all the bookie's other work.
	largeGroup = 256 << 10
)

// The writer commits one group at a time. Its fields belong to its goroutine, and others read only the atomics.
type writer struct {
	*state
	queue     *writeQueue
	admission *admission
	space     *space
	damage    *DamageReports
	onSync    func(bytes int64, took time.Duration)
	prepared  <-chan preparedSegment
	full      chan<- fullSegment

	// unsynced counts the bytes written since the last sync.
	unsynced atomic.Int64
	// busySince is when the current write or sync began, or nil if there is none.
	busySince atomic.Pointer[time.Time]

	// segment and file are nil until the first group.
	segment *segment
	file    disk.File
	// zeroed is the offset up to which zeros have been written ahead.
	zeroed int64
	synced position
	// deadline is when the buffered entries must be synced, or zero if there are none.
	deadline time.Time
	// needsMarker is true while no durable group records the last sync.
	needsMarker          bool
	syncTimer, idleTimer *time.Timer
	// buffer is the memory of the group that was written last. It is reused for the group after the pending one.
	buffer []byte
}

func (w *writer) run(ctx context.Context) {
	defer close(w.full)
	w.syncTimer, w.idleTimer = time.NewTimer(idleTime), time.NewTimer(idleTime)
	defer w.syncTimer.Stop()
	defer w.idleTimer.Stop()
	for {
		select {
		case <-w.queue.wakeWriter:
			w.commitPending()
		case <-w.syncTimer.C:
			w.unlessFailed(w.syncBuffered)
		case <-w.idleTimer.C:
			w.unlessFailed(w.writeSyncMarker)
		case <-w.wakeRoll:
			w.unlessFailed(w.rollEarly)
		case <-ctx.Done():
			w.commitPending()
			w.unlessFailed(w.syncBuffered)
			w.unlessFailed(w.writeSyncMarker)
			w.endSegment()
			return
		}
	}
}

func (w *writer) unlessFailed(write func() error) {
	if w.ReadOnlyErr() == nil {
		w.checkWrite(write())
	}
}

// commitPending writes the pending group, and then confirms it or fails it.
func (w *writer) commitPending() {
	g, err := w.queue.take(w.buffer)
	if g == nil {
		return
	}
	close(g.taken)
	if err == nil && g.empty() {
		// A group without records comes from syncLedger, which asks only for a sync.
		err = w.syncBuffered()
	} else if err == nil {
		err = w.write(g)
	}
	if errors.Is(err, errDiskFull) {
		w.refuseForSpace(g)
	} else if err != nil {
		w.checkWrite(err) // This makes the journal read-only.
		g.completion.err = w.ReadOnlyErr()
	}
	close(g.completion.done)
	w.buffer = g.bytes
	if cap(w.buffer) > 2*groupLimit {
		w.buffer = nil // A rare huge entry must not pin its memory.
	}
}

// write allocates a group's space, writes it, syncs it if that is due, and shows it to readers.
func (w *writer) write(g *group) error {
	if err := w.allocate(int64(len(g.bytes))); err != nil {
		return err
	}
	at := w.segment.written
	padded := appendPadding(g.bytes, paddingSize(at, int64(len(g.bytes))))
	size := int64(len(padded))
	g.bytes = padded[:len(g.bytes)]
	finishGroup(padded, w.segment.segmentID, at, w.synced)
	w.busySince.Store(new(time.Now()))
	defer w.busySince.Store(nil)
	if err := w.writeAt(padded, at, g.needsSync); err != nil {
		return err
	}
	deadline := sooner(w.deadline, g.deadline)
	// The manifest will record the segment's size, so a size that has grown must be durable first.
	if g.needsSync || at+size > w.segment.Size || !time.Now().Before(deadline) {
		if err := w.syncTo(at + size); err != nil {
			return err
		}
	} else {
		w.syncLater(at, size, deadline)
	}
	w.publish(g, at, size)
	return nil
}

// writeAt writes a group in the way that suits its size.
func (w *writer) writeAt(group []byte, at int64, needsSync bool) error {
	if len(group) >= largeGroup {
		return w.file.WriteDirect(group, at)
	}
	_, err := w.file.WriteAt(group, at)
	end := at + int64(len(group))
	if err == nil && needsSync && len(group) < smallGroup && end > w.zeroed && end < w.segment.Size {
		w.zeroed = min(end+zeroAheadBytes, w.segment.Size)
		_, err = w.file.WriteAt(make([]byte, w.zeroed-end), end)
	}
	return err
}

// syncTo syncs the segment, which has been written up to end.
func (w *writer) syncTo(end int64) error {
	began := time.Now()
	if err := w.file.Sync(); err != nil {
		return err
	}
	w.onSync(w.unsynced.Swap(0)+end-w.segment.written, time.Since(began))
	w.synced = position{w.segment.Number, end}
	w.deadline = time.Time{}
	w.needsMarker = true
	w.syncTimer.Stop()
	w.idleTimer.Reset(idleTime)
	return nil
}

// syncLater arranges for a buffered group, which has been written, to be synced by the deadline.
func (w *writer) syncLater(at, size int64, deadline time.Time) {
	w.unsynced.Add(size)
	if deadline != w.deadline {
		w.deadline = deadline
		w.syncTimer.Reset(time.Until(deadline))
	}
	if from, to := at/writeBackBytes*writeBackBytes, (at+size)/writeBackBytes*writeBackBytes; from < to {
		w.file.WriteBack(from, to-from)
	}
}

func (w *writer) syncBuffered() error {
	if w.unsynced.Load() == 0 {
		return nil
	}
	w.busySince.Store(new(time.Now()))
	defer w.busySince.Store(nil)
	return w.syncTo(w.segment.written)
}

// publish adds a committed group to the segment's index and to the table, where readers find it.
func (w *writer) publish(g *group, at, size int64) {
	s := w.segment
	s.indexMu.Lock()
	defer s.indexMu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	s.written = at + size
	s.Size = max(s.Size, s.written)
	w.queue.writing = 0
	moves := g.moves
	for i, r := range g.records {
		s.memoryIndex.apply(r, slot{uint32(at) + uint32(i), uint32(recordSize(g.bytes[i:]))})
		if r.kind == kindEntry {
			s.Unerased++
		}
		l := w.table.ledgers[r.ledger]
		if len(moves) > 0 && moves[0].at == i {
			source := moves[0].source
			moves = moves[1:]
			if l.move(r.entry, source.Number, s.Number) {
				source.measured.Store(false)
				w.wakeReclaimer.Notify()
				continue
			}
		}
		w.noteGarbage(l, r.supersedes())
		w.table.apply(r, s.Number)
		switch r.kind {
		case kindTombstone:
			w.admission.finishDelete(r)
		case kindLoss:
			w.damage.enqueue(r.ledger)
		}
	}
}

// writeSyncMarker writes an empty group to record the last sync, unless a later group has recorded it or there is no
// room. Without that record, recovery could not tell that the bytes were synced, and would mistake damage to them for a
// torn write.
func (w *writer) writeSyncMarker() error {
	if !w.needsMarker {
		return nil
	}
	// The marker's own sync must cover nothing else, or it would need a marker in turn.
	if err := w.syncBuffered(); err != nil {
		return err
	}
	g := newGroup(nil)
	g.needsSync = true
	err := w.write(g)
	w.needsMarker = false
	if errors.Is(err, errDiskFull) {
		w.refuseForSpace(g)
		return nil
	}
	return err
}

// refuseForSpace fails a group that there is no room for, and also the pending group, whose records follow on from it.
// Nothing of either was written, so the journal stays writable.
func (w *writer) refuseForSpace(g *group) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.space.stopAppends(errDiskFull)
	next := w.queue.pending
	w.queue.pending = newGroup(nil)
	w.queue.writing = 0
	for _, g := range []*group{g, next} {
		for _, r := range g.records {
			w.admission.rollBack(r.ledger)
		}
		g.completion.err = errDiskFull
	}
	close(next.taken)
	close(next.completion.done)
}
