package journal

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	spareSuffix = ".spare"
	// There are minSpares whenever the disk has room for them. Freed segments
	// are kept up to maxSpares.
	minSpares = 2
	maxSpares = 3
)

// A reserve is the spare files from which segments are made. It is also the space
// that is held back, where nothing else that fills the disk can take it. It is
// synced as it grows, since the start after a power cut may need it.
type reserve struct {
	*Options
	// bytes is the sum of the spares' sizes.
	bytes atomic.Int64

	// mu is held while the disk works.
	mu sync.Mutex
	// spares is in order of size and then of age.
	spares []spare
	last   int64
	// grown says that a spare may have a name that is not yet durable.
	grown bool
}

type spare struct{ number, size int64 }

// load finds the spares among a directory's files.
func (r *reserve) load(names []string) {
	r.mu.Lock()
	defer r.unlock()
	for _, name := range names {
		if number, ok := numberOf(name, spareSuffix); ok {
			r.spares, r.last = append(r.spares, spare{number: number}), max(r.last, number)
		}
	}
	r.measure()
}

// measure reads the spares' sizes, since an operator who is short of space may well
// have removed them. If it cannot, the last ones stand.
func (r *reserve) measure() {
	for i, s := range r.spares {
		if size, err := r.sizeOf(r.pathOf(s.number, spareSuffix)); err == nil {
			r.spares[i].size = size
		}
	}
}

// unlock puts the spares in order and counts them again.
func (r *reserve) unlock() {
	defer r.mu.Unlock()
	slices.SortStableFunc(r.spares, func(a, b spare) int { return cmp.Compare(a.size, b.size) })
	var bytes int64
	for _, s := range r.spares {
		bytes += s.size
	}
	r.bytes.Store(bytes)
}

// keep takes in a file that is no longer a segment, in place of the smallest or
// oldest spare if there are enough.
func (r *reserve) keep(path string) error {
	size, err := r.sizeOf(path)
	if err != nil {
		return err
	}
	r.mu.Lock()
	r.last++
	if err = r.FS.Rename(path, r.pathOf(r.last, spareSuffix)); err == nil {
		r.spares, r.grown = append(r.spares, spare{r.last, size}), true
	}
	r.unlock()
	if isMissing(err) || disk.IsFull(err) {
		return r.remove(path)
	}
	return cmp.Or(err, r.trim(maxSpares))
}

// trim removes all but so many spares.
func (r *reserve) trim(count int) error {
	r.mu.Lock()
	defer r.unlock()
	for ; len(r.spares) > count; r.spares = r.spares[1:] {
		if err := r.remove(r.pathOf(r.spares[0].number, spareSuffix)); err != nil {
			return err
		}
	}
	return nil
}

// take opens the best spare under a new name, or else an empty file. A freed
// segment is best: its blocks have been written before, so a sync has no change
// of the file system's own to wait for.
func (r *reserve) take(path string) (disk.File, error) {
	r.mu.Lock()
	defer r.unlock()
	if last := len(r.spares) - 1; last >= 0 {
		if err := r.FS.Rename(r.pathOf(r.spares[last].number, spareSuffix), path); err != nil && !isMissing(err) {
			return nil, err
		}
		r.spares = r.spares[:last]
	}
	return r.openOrCreate(path)
}

// release gives the disk back some bytes, or as many as there are.
func (r *reserve) release(bytes int64) error {
	r.mu.Lock()
	defer r.unlock()
	r.measure()
	for i := 0; i < len(r.spares) && bytes > 0; i++ {
		s := &r.spares[i]
		part := min(bytes, s.size)
		if err := r.resize(s, s.size-part); err != nil {
			return err
		}
		bytes -= part
	}
	return nil
}

// fill makes the reserve whole, as far as it can with so many bytes.
func (r *reserve) fill(budget int64) error {
	r.mu.Lock()
	defer r.unlock()
	r.measure()
	for len(r.spares) < minSpares {
		r.last++
		r.spares = slices.Insert(r.spares, 0, spare{number: r.last})
	}
	for i := range slices.Backward(r.spares) {
		s := &r.spares[i]
		growth := min(r.SegmentSize-s.size, max(0, budget))
		if err := r.resize(s, s.size+growth); err != nil {
			return err
		}
		budget -= growth
	}
	if !r.grown {
		return nil
	}
	r.grown = false
	return r.FS.SyncDir(r.Dir)
}

func (r *reserve) resize(s *spare, size int64) error {
	if size == s.size {
		return nil
	}
	file, err := r.openOrCreate(r.pathOf(s.number, spareSuffix))
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := resize(file, size); err != nil {
		return err
	}
	was := s.size
	if s.size = size; size < was {
		return nil
	}
	r.grown = true
	return file.Sync()
}

// resize gives a file a size, and the blocks for all of it. If the disk is full,
// the file is left as it was.
func resize(file disk.File, size int64) error {
	was, err := file.Size()
	if err != nil || size == was {
		return err
	}
	if size < was {
		return file.Truncate(size)
	}
	if err = file.Allocate(size); disk.IsFull(err) {
		return cmp.Or(file.Truncate(was), err)
	}
	return err
}
