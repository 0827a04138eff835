package journal

// This file has what an append does on the caller's goroutine: admission checks each entry, and the writeQueue adds it
// to the pending group. The writer (writer.go) then takes that group, writes it, syncs it, indexes it, and confirms it
// through its Completion.

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/wake"
)

// An Entry is an entry to append.
type Entry struct {
	Ledger, ID int64
	Data       []byte
	// SyncWithin, if above zero, makes the entry buffered: it is confirmed once written, and synced within this time.
	SyncWithin time.Duration
}

// A Refusal says why Append did not admit the entry at Index.
type Refusal struct {
	Index int
	Err   error
}

// Append admits entries and copies their bytes, waiting only if the queue is full. The completion covers the entries
// that Append does not refuse. If it returns an error, it has admitted none.
func (j *Journal) Append(ctx context.Context, entries []Entry) (completion *Completion, refusals []Refusal, err error) {
	var size int64
	for _, e := range entries {
		size += diskCost(e.Data)
	}
	err = j.queue.whenReady(ctx, func() error {
		if err := j.space.checkRoom(size, false); err != nil {
			return err
		}
		for i, e := range entries {
			ws, err := j.admission.admit(e)
			if err != nil {
				refusals = append(refusals, Refusal{i, fmt.Errorf("entry %d of ledger %d: %w", e.ID, e.Ledger, err)})
				continue
			}
			// Ledger ids and stamps come from one counter in the metastore. Appends use the ledger's id as their stamp,
			// so any tombstone for the ledger has a higher one.
			r := record{kind: kindEntry, ledger: e.Ledger, entry: e.ID, stamp: e.Ledger}
			// The lock is held, so all the entries join one group, and each returns the same completion.
			completion = j.queue.addWithin(r, e.Data, e.SyncWithin)
			ws.next = e.ID + 1
			ws.last = completion
			ws.buffered = ws.buffered || e.SyncWithin > 0
		}
		return nil
	})
	return completion, refusals, err
}

// A Completion lets callers wait for the outcome of writing a group of records. If it is nil, Wait succeeds.
type Completion struct {
	done chan struct{}
	err  error
}

// Wait returns nil once the records, and all that were admitted before them, are synced, or only written if they are
// buffered. After an error, the next run may or may not find them.
func (c *Completion) Wait(ctx context.Context) error {
	if c == nil {
		return nil
	}
	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// admission decides which record each ledger may take next. Its state need not be saved, because a restart fences every
// ledger: each write set names the bookie's run. The journal's lock guards it, and the callers of its methods hold that
// lock.
type admission struct {
	*state
	// ledgers has the ledgers that this run has written to or fenced.
	ledgers map[int64]*writeState
	// floor is the highest ledger deleted in this run. No ledger with that id or a lower one may begin, so a fenced
	// ledger stays refused after its writeState is dropped.
	floor int64
}

// A writeState is a ledger as it will be once its admitted records are committed.
type writeState struct {
	// next is the id of the entry that must come next. stamp dates this bookie's copy of the ledger: only a tombstone
	// with a higher stamp deletes it.
	next, stamp int64
	fenced      bool
	// appended is true if the ledger's writer began it here, in this run.
	appended bool
	// buffered is true if the ledger has had entries whose completion did not wait for a sync.
	buffered bool
	// deleting is the stamp of a tombstone that is not yet synced, or zero.
	deleting int64
	// last is the completion of the ledger's latest record.
	last *Completion
}

// admit returns the write state of an entry's ledger, or why the entry is refused.
func (a *admission) admit(e Entry) (*writeState, error) {
	if err := checkSize(e.Data); err != nil {
		return nil, err
	}
	ws := a.ledgers[e.Ledger]
	switch {
	case ws != nil && ws.fenced:
		return nil, ErrFenced
	case a.history.fromEarlierEra(e.Ledger):
		return nil, fmt.Errorf("%w: the cluster has since been restored from a backup", ErrBelowFloor)
	case ws != nil && e.ID != ws.next:
		return nil, fmt.Errorf("%w, which is %d", ErrOutOfOrder, ws.next)
	case ws != nil:
		return ws, nil
	case a.table.ledgers[e.Ledger] != nil, e.ID != 0 && a.table.deleted(e.Ledger):
		// The ledger has no write state, so it is left from an earlier run or has been deleted. Either way its writer
		// must stop.
		return nil, ErrFenced
	case e.ID != 0:
		return nil, fmt.Errorf("%w, which is 0", ErrOutOfOrder)
	case e.Ledger <= a.floor || a.table.deleted(e.Ledger): //mutant:floor
		return nil, ErrBelowFloor
	}
	ws = &writeState{stamp: e.Ledger, appended: true}
	a.ledgers[e.Ledger] = ws
	a.history.observeEra(e.Ledger)
	return ws, nil
}

func checkSize(data []byte) error {
	if len(data) > MaxEntry {
		return fmt.Errorf("%w: an entry has %d bytes; the limit is %d", ErrInvalid, len(data), MaxEntry)
	}
	return nil
}

// fence makes admit refuse a ledger from now on, and returns its write state.
func (a *admission) fence(ledger int64) *writeState {
	if a.ledgers[ledger] == nil {
		a.ledgers[ledger] = new(writeState)
		a.rollBack(ledger)
	}
	ws := a.ledgers[ledger]
	ws.fenced = true
	return ws
}

// rollBack sets a ledger's write state to what is committed. A fence stays in place.
func (a *admission) rollBack(ledger int64) {
	ws := a.ledgers[ledger]
	if ws == nil {
		return
	}
	*ws = writeState{fenced: ws.fenced, appended: ws.appended, buffered: ws.buffered}
	if l := a.table.ledgers[ledger]; l != nil {
		ws.next, ws.stamp = l.length, l.stamp
	}
}

// isCurrent reports whether l is the journal's copy of a ledger, with no tombstone queued to delete it.
func (a *admission) isCurrent(ledger int64, l *storedLedger) bool {
	ws := a.ledgers[ledger]
	return l != nil && a.table.ledgers[ledger] == l && (ws == nil || ws.deleting == 0)
}

// finishDelete forgets a ledger whose tombstone is synced, unless a new copy of it has been admitted since.
func (a *admission) finishDelete(tombstone record) {
	ws := a.ledgers[tombstone.ledger]
	if ws == nil || ws.deleting > tombstone.stamp {
		return
	}
	ws.deleting = 0
	if ws.stamp == 0 {
		delete(a.ledgers, tombstone.ledger)
	}
}

// groupLimit is the size at which the pending group makes further callers wait. It is large enough that writing a
// group takes longer than the fixed cost of a sync.
const groupLimit = 4 << 20

// A writeQueue gathers the next group while the writer commits the last. The journal's lock guards it. whenReady,
// commit and take acquire that lock, and the callers of the other methods hold it.
type writeQueue struct {
	*state
	space      *space
	wakeWriter wake.Signal
	pending    *group
	// writing is the size of the group that the writer has taken and not yet indexed.
	writing int64
	closed  bool
}

// A group is the records that share one write.
type group struct {
	// bytes is the group as it will be written, except for what finishGroup fills in.
	bytes []byte
	// needsSync is true if the completion must wait for a sync. Otherwise a sync is due by the deadline.
	needsSync bool
	deadline  time.Time
	// moves lists, in order, the records that compaction added.
	moves      []movedRecord
	completion *Completion
	// taken is closed when the writer takes the group, which makes room in the queue.
	taken chan struct{}
}

// A movedRecord is a record that compaction is moving: at is its offset in the group, and source is the segment that it
// was read from. The source is not written to disk: recovery does without it, at the cost of more spans.
type movedRecord struct {
	at     int
	source *segment
}

func newGroup(buffer []byte) *group {
	return &group{
		bytes:      append(buffer[:0], make([]byte, groupHeaderSize)...),
		completion: &Completion{done: make(chan struct{})},
		taken:      make(chan struct{}),
	}
}

func (g *group) empty() bool { return len(g.bytes) == groupHeaderSize }

// records yields each record with its offset in the group.
func (g *group) records(yield func(int, record) bool) {
	for i := groupHeaderSize; i < len(g.bytes) && yield(i, decodeRecord(g.bytes[i:])); {
		i += recordSize(g.bytes[i:])
	}
}

// whenReady waits for room in the pending group, and then calls add with the journal's lock held.
func (q *writeQueue) whenReady(ctx context.Context, add func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		if err := q.checkWritable(); err != nil {
			return err
		}
		if q.pending.empty() || int64(len(q.pending.bytes)) < min(groupLimit, q.segmentSize) {
			return add()
		}
		taken := q.pending.taken
		q.mu.Unlock()
		select {
		case <-taken:
		case <-ctx.Done():
		}
		q.mu.Lock()
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

// commit is whenReady for a caller that also waits for the completion that add returns.
func (q *writeQueue) commit(ctx context.Context, add func() (*Completion, error)) error {
	var completion *Completion
	err := q.whenReady(ctx, func() (err error) {
		completion, err = add()
		return err
	})
	if err != nil {
		return err
	}
	return completion.Wait(ctx)
}

func (q *writeQueue) checkWritable() error {
	if q.closed {
		return ErrClosed
	}
	return q.failure
}

// add queues a record whose completion waits for a sync. The caller has found the journal writable.
func (q *writeQueue) add(r record, data []byte) *Completion { return q.addWithin(r, data, 0) }

// addWithin copies a record and its data into the pending group. If syncWithin is above zero, the completion need not
// wait for the sync, which is then due within that time.
func (q *writeQueue) addWithin(r record, data []byte, syncWithin time.Duration) *Completion {
	if q.pending.empty() {
		q.wakeWriter.Notify()
	}
	if syncWithin <= 0 {
		q.pending.needsSync = true
	} else {
		q.pending.deadline = sooner(q.pending.deadline, time.Now().Add(syncWithin))
	}
	// Room is left for the group's padding, or adding that could copy the whole group.
	const maxPadding = recordHeaderSize + disk.Block
	q.pending.bytes = appendRecord(slices.Grow(q.pending.bytes, recordHeaderSize+len(data)+maxPadding), r, data)
	q.space.charge(diskCost(data))
	return q.pending.completion
}

// syncLedger returns a completion that succeeds once all of a ledger's records are synced.
func (q *writeQueue) syncLedger(ws *writeState) *Completion {
	if !ws.buffered {
		return ws.last
	}
	if q.closed {
		refused := &Completion{done: make(chan struct{}), err: ErrClosed}
		close(refused.done)
		return refused
	}
	q.pending.needsSync = true
	q.wakeWriter.Notify()
	return q.pending.completion
}

// take returns the pending group, or nil if the group needs neither a write nor a sync. The error is the journal's
// failure, if any. The next group gathers in buffer.
func (q *writeQueue) take(buffer []byte) (*group, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	g := q.pending
	if g.empty() && !g.needsSync {
		return nil, nil
	}
	q.pending = newGroup(buffer)
	if !g.empty() {
		q.writing = int64(len(g.bytes))
	}
	return g, q.failure
}

// bytes returns the size of the records that are admitted and not yet counted in a segment.
func (q *writeQueue) bytes() int64 { return int64(len(q.pending.bytes)) + q.writing }

// sooner returns the earlier of two deadlines. The zero time means no deadline.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
