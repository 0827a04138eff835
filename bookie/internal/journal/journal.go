// Package journal is a bookie's store. It writes the entries of all ledgers once, to segment files that they share,
// and reads them back from there.
//
// Every change is a record. Records are admitted in one order for all callers, and gather in a group, which shares one
// write and one sync. The writer commits the group, by writing it and syncing it if that is due, and only then adds it
// to the table and the index, which are all that readers see. The invariants are:
//
//   - Whatever has been confirmed, read or counted in a length is synced. The one exception is a buffered entry, which
//     is written and has a deadline for its sync. A fence, a copy or the end of its segment syncs it sooner.
//   - A ledger grows only by its next entry, and takes no append once it is fenced.
//   - An entry leaves only when a tombstone deletes its ledger, or as known damage. If entries may have been lost
//     without trace, Length never again gives a sure answer for the runs that wrote them.
//   - The data of a deleted entry is erased from every file. Erasure never changes a live record.
//   - A run never appends to an earlier run's segment. The manifest records where a torn tail was cut, so whatever
//     survives beyond the cut is never read again.
//   - After a failed write or sync, nothing more is written. A full disk does not count as such a failure, because a
//     group's space is allocated before it is written. The journal waits out a shortage of descriptors or memory.
//
// To follow an append, read append.go; to follow a read, read.go. These parts each run on a goroutine of their own:
//
//	writer     writer.go      commits groups, and rolls from one segment to the next (roll.go)
//	preparer   segment.go     makes the next segment for the writer, and keeps the reserve of spare files filled
//	sealer     checkpoint.go  saves the index of each full segment, and then a checkpoint of the table
//	reclaimer  compact.go     frees dead segments, compacts sparse ones, and erases dead entries (erase.go)
//	scrubber   scrub.go       reads everything that is stored, to find damage
//
// The other parts run on their callers' goroutines. Each part's comment says what guards its fields.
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
	"github.com/quire-mq/quire/internal/wake"
)

// The journal's refusals match one of these. Any other error comes from the disk or the context, and says nothing
// about the data.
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

// Options configure a journal. All but MaxDisk are required.
type Options struct {
	FS disk.FS
	// Dir must exist, and the caller must have locked it.
	Dir string
	// SegmentSize is the size at which a segment is full. Its last group may run past that.
	SegmentSize int64
	// MaxDisk is how much the files may take together, or 0 for no limit.
	MaxDisk int64
	// EraseInterval is how often dead entries are erased. An entry is gone by the end of the third pass after it dies.
	EraseInterval time.Duration
	Logger        *slog.Logger
	// OnSync is told how many bytes each sync covered, and how long it took.
	OnSync func(bytes int64, took time.Duration)
}

// A Journal is safe for concurrent use.
type Journal struct {
	*state
	Runs   *Runs
	Damage *DamageReports

	admission  *admission
	queue      *writeQueue
	writer     *writer
	reader     *reader
	store      *segmentStore
	stateFiles *stateFiles
	space      *space

	workers     sync.WaitGroup
	stopWorkers context.CancelFunc
}

// state is what all the parts of a journal share. Each of them embeds it.
type state struct {
	Counts      Counts
	segmentSize int64
	logger      *slog.Logger
	dir         *directory
	// wakeReclaimer is signalled when a segment may have lost entries.
	wakeReclaimer wake.Signal
	// wakeRoll asks the writer to end a segment for the eraser.
	wakeRoll wake.Signal
	// failed is closed when failure is set.
	failed chan struct{}

	// mu is the journal's lock. It guards the fields below, and those of any part whose comment says so. It is never
	// held during I/O, and is taken after the locks of segments and files.
	mu       sync.Mutex
	history  History
	table    *table
	segments segmentList
	// checkpointed is the last segment that the saved checkpoint covers.
	checkpointed int64
	// endThrough is the last segment that the writer is to end without waiting for it to fill.
	endThrough int64
	// failure is the write or sync error that has made the journal read-only.
	failure error
}

// Open recovers the journal in a directory, or creates one.
func Open(opts Options) (*Journal, error) {
	st := &state{
		segmentSize:   opts.SegmentSize,
		logger:        opts.Logger,
		dir:           &directory{root: opts.Dir, fs: opts.FS, readFS: opts.FS},
		wakeReclaimer: wake.NewSignal(),
		wakeRoll:      wake.NewSignal(),
		failed:        make(chan struct{}),
		table:         newTable(),
	}
	j := &Journal{state: st}
	j.space = &space{state: st, maxDisk: opts.MaxDisk, reserve: reserve{dir: st.dir, spareSize: opts.SegmentSize}}
	j.queue = &writeQueue{state: st, space: j.space, pending: newGroup(nil), wakeWriter: wake.NewSignal()}
	j.space.queuedBytes = j.queue.bytes
	j.admission = &admission{state: st, ledgers: make(map[int64]*writeState)}
	j.store = &segmentStore{state: st, space: j.space, reindexed: wake.NewSignal()}
	j.stateFiles = &stateFiles{state: st, space: j.space}
	j.stateFiles.manifest.name, j.stateFiles.checkpoint.name = manifestFile, checkpointFile
	j.Damage = &DamageReports{state: st, queued: make(map[int64]bool)}
	j.Runs = &Runs{state: st, files: j.stateFiles, damage: j.Damage}
	j.reader = &reader{state: st, store: j.store, admission: j.admission, queue: j.queue, damage: j.Damage}
	j.reader.health.state = st
	if err := j.recover(); err != nil {
		return nil, err
	}
	j.startWorkers(opts)
	return j, nil
}

func (j *Journal) startWorkers(opts Options) {
	ctx, cancel := context.WithCancel(context.Background())
	j.stopWorkers = cancel
	j.dir.retryShortages(ctx, j.logger)

	var (
		prepared   = make(chan preparedSegment)          // from the preparer to the writer
		full       = make(chan fullSegment, sealBacklog) // from the writer to the sealer
		freed      = wake.NewSignal()                    // from the reclaimer to the preparer
		writerDone = make(chan struct{})
	)
	j.writer = &writer{
		state: j.state, queue: j.queue, admission: j.admission, space: j.space, damage: j.Damage,
		onSync: opts.OnSync, prepared: prepared, full: full,
	}
	preparer := &preparer{state: j.state, space: j.space, files: j.stateFiles}
	sealer := &sealer{state: j.state, space: j.space, store: j.store, files: j.stateFiles}
	reclaimer := &reclaimer{state: j.state, space: j.space, store: j.store, files: j.stateFiles, freed: freed}
	j.workers.Go(func() {
		defer close(writerDone)
		j.writer.run(ctx)
	})
	j.workers.Go(func() { preparer.run(prepared, freed, writerDone) })
	j.workers.Go(func() { sealer.run(full) })
	j.workers.Go(func() { reclaimer.run(ctx, newCompactor(j), newEraser(j, opts.EraseInterval)) })
}

// Close commits what is pending and seals the last segment, so that the next Open has nothing to replay.
func (j *Journal) Close() {
	j.mu.Lock()
	j.queue.closed = true
	j.mu.Unlock()
	j.stopWorkers()
	j.workers.Wait()
	j.Runs.end()
}

// ReadOnlyErr returns why the journal takes no more writes in this run, or nil.
func (st *state) ReadOnlyErr() error {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.failure
}

// checkWrite makes the journal read-only if a write or sync has failed, and reports whether it succeeded. A retry would
// be unsafe: the kernel may have dropped the pages that it could not write, and would then report success.
func (st *state) checkWrite(err error) bool {
	if err == nil {
		return true
	}
	st.mu.Lock()
	first := st.failure == nil
	if first {
		st.failure = fmt.Errorf("%w: %w", ErrReadOnly, err)
		close(st.failed)
	}
	st.mu.Unlock()
	if first {
		st.logger.Error("the disk failed a write; read-only until restarted", "error", err)
	}
	return false
}

// Shortage returns an error while a lack of space, descriptors or memory holds up appends and repairs.
func (j *Journal) Shortage() error { return j.space.anyShortage() }

// Unsynced returns how many bytes have been written and not yet synced.
func (j *Journal) Unsynced() int64 { return j.writer.unsynced.Load() }

// Hung reports whether the current write or sync has taken longer than limit.
func (j *Journal) Hung(limit time.Duration) bool {
	since := j.writer.busySince.Load()
	return since != nil && time.Since(*since) > limit
}

// Counts are running totals, for metrics.
type Counts struct {
	CompactedBytes, ErasedBytes, ScrubbedBytes, ScrubPasses, FreedSegments, DamagedEntries atomic.Int64
}

// Usage is how much a journal holds.
type Usage struct {
	// Bytes is the size of all its files. Free is how much more the disk and MaxDisk allow.
	Bytes, Free       int64
	Segments, Ledgers int
	// Damaged counts the ledgers that are queued to be reported as damaged.
	Damaged int
	// LastLedger is the highest id among the ledgers that the journal has held since it was opened.
	LastLedger int64
}

// Usage does no I/O.
func (j *Journal) Usage() Usage {
	j.mu.Lock()
	defer j.mu.Unlock()
	return Usage{
		Bytes:      j.space.used(),
		Free:       j.space.free,
		Segments:   len(j.segments),
		Ledgers:    len(j.table.ledgers),
		Damaged:    len(j.Damage.queue),
		LastLedger: j.table.lastLedger,
	}
}
