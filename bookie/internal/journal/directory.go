package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
)

// The suffixes of numbered files.
const (
	segmentSuffix = ".segment"
	indexSuffix   = ".index"
	spareSuffix   = ".spare"
)

// A directory names and opens the journal's files. It does not change once the workers have started.
type directory struct {
	root string
	// fs is for writing. After recovery it is set to retrying, which waits out a shortage of descriptors.
	fs       disk.FS
	retrying *retryingFS
	// readFS fails at once for want of a descriptor, since a reader that waited might be holding others.
	readFS disk.FS
}

func (d *directory) retryShortages(ctx context.Context, logger *slog.Logger) {
	d.retrying = &retryingFS{FS: d.fs, ctx: ctx, logger: logger}
	d.fs = d.retrying
}

func (d *directory) path(name string) string { return filepath.Join(d.root, name) }

func (d *directory) pathOf(number int64, suffix string) string {
	return d.path(fmt.Sprintf("%012d%s", number, suffix))
}

// numberOf returns the number in the name of a file, if that has the suffix.
func numberOf(name, suffix string) (int64, bool) {
	digits, ok := strings.CutSuffix(name, suffix)
	number, err := strconv.ParseInt(digits, 10, 64)
	return number, ok && err == nil && number > 0
}

func (d *directory) withSegment(number int64, use func(disk.File) error) error {
	return d.withFile(d.pathOf(number, segmentSuffix), use)
}

// withFile opens a file for the duration of use.
func (d *directory) withFile(path string, use func(disk.File) error) error {
	file, err := d.readFS.Open(path)
	if err != nil {
		return err
	}
	// Whoever writes also syncs, so closing has no error left to report.
	defer func() { _ = file.Close() }()
	return use(file)
}

// change opens a file for write to change, and then syncs it. It does nothing if the file is missing.
func (d *directory) change(path string, write func(disk.File) error) error {
	file, err := d.fs.Open(path)
	if isMissing(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := write(file); err != nil {
		return err
	}
	if err = file.Sync(); err != nil {
		file.Evict() // Otherwise the next run could find the change in the cache, though the disk lacks it.
	}
	return err
}

func (d *directory) openOrCreate(path string) (disk.File, error) {
	file, err := d.fs.Open(path)
	if isMissing(err) {
		return d.fs.Create(path)
	}
	return file, err
}

// sizeOf returns a file's size, or 0 if it is missing.
func (d *directory) sizeOf(path string) (int64, error) {
	file, err := d.fs.Open(path)
	if isMissing(err) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	return file.Size()
}

// remove succeeds if the file is missing already.
func (d *directory) remove(path string) error {
	if err := d.fs.Remove(path); !isMissing(err) {
		return err
	}
	return nil
}

func (d *directory) sync() error          { return d.fs.SyncDir(d.root) }
func (d *directory) free() (int64, error) { return d.fs.Free(d.root) }

func isMissing(err error) bool { return errors.Is(err, fs.ErrNotExist) }

// resize gives a file a size, and allocates blocks for all of it. If the disk is full, the file keeps its old size.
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

// exhaustedTime is how long the journal waits for descriptors or memory before it reports a shortage.
const exhaustedTime = time.Second

var errExhausted = fmt.Errorf("%w: out of file descriptors or memory", ErrReadOnly)

// A retryingFS retries calls that fail for want of descriptors or memory, until ctx ends. Such an error says nothing
// about the disk, and the call has changed nothing, so the journal need not become read-only.
type retryingFS struct {
	disk.FS
	ctx    context.Context
	logger *slog.Logger

	mu sync.Mutex
	// stalled counts the calls that have been retried for longer than exhaustedTime.
	stalled int
}

// shortage returns an error while any call is stalled.
func (r *retryingFS) shortage() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stalled > 0 {
		return errExhausted
	}
	return nil
}

func (r *retryingFS) retry(call func() error) error {
	var pause backoff.Backoff
	began := time.Now()
	for stalled := false; ; {
		err := call()
		if !disk.IsExhausted(err) || !pause.Wait(r.ctx) {
			return err
		}
		if !stalled && time.Since(began) > exhaustedTime {
			stalled = true
			r.addStalled(1, err)
			defer r.addStalled(-1, nil)
		}
	}
}

// addStalled counts a call in or out, and logs the start and the end of a shortage.
func (r *retryingFS) addStalled(delta int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stalled == 0 {
		r.logger.Warn("waiting for file descriptors or memory", "error", err)
	}
	r.stalled += delta
	if r.stalled == 0 && r.ctx.Err() == nil {
		r.logger.Info("no longer waiting for file descriptors or memory")
	}
}

func (r *retryingFS) open(open func(string) (disk.File, error), path string) (file disk.File, err error) {
	err = r.retry(func() error {
		file, err = open(path)
		return err
	})
	if err != nil {
		return nil, err
	}
	return retryingFile{file, r}, nil
}

func (r *retryingFS) Create(path string) (disk.File, error) { return r.open(r.FS.Create, path) }
func (r *retryingFS) Open(path string) (disk.File, error)   { return r.open(r.FS.Open, path) }

func (r *retryingFS) Rename(from, to string) error {
	return r.retry(func() error { return r.FS.Rename(from, to) })
}

func (r *retryingFS) Remove(path string) error {
	return r.retry(func() error { return r.FS.Remove(path) })
}

// SyncDir retries only for want of a descriptor. ENOMEM may come from the sync itself, which must not be repeated.
func (r *retryingFS) SyncDir(dir string) (err error) {
	_ = r.retry(func() error {
		err = r.FS.SyncDir(dir)
		if errors.Is(err, syscall.ENOMEM) {
			return nil
		}
		return err
	})
	return err
}

// A retryingFile retries every change but Sync.
type retryingFile struct {
	disk.File
	fs *retryingFS
}

func (f retryingFile) WriteAt(data []byte, at int64) (n int, err error) {
	err = f.fs.retry(func() error {
		n, err = f.File.WriteAt(data, at)
		return err
	})
	return n, err
}

func (f retryingFile) WriteDirect(data []byte, at int64) error {
	return f.fs.retry(func() error { return f.File.WriteDirect(data, at) })
}

func (f retryingFile) Allocate(size int64) error {
	return f.fs.retry(func() error { return f.File.Allocate(size) })
}

func (f retryingFile) Truncate(size int64) error {
	return f.fs.retry(func() error { return f.File.Truncate(size) })
}
