// Package disk is the file system as a storage node needs it, narrow enough
// that a test can put in its place one that loses power.
//
// Nothing is durable until it is synced: a file's bytes by File.Sync, and its
// creation, renaming or removal by SyncDir.
package disk

import (
	"errors"
	"io"
	"syscall"
)

// ErrLocked is the error of locking a directory that is in use.
var ErrLocked = errors.New("in use by another Quire server")

// IsFull reports whether an error says that a disk, or a quota on it, has no room.
func IsFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

// IsExhausted reports whether an error says that the process or the machine has run
// out of descriptors or memory, and so says nothing of the disk.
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
	// BootID names this life of the machine, and so of the cache that holds what is
	// not yet synced. It is empty if it cannot be known.
	BootID() string
}

// Block is what reads and writes that pass the cache by are aligned to.
const Block = 4 << 10

// File is an open file. It is safe for concurrent use, but for ReadDirect and WriteDirect,
// which must have it to themselves.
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
	// WriteBack hints that some bytes are to be synced, so their writing may begin.
	WriteBack(from, size int64)
	// Evict hints that the file's pages are not worth keeping in the cache.
	Evict()

	// WriteDirect is WriteAt, but passes the cache by where it can: if the data's place,
	// length and address are whole Blocks. It still needs a Sync.
	WriteDirect(data []byte, at int64) error
	// ReadDirect returns size bytes, or those that the file has. It leaves out of the
	// cache, where it can, what is not already there.
	ReadDirect(at, size int64) ([]byte, error)
}
