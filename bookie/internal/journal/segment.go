package journal

import (
	"bytes"
	"errors"
	"fmt"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	segmentSuffix = ".segment"
	indexSuffix   = ".index"
)

// A segment is a file of the journal, and its index. It keeps neither open, so
// the number of segments is not bounded by that of file descriptors.
type segment struct {
	// The listing's label never changes. The journal's lock guards the rest of it.
	listing
	// written is how far the writer has come, and is guarded likewise.
	written int64
	// missing says that the file has been found gone, so the writer must leave it.
	missing atomic.Bool
	// indexSize is that of the index's file.
	indexSize atomic.Int64

	// measured is cleared whenever entries leave the segment.
	measured atomic.Bool
	// live and retry belong to the reclaimer: the bytes that the live entries would
	// take if they were rewritten, and when to try again after a failure.
	live  int64
	retry time.Time

	// mu guards memory, which is the index until that is in its file.
	mu     sync.RWMutex
	memory memoryIndex

	// mending is held while the index is made again or the segment is freed.
	mending sync.Mutex
}

// between returns the segments numbered from `from` to `to`. The caller holds
// the lock, and may keep the result.
func (j *Journal) between(from, to int64) []*segment {
	above := func(number int64) int {
		return sort.Search(len(j.segments), func(i int) bool { return j.segments[i].Number > number })
	}
	return j.segments[above(from-1):above(to)]
}

// withScanner calls use with a scanner of a segment. A missing file is empty.
func (j *Journal) withScanner(l label, use func(*scanner) error) error {
	path := j.pathOf(l.Number, segmentSuffix)
	err := j.withFile(path, func(file disk.File) error {
		size, err := file.Size()
		if err != nil {
			return err
		}
		return use(newScanner(file, size, l))
	})
	if isMissing(err) {
		err = use(newScanner(bytes.NewReader(nil), 0, l))
	}
	if err != nil {
		return fmt.Errorf("segment %d: %w", l.Number, err)
	}
	return nil
}

// withIndex calls use with a segment's index. If that turns out to be missing or
// damaged, it makes another and calls use again.
func (j *Journal) withIndex(s *segment, use func(index) error) error {
	if err := j.tryIndex(s, use); !errors.Is(err, errBadIndex) {
		return err
	}
	return j.mendIndex(s, use, func(err error) bool { return errors.Is(err, errBadIndex) })
}

// mendIndex makes an index again if use still fails with an error that is bad.
func (j *Journal) mendIndex(s *segment, use func(index) error, bad func(error) bool) error {
	s.mending.Lock()
	defer s.mending.Unlock()
	// Another reader may have mended it meanwhile, or the segment been freed.
	if err := j.tryIndex(s, use); !bad(err) {
		return err
	}
	j.Logger.Warn("an index is missing or damaged; making it again", "segment", s.Number)
	if err := j.reindex(s); err != nil {
		return err
	}
	return j.tryIndex(s, use)
}

func (j *Journal) tryIndex(s *segment, use func(index) error) error {
	s.mu.RLock()
	if s.memory != nil {
		defer s.mu.RUnlock()
		return use(s.memory)
	}
	s.mu.RUnlock()
	err := j.withFile(j.pathOf(s.Number, indexSuffix), func(file disk.File) error {
		x, err := openFileIndex(file, s.label)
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

// reindex makes a sealed segment's index from the segment itself. If the disk
// takes no writes the index stays in memory, so that reads go on.
func (j *Journal) reindex(s *segment) error {
	memory := make(memoryIndex)
	err := j.withScanner(s.label, func(scan *scanner) error {
		_, err := scan.replay(s.End, true, memory.apply)
		return err
	})
	if err != nil {
		return err
	}
	s.setMemory(memory)
	if j.ReadOnly() == nil {
		j.check(j.saveIndex(s, memory))
	}
	s.measured.Store(false)
	signal(j.reindexed)
	return nil
}

// saveIndex moves an index that is complete from memory to its file, if there is
// room for that.
func (j *Journal) saveIndex(s *segment, memory memoryIndex) error {
	data := memory.encode(s.label)
	if err := j.replace(j.pathOf(s.Number, indexSuffix), data); disk.IsFull(err) {
		s.setMemory(memory)
		return nil
	} else if err != nil {
		return err
	}
	s.indexSize.Store(int64(len(data)))
	s.setMemory(nil)
	return nil
}

func (s *segment) setMemory(memory memoryIndex) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.memory = memory
}
