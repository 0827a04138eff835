package journal

// This file has the segments: the list of them, access to their files and indexes, and the making of new ones.

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/wake"
)

// A segment is one file of the journal, and its index. It keeps neither open, so the limit on file descriptors does
// not limit the number of segments.
type segment struct {
	// The id never changes. The journal's lock guards the rest of segmentInfo, written and hasGarbage.
	segmentInfo
	// written is the offset that the writer has reached.
	written int64
	// hasGarbage is set if the file had old contents when it became this segment, or if an entry in it has since died.
	hasGarbage bool
	// missing is set when a read finds that the file is gone, so that the writer moves to another segment.
	missing atomic.Bool
	// indexSize is the size of the index's file.
	indexSize atomic.Int64

	// liveEntries counts the live entries, and liveBytes is what they would take if they were rewritten. Both are out
	// of date unless measured is set. retryAt is when to try the segment again after a failure. eraseDue is true until
	// the eraser's pass has dealt with the segment. All four belong to the reclaimer's goroutine.
	liveEntries, liveBytes int64
	retryAt                time.Time
	eraseDue               bool
	measured               atomic.Bool

	// indexMu guards memoryIndex, which is nil once the index is in its file.
	indexMu     sync.RWMutex
	memoryIndex memoryIndex
	// rebuildMu is held while the index is rebuilt, or the segment is truncated or freed.
	rebuildMu sync.Mutex
}

func (s *segment) setMemoryIndex(x memoryIndex) {
	s.indexMu.Lock()
	defer s.indexMu.Unlock()
	s.memoryIndex = x
}

// A segmentList is in order of number. Its elements are never overwritten, so a list that was read under the journal's
// lock may be used after the lock is released.
type segmentList []*segment

// between returns the segments whose numbers are in [from, to].
func (l segmentList) between(from, to int64) segmentList {
	above := func(number int64) int {
		return sort.Search(len(l), func(i int) bool { return l[i].Number > number })
	}
	return l[above(from-1):above(to)]
}

func (l segmentList) has(number int64) bool { return len(l.between(number, number)) > 0 }

func (st *state) listSegments() segmentList {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.segments
}

func (st *state) unlistSegments(remove func(*segment) bool) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.segments = slices.DeleteFunc(slices.Clone(st.segments), remove)
}

// A segmentStore opens segments and their indexes for as long as one call needs them, and rebuilds an index that is
// bad. It is safe for concurrent use: each segment's own locks guard its index.
type segmentStore struct {
	*state
	space *space
	// reindexed tells the scrubber that a rebuilt index may lack entries which the table has.
	reindexed wake.Signal
}

// withScanner calls use with a scanner of a segment. A missing file is scanned as an empty one.
func (ss *segmentStore) withScanner(id segmentID, use func(*scanner) error) error {
	err := ss.dir.withSegment(id.Number, func(file disk.File) error {
		size, err := file.Size()
		if err != nil {
			return err
		}
		return use(newScanner(file, size, id))
	})
	if isMissing(err) {
		err = use(newScanner(bytes.NewReader(nil), 0, id))
	}
	if err != nil {
		return fmt.Errorf("segment %d: %w", id.Number, err)
	}
	return nil
}

// withIndex calls use with a segment's index. If that is missing or damaged, it rebuilds it and calls use again.
func (ss *segmentStore) withIndex(s *segment, use func(index) error) error {
	if err := ss.tryIndex(s, use); !errors.Is(err, errBadIndex) {
		return err
	}
	return ss.withIndexRebuiltOn(s, use, func(err error) bool { return errors.Is(err, errBadIndex) })
}

// withIndexRebuiltOn is withIndex, but the caller says which errors call for a rebuild.
func (ss *segmentStore) withIndexRebuiltOn(s *segment, use func(index) error, bad func(error) bool) error {
	s.rebuildMu.Lock()
	defer s.rebuildMu.Unlock()
	// Another reader may have rebuilt the index meanwhile, or the segment may have been freed.
	if err := ss.tryIndex(s, use); !bad(err) {
		return err
	}
	ss.logger.Warn("an index is missing or damaged; making it again", "segment", s.Number)
	if err := ss.rebuildIndex(s); err != nil {
		return err
	}
	return ss.tryIndex(s, use)
}

func (ss *segmentStore) tryIndex(s *segment, use func(index) error) error {
	s.indexMu.RLock()
	if s.memoryIndex != nil {
		defer s.indexMu.RUnlock()
		return use(s.memoryIndex)
	}
	s.indexMu.RUnlock()
	err := ss.dir.withFile(ss.dir.pathOf(s.Number, indexSuffix), func(file disk.File) error {
		x, err := openFileIndex(file, s.segmentID)
		if err != nil {
			return err
		}
		return use(x)
	})
	if isMissing(err) {
		return errBadIndex
	}
	return err
}

// rebuildIndex makes a sealed segment's index from its records. If the disk takes no writes, the index stays in
// memory, so that reads go on.
func (ss *segmentStore) rebuildIndex(s *segment) error {
	x := make(memoryIndex)
	err := ss.withScanner(s.segmentID, func(scan *scanner) error {
		_, err := scan.replay(s.End, true, x.apply)
		return err
	})
	if err != nil {
		return err
	}
	s.setMemoryIndex(x)
	if ss.ReadOnlyErr() == nil {
		ss.checkWrite(ss.saveIndex(s, x))
	}
	s.measured.Store(false)
	ss.reindexed.Notify()
	return nil
}

// saveIndex moves a complete index to its file. If the disk is full, the index stays in memory.
func (ss *segmentStore) saveIndex(s *segment, x memoryIndex) error {
	data := x.encode(s.segmentID)
	if err := ss.space.replaceFile(ss.dir.pathOf(s.Number, indexSuffix), data); disk.IsFull(err) {
		s.setMemoryIndex(x)
		return nil
	} else if err != nil {
		return err
	}
	s.indexSize.Store(int64(len(data)))
	s.setMemoryIndex(nil)
	return nil
}

// truncateTail cuts off what lies past the end of a checkpointed segment: a torn write, unused space, or the old
// contents of a reused file. Before the checkpoint, recovery could take the shorter file for damage. Only recovery and
// then the reclaimer change such a segment's size.
func (ss *segmentStore) truncateTail(s *segment) error {
	if s.Size <= s.End {
		return nil
	}
	s.rebuildMu.Lock()
	defer s.rebuildMu.Unlock()
	err := ss.dir.change(ss.dir.pathOf(s.Number, segmentSuffix), func(file disk.File) error {
		size, err := file.Size()
		if err != nil {
			return err
		}
		return file.Truncate(min(size, s.End))
	})
	if err != nil {
		return err
	}
	ss.mu.Lock()
	defer ss.mu.Unlock()
	s.Size = s.End
	return nil
}

// An extent is consecutive entries of a ledger whose newest records are in one segment.
type extent struct {
	ledger int64
	// stored identifies this copy of the ledger, in case it is deleted and the ledger is then copied here again.
	stored *storedLedger
	interval
	segment *segment
}

// walkLive visits the live extents of a segment, each with the row of the index that contains it.
func (ss *segmentStore) walkLive(s *segment, x index, visit func(row, extent) error) error {
	return x.walk(func(r row) error {
		ss.mu.Lock()
		l := ss.table.ledgers[r.ledger]
		live := l.liveIn(s.Number, r.interval)
		ss.mu.Unlock()
		for _, entries := range live {
			if err := visit(r, extent{r.ledger, l, entries, s}); err != nil {
				return err
			}
		}
		return nil
	})
}

// findUnindexed returns, by ledger, the entries that the table has and no index does. If the journal is in use, some
// of them may only have moved meanwhile. It calls pace with the size of each index that it has read.
func (ss *segmentStore) findUnindexed(pace func(bytes int64) error) (map[int64]entrySet, error) {
	spans := ss.listSpans()
	unindexed := make(map[int64]entrySet)
	// A span's rows usually come in order. Its entries below next have been either found or put in unindexed.
	advance := func(s *ledgerSpan, to int64) {
		if s.next < to {
			unindexed[s.ledger] = unindexed[s.ledger].with(interval{s.next, to})
			s.next = to
		}
	}
	for _, segment := range ss.listSegments() {
		var rows int64
		err := ss.withIndex(segment, func(x index) error {
			return x.walk(func(r row) error {
				rows++
				for s := range spans.overlapping(r) {
					if !s.reaches(segment.Number) {
						continue
					}
					found := s.intersect(r.interval)
					advance(s, found.first)
					s.next = max(s.next, found.limit)
					if skipped, ok := unindexed[r.ledger]; ok {
						unindexed[r.ledger] = skipped.without(found)
					}
				}
				return nil
			})
		})
		if err == nil {
			err = pace(rows * rowSize)
		}
		if err != nil {
			return nil, err
		}
	}
	for i := range spans {
		advance(&spans[i], spans[i].limit)
	}
	return unindexed, nil
}

// A spanList is a copy of the table's spans, in order of ledger and entry. It takes a third of the table's memory.
type spanList []ledgerSpan

type ledgerSpan struct {
	span
	ledger, next int64
}

// ledgersPerLock is how many ledgers listSpans copies before it lets appends have the journal's lock.
const ledgersPerLock = 4096

// listSpans may leave out the ledgers that are added meanwhile.
func (st *state) listSpans() spanList {
	st.mu.Lock()
	count := len(st.table.ledgers)
	st.mu.Unlock()
	spans := make(spanList, 0, count+count/16)
	copied := 0
	st.mu.Lock()
	for id, l := range st.table.ledgers {
		for _, s := range l.spans {
			spans = append(spans, ledgerSpan{s, id, s.first})
		}
		if copied++; copied%ledgersPerLock == 0 {
			st.mu.Unlock()
			runtime.Gosched()
			st.mu.Lock()
		}
	}
	st.mu.Unlock()
	slices.SortFunc(spans, func(a, b ledgerSpan) int {
		return cmp.Or(cmp.Compare(a.ledger, b.ledger), cmp.Compare(a.first, b.first))
	})
	return spans
}

// overlapping yields the spans that have any of a row's entries.
func (l spanList) overlapping(r row) iter.Seq[*ledgerSpan] {
	return func(yield func(*ledgerSpan) bool) {
		i := sort.Search(len(l), func(i int) bool {
			return l[i].ledger > r.ledger || l[i].ledger == r.ledger && l[i].limit > r.first
		})
		for i < len(l) && l[i].ledger == r.ledger && l[i].first < r.limit && yield(&l[i]) {
			i++
		}
	}
}

// A preparedSegment is allocated and listed, and its file is open. The zero value means that there is no room for one.
type preparedSegment struct {
	segment *segment
	file    disk.File
}

// The preparer keeps one segment ready, so that the writer rolls without waiting. It also measures the free space and
// refills the reserve. Its fields belong to its goroutine.
type preparer struct {
	*state
	space *space
	files *stateFiles
	next  preparedSegment
	// listed is true once the saved manifest has the next segment. Only then may the writer have it.
	listed bool
}

func (p *preparer) run(prepared chan<- preparedSegment, freed, writerDone <-chan struct{}) {
	defer p.discardNext()
	tick := time.NewTicker(spaceInterval)
	defer tick.Stop()
	for p.ReadOnlyErr() == nil && p.space.checkRetryableWrite(p.prepare()) &&
		p.space.checkRetryableWrite(p.space.refillReserve()) {
		var offer preparedSegment
		if p.listed {
			offer = p.next
		}
		select {
		case prepared <- offer:
			if p.listed {
				p.next, p.listed = preparedSegment{}, false
			}
		case <-freed:
		case <-tick.C:
		case <-writerDone:
			return
		}
	}
}

func (p *preparer) prepare() (err error) {
	if p.next.segment == nil {
		p.next, err = p.newSegment()
	}
	if err == nil && !p.listed {
		err = p.files.saveManifest()
		p.listed = err == nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.space.prepareFailed = err != nil
	return err
}

// newSegment makes the next segment. It makes a smaller one rather than take the last of the disk.
func (p *preparer) newSegment() (preparedSegment, error) {
	size := p.segmentSize
	if free, err := p.dir.free(); err == nil {
		size = min(size, free+p.space.reserve.bytes.Load()-p.space.compactionFloor())
	}
	if size < p.segmentSize/4 {
		return preparedSegment{}, syscall.ENOSPC
	}
	var nonce [8]byte
	_, _ = rand.Read(nonce[:]) // It never fails.
	p.mu.Lock()
	p.history.LastSegment++
	info := segmentInfo{segmentID: segmentID{p.history.LastSegment, be.Uint64(nonce[:])}, Size: size}
	p.mu.Unlock()

	path := p.dir.pathOf(info.Number, segmentSuffix)
	file, stale, err := p.space.reserve.take(path)
	if err != nil {
		return preparedSegment{}, err
	}
	if err := p.format(file, info); err != nil {
		_ = file.Close()
		if disk.IsFull(err) {
			err = cmp.Or(p.space.reserve.recycle(path), err)
		}
		return preparedSegment{}, err
	}
	s := &segment{segmentInfo: info, written: firstGroup, hasGarbage: stale, memoryIndex: make(memoryIndex)}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.segments = append(p.segments, s)
	return preparedSegment{s, file}, nil
}

// format makes a file an empty segment. That must be durable before the segment is listed, since recovery takes a
// listed file that is short or missing for damage.
func (p *preparer) format(file disk.File, info segmentInfo) error {
	// The file has left the reserve and is not yet listed, so none of its size is counted as used.
	if err := p.space.fitWithinLimit(info.Size); err != nil {
		return err
	}
	// A spare that was growing during a crash may have its size without its blocks.
	if err := p.space.drawOnReserve(0, func() error { return file.Allocate(info.Size) }); err != nil {
		return err
	}
	if err := file.Truncate(info.Size); err != nil {
		return err
	}
	if _, err := file.WriteAt(info.header(), 0); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	return p.dir.sync()
}

// discardNext unlists the segment that was never used, so that recovery need not scan its file.
func (p *preparer) discardNext() {
	if p.next.segment == nil {
		return
	}
	_ = p.next.file.Close()
	p.unlistSegments(func(s *segment) bool { return s == p.next.segment })
	_ = p.files.saveManifest() // It logs a failure of the disk itself.
}
