// Package disk is a narrow interface to the file system, so that a test can substitute one that loses power.
//
// Nothing is durable until it is synced: a file's bytes by File.Sync, and its creation, renaming or removal by SyncDir.
package disk

import (
	"errors"
	"io"
	"path/filepath"
	"syscall"
)

// ErrLocked is the error of locking a directory that is in use.
var ErrLocked = errors.New("in use by another Quire server")

// IsFull reports whether an error says that a disk, or a quota on it, has no room.
func IsFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

// IsExhausted reports whether an error says that the process or the machine has run out of descriptors or memory, and
// so says nothing of the disk.
func IsExhausted(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// FS is a file system. Its errors match fs.ErrNotExist as the os package's do.
type FS interface {
	// MkdirAll makes a directory and its parents, durably.
	MkdirAll(dir string) error
	// Lock claims a directory until the result is closed or the process ends.
	Lock(dir string) (io.Closer, error)
	// List returns the names in a directory, sorted.
	List(dir string) ([]string, error)
	// Create opens an empty file, replacing any of that name.
	Create(path string) (File, error)
	// Open opens an existing file to read and write.
	Open(path string) (File, error)
	Rename(from, to string) error
	Remove(path string) error
	SyncDir(dir string) error
	// Free returns how many more bytes the directory's disk can take.
	Free(dir string) (int64, error)
	// BootID changes when the machine reboots, and so loses what was not synced. It is empty if it cannot be known.
	BootID() string
}

// Block is the alignment that direct I/O needs.
const Block = 4 << 10

// File is an open file. It is safe for concurrent use, except that ReadDirect and WriteDirect need it to themselves.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Size() (int64, error)
	// Allocate reserves space and grows the file to size, with zeros.
	Allocate(size int64) error
	// Truncate sets the file's size.
	Truncate(size int64) error
	Sync() error
	// WriteBack hints that some bytes will be synced, so the kernel may start writing them.
	WriteBack(from, size int64)
	// Evict hints that the file's pages are not worth keeping in the cache.
	Evict()

	// WriteDirect is WriteAt, but bypasses the page cache if it can. For that the data's offset, length and address must
	// be multiples of Block. It still needs a Sync.
	WriteDirect(data []byte, at int64) error
	// ReadDirect returns size bytes, or as many as the file has. If they are not cached, it tries to bypass the cache.
	ReadDirect(at, size int64) ([]byte, error)
}

// TempSuffix ends the name of a file that Replace has not finished. A crash may leave one behind.
const TempSuffix = ".tmp"

// Replace gives a file new contents, durably. After a crash it has either the old ones or the new. If the disk is full,
// it may be tried again.
func Replace(fsys FS, path string, data []byte) error {
	f, err := fsys.Create(path + TempSuffix)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(data, 0); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		if IsFull(err) {
			_ = fsys.Remove(path + TempSuffix) // It would use up what little room there is.
		}
		return err
	}
	if err := fsys.Rename(path+TempSuffix, path); err != nil {
		return err
	}
	return fsys.SyncDir(filepath.Dir(path))
}

// ReadFile returns a file's contents.
func ReadFile(fsys FS, path string) ([]byte, error) {
	f, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	data := make([]byte, size)
	_, err = io.ReadFull(io.NewSectionReader(f, 0, size), data)
	return data, err
}

// ReadRange returns size bytes of a file, or as many as it has.
func ReadRange(file io.ReaderAt, at, size int64) ([]byte, error) {
	data := make([]byte, size)
	n, err := file.ReadAt(data, at)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return data[:n], nil
}
