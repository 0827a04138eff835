package journal

import (
	"context"
	"time"
)

// groupLimit is the size at which the pending group admits no more callers. It
// is large enough that writing a group takes longer than a sync's fixed cost.
const groupLimit = 4 << 20

// A Commit is the fate of a group of records. A nil one has succeeded.
type Commit struct {
	done chan struct{}
	err  error
}

// Wait returns nil once the records, and all that were admitted before them, are
// synced, or only written if they are buffered. After an error they may or may not be found by the next run.
func (c *Commit) Wait(ctx context.Context) error {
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

// A group is records that share one write.
type group struct {
	// urgent says that its commit waits for a sync. Otherwise one is due by the deadline.
	urgent   bool
	deadline time.Time
	// bytes is as it will be written, but for what signGroup fills in.
	bytes []byte
	// moves are those of its records that compaction wrote, in order.
	moves  []moved
	commit *Commit
	// taken is closed when the writer takes the group, which makes room.
	taken chan struct{}
}

// A moved record lies at an offset of its group, and was read from the source.
// Recovery does without knowing that, and only makes more spans for it.
type moved struct {
	at     int
	source *segment
}

func newGroup(buffer []byte) *group {
	return &group{
		bytes:  append(buffer[:0], make([]byte, groupHeaderSize)...),
		commit: &Commit{done: make(chan struct{})},
		taken:  make(chan struct{}),
	}
}

func (g *group) empty() bool { return len(g.bytes) == groupHeaderSize }

// records yields each record with its offset in the group.
func (g *group) records(yield func(int, record) bool) {
	for i := groupHeaderSize; i < len(g.bytes) && yield(i, recordAt(g.bytes[i:])); {
		i += recordSize(g.bytes[i:])
	}
}

// admit waits for room in the pending group, and calls add with the lock held.
func (j *Journal) admit(ctx context.Context, add func() error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	for {
		if err := j.writable(); err != nil {
			return err
		}
		if j.pending.empty() || int64(len(j.pending.bytes)) < min(groupLimit, j.SegmentSize) {
			return add()
		}
		taken := j.pending.taken
		j.mu.Unlock()
		select {
		case <-taken:
		case <-ctx.Done():
		}
		j.mu.Lock()
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

// writable says why no record may be added. The caller holds the lock.
func (j *Journal) writable() error {
	if j.closed {
		return ErrClosed
	}
	return j.failure
}

// enqueue adds a record to the pending group, to be synced. The caller holds the
// lock, and has found the journal writable.
func (j *Journal) enqueue(r record, data []byte) *Commit { return j.enqueueWithin(r, data, 0) }

// enqueueWithin lets the sync come up to so long after the commit. This is the only
// time that the record's data is copied.
func (j *Journal) enqueueWithin(r record, data []byte, leeway time.Duration) *Commit {
	if j.pending.empty() {
		signal(j.wake)
	}
	if leeway <= 0 {
		j.pending.urgent = true
	} else {
		j.pending.deadline = sooner(j.pending.deadline, time.Now().Add(leeway))
	}
	j.pending.bytes = appendRecord(j.pending.bytes, r, data)
	j.spend(cost(data))
	return j.pending.commit
}

// flush returns a commit that succeeds once all of a ledger's records are synced.
// The caller holds the lock.
func (j *Journal) flush(g *gate) *Commit {
	if !g.buffered {
		return g.last
	}
	if j.closed {
		refused := &Commit{done: make(chan struct{}), err: ErrClosed}
		close(refused.done)
		return refused
	}
	j.pending.urgent = true
	signal(j.wake)
	return j.pending.commit
}

// sooner returns the earlier of two deadlines, of which the zero time is none.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
