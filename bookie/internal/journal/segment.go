package journal

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"sort"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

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
	// indexSize is that of the index's file.
	indexSize atomic.Int64
	// witness belongs to the reclaimer. While it is live, so is the segment.
	witness row

	// mu guards memory, which is the index until that is in its file.
	mu     sync.RWMutex
	memory memoryIndex

	// mending is held while the index is made again or the segment is freed.
	mending sync.Mutex
}

func (j *Journal) path(name string) string { return filepath.Join(j.Dir, name) }

func (j *Journal) pathOf(number int64, suffix string) string {
	return j.path(fmt.Sprintf("%012d%s", number, suffix))
}

// numberOf undoes pathOf, for a file's name.
func numberOf(name, suffix string) (int64, bool) {
	digits, ok := strings.CutSuffix(name, suffix)
	number, err := strconv.ParseInt(digits, 10, 64)
	return number, ok && err == nil && number > 0
}

// between returns the segments numbered from `from` to `to`. The caller holds
// the lock, and may keep the result.
func (j *Journal) between(from, to int64) []*segment {
	above := func(number int64) int {
		return sort.Search(len(j.segments), func(i int) bool { return j.segments[i].Number > number })
	}
	return j.segments[above(from-1):above(to)]
}

// withFile calls use with an open file.
func (j *Journal) withFile(path string, use func(disk.File) error) error {
	file, err := j.FS.Open(path)
	if err != nil {
		return err
	}
	// Whoever writes also syncs, so closing has nothing left to report.
	defer func() { _ = file.Close() }()
	return use(file)
}

// sizeOf counts a missing file as empty.
func (j *Journal) sizeOf(path string) (size int64, err error) {
	err = j.withFile(path, func(file disk.File) error {
		size, err = file.Size()
		return err
	})
	if isMissing(err) {
		return 0, nil
	}
	return size, err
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
	s.mending.Lock()
	defer s.mending.Unlock()
	// Another reader may have mended it meanwhile, or the segment been freed.
	if err := j.tryIndex(s, use); !errors.Is(err, errBadIndex) {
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
	return nil
}

// saveIndex moves an index that is complete from memory to its file.
func (j *Journal) saveIndex(s *segment, memory memoryIndex) error {
	data := memory.encode(s.label)
	if err := disk.Replace(j.FS, j.pathOf(s.Number, indexSuffix), data); err != nil {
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

func isMissing(err error) bool { return errors.Is(err, fs.ErrNotExist) }
