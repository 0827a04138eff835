// Package journal is a bookie's store: the entries of all its ledgers, written
// once, to segment files that they share.
//
// Every change is a record. It is admitted to the pending group, in one order
// for all callers; the writer commits that group; and only then does
// it reach the table and the index, which are all that readers see. So:
//
//   - Whatever has been confirmed, read or counted in a length is synced. The one
//     exception is a buffered entry, which is written and has a sync to come. A
//     fence or a copy brings that forward, and a segment ends only once it is synced.
//   - A copy grows only by its next entry, and by no append once it is fenced.
//   - An entry leaves only with its ledger, by a tombstone, or as known damage.
//     Where entries may have gone without trace, the journal is unsure for good.
//   - A run never writes to an earlier run's segment. The manifest records where
//     a torn tail was cut, so what survives beyond the cut is never read again.
//   - After a failed write or sync, nothing more is written. A group is given its
//     space before it is written, so a full disk fails none. A shortage of
//     descriptors or memory is waited out.
//
// Four goroutines do the work. The writer commits groups. The preparer has the
// next segment ready for it, and holds space back. The sealer saves the index of
// each full segment, and then a checkpoint of the table. The reclaimer frees dead
// segments and compacts sparse ones.
package journal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

// The journal's refusals match one of these. Any other error is the disk's or
// the context's, and says nothing of the data.
var (
	ErrFenced     = errors.New("the ledger is fenced")
	ErrOutOfOrder = errors.New("not the ledger's next entry")
	ErrBelowFloor = errors.New("the ledger is too old to be written here")
	ErrInvalid    = errors.New("invalid request")
	ErrNoEntry    = errors.New("no such entry")
	ErrDamaged    = errors.New("damaged")
	ErrReadOnly   = errors.New("read-only")
	ErrClosed     = errors.New("the bookie is stopping")
)

// Options are all required, but for MaxDisk.
type Options struct {
	FS disk.FS
	// Dir exists, and the caller has locked it.
	Dir string
	// SegmentSize is where a segment is full. Its last group may run past that.
	SegmentSize int64
	// MaxDisk is how much the files may take together, or 0 for no limit.
	MaxDisk int64
	Logger  *slog.Logger
	// Synced is told how many bytes each sync covered, and how long it took.
	Synced func(bytes int64, took time.Duration)

	// readFS is FS as it was given. Readers fail at once for want of a descriptor, since they may be holding others.
	readFS disk.FS
}

// A Journal is safe for concurrent use.
type Journal struct {
	Options
	Counts Counts

	wake      chan struct{}   // to the writer: a record is pending
	prepared  chan prepared   // to the writer, from the preparer
	full      chan sealing    // to the sealer, from the writer
	sweep     chan struct{}   // to the reclaimer: a segment may have lost entries
	freed     chan struct{}   // to the preparer: segments have been freed
	reindexed chan struct{}   // to the scrub: an index may have lost entries
	closing   <-chan struct{} // closed by stop
	failed    chan struct{}   // closed when failure is set
	written   chan struct{}   // closed when the writer has finished
	workers   sync.WaitGroup
	stop      context.CancelFunc

	reserve              reserve
	manifest, checkpoint savedFile
	// savedSize is the size of those two.
	savedSize atomic.Int64

	waiting *waitingFS
	reads   readHealth
	// unsynced counts the bytes that have been written since the last sync.
	unsynced atomic.Int64
	// busySince is when the writer began on the disk, while it has not finished.
	busySince atomic.Pointer[time.Time]

	// mu guards the rest. It is never held while the disk works, and is taken
	// after any other lock.
	mu      sync.Mutex
	history history
	// savedEra is the era in the saved manifest.
	savedEra int64
	// segments is in order of number. Its elements are never overwritten.
	segments []*segment
	// covered is the last segment that the saved checkpoint accounts for.
	covered  int64
	table    *table
	gates    map[int64]*gate
	floor    int64
	suspects suspects
	space    space
	pending  *group
	failure  error
	closed   bool
}

// Open recovers the journal in a directory, or begins one.
func Open(opts Options) (*Journal, error) {
	j := &Journal{
		Options:    opts,
		wake:       make(chan struct{}, 1),
		prepared:   make(chan prepared),
		full:       make(chan sealing, sealBacklog),
		sweep:      make(chan struct{}, 1),
		freed:      make(chan struct{}, 1),
		reindexed:  make(chan struct{}, 1),
		failed:     make(chan struct{}),
		written:    make(chan struct{}),
		table:      newTable(),
		gates:      make(map[int64]*gate),
		pending:    newGroup(nil),
		manifest:   savedFile{name: manifestFile},
		checkpoint: savedFile{name: checkpointFile},
		suspects:   suspects{queued: make(map[int64]bool)},
	}
	j.reserve.Options, j.readFS = &j.Options, opts.FS
	if err := j.recover(); err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	j.closing, j.stop = life.Done(), stop
	j.waiting = &waitingFS{FS: opts.FS, ctx: life, logger: opts.Logger}
	j.FS = j.waiting
	j.workers.Go((&writer{Journal: j}).run)
	j.workers.Go((&preparer{Journal: j}).run)
	j.workers.Go(j.seal)
	j.workers.Go(func() { j.reclaim(life) })
	return j, nil
}

// Close commits what is pending and seals the last segment, so that the next
// Open has nothing to replay.
func (j *Journal) Close() {
	j.mu.Lock()
	j.closed = true
	j.mu.Unlock()
	j.stop()
	j.workers.Wait()
	j.endRun()
}

// ReadOnly returns why the journal takes no more writes in this run, or nil.
func (j *Journal) ReadOnly() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failure
}

// Unsynced returns how many bytes have been written and not synced.
func (j *Journal) Unsynced() int64 { return j.unsynced.Load() }

// Hung reports whether one write or sync has been going on for so long.
func (j *Journal) Hung(limit time.Duration) bool {
	since := j.busySince.Load()
	return since != nil && time.Since(*since) > limit
}

// check turns the journal read-only if a write or sync has failed, and reports
// whether all is well. Trying again would be no use: the kernel may have dropped
// what it could not write, and would then report success.
func (j *Journal) check(err error) bool {
	if err == nil {
		return true
	}
	j.mu.Lock()
	first := j.failure == nil
	if first {
		j.failure = fmt.Errorf("%w: %w", ErrReadOnly, err)
		close(j.failed)
	}
	j.mu.Unlock()
	if first {
		j.Logger.Error("the disk failed a write; read-only until restarted", "error", err)
	}
	return false
}

// Counts are running totals.
type Counts struct {
	// Compacted and Scrubbed count bytes, and Scrubs the passes that have ended.
	Compacted, Scrubbed, Scrubs atomic.Int64
	// Freed counts segments, and Damaged the entries that were found to be.
	Freed, Damaged atomic.Int64
}

// Usage is how much a journal holds.
type Usage struct {
	// Bytes counts all its files. Free is how much more the disk and MaxDisk allow.
	Bytes, Free int64
	Segments    int
	Ledgers     int
	// Damaged counts the ledgers that are in turn to be reported so.
	Damaged int
}

// Usage does not wait for the disk.
func (j *Journal) Usage() Usage {
	j.mu.Lock()
	defer j.mu.Unlock()
	return Usage{
		Bytes:    j.footprint(),
		Free:     j.space.free,
		Segments: len(j.segments),
		Ledgers:  len(j.table.ledgers),
		Damaged:  len(j.suspects.queue),
	}
}

// signal wakes the goroutine that waits on a channel with room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
