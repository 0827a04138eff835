package consensus

import (
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	reserveName = "reserve"
	// reserveBytes is the reserve's size, beyond the room for a second snapshot.
	reserveBytes = 8 << 20
	// releaseBytes is added to each release, for what a file system needs beside the data.
	releaseBytes = 64 << 10
)

// A reserve is a file that holds space for the log and the snapshots. With it a node goes on
// when something else fills its disk, which it must, since deleting a topic takes a write.
type reserve struct {
	fs     disk.FS
	dir    string
	logger *slog.Logger
	// short is set while the disk has no room for the whole reserve.
	short atomic.Bool

	mu   sync.Mutex
	file disk.File
}

func openReserve(fsys disk.FS, dir string, logger *slog.Logger) (*reserve, error) {
	path := filepath.Join(dir, reserveName)
	file, err := fsys.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		file, err = fsys.Create(path)
	}
	return &reserve{fs: fsys, dir: dir, logger: logger, file: file}, err
}

// spend calls write, which needs so many bytes, until it finds room or the reserve is used up.
// Space is released a little at a time, since whatever filled the disk may take that too.
func (r *reserve) spend(bytes int64, write func() error) error {
	for {
		err := write()
		if !disk.IsFull(err) || !r.release(bytes+releaseBytes) {
			return err
		}
	}
}

func (r *reserve) release(bytes int64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.setShort(true)
	size, err := r.file.Size()
	return err == nil && size > 0 && r.file.Truncate(max(0, size-bytes)) == nil
}

// fill takes back as much of the reserve as the disk has room for.
func (r *reserve) fill(snapshotBytes int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	target := reserveBytes + snapshotBytes
	size, err := r.file.Size()
	if err != nil {
		return err
	}
	free, err := r.fs.Free(r.dir)
	if err != nil {
		return err
	}
	// The last few blocks are left for small files, which do not draw on the reserve.
	possible := min(target, size+max(0, free-releaseBytes))
	if possible > size {
		err = r.file.Allocate(possible)
	} else if possible < size {
		err = r.file.Truncate(possible)
	}
	if err != nil && !disk.IsFull(err) {
		return err
	}
	r.setShort(err != nil || possible < target)
	return nil
}

func (r *reserve) setShort(short bool) {
	switch was := r.short.Swap(short); {
	case short && !was:
		r.logger.Warn("the metastore's disk is full; it goes on in the space that it had reserved", "dir", r.dir)
	case was && !short:
		r.logger.Info("the metastore's disk has room again", "dir", r.dir)
	}
}
