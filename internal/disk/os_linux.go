package disk

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// BootID implements FS.
func (OS) BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// freeBytes counts in Frsize, as Linux does. Bsize is the best size for a transfer, which on virtiofs is 256 times as
// large. The kernel fills in Frsize where a file system does not.
func freeBytes(stat *unix.Statfs_t) int64 { return int64(stat.Bavail * uint64(stat.Frsize)) }

func (f osFile) Allocate(size int64) error {
	err := f.syscall("fallocate", func(fd int) error { return unix.Fallocate(fd, 0, 0, size) })
	if errors.Is(err, unix.EOPNOTSUPP) {
		return f.Truncate(size)
	}
	return err
}

// Sync uses fdatasync, which leaves out the file's times and so saves a second write.
func (f osFile) Sync() error {
	return f.syscall("fdatasync", unix.Fdatasync)
}

// WriteBack waits for no result, so the next sync is still the one to report an error.
func (f osFile) WriteBack(from, size int64) {
	_ = f.syscall("sync_file_range", func(fd int) error {
		return unix.SyncFileRange(fd, from, size, unix.SYNC_FILE_RANGE_WRITE)
	})
}

func (f osFile) Evict() {
	_ = f.syscall("fadvise", func(fd int) error { return unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) })
}

func (f osFile) WriteDirect(data []byte, at int64) error {
	return f.direct(data, at, f.WriteAt)
}

func (f osFile) ReadDirect(at, size int64) ([]byte, error) {
	if !f.uncached(at, size) {
		return ReadRange(f, at, size)
	}
	skip := at % Block
	var n int
	// Go aligns an allocation of over 32 KiB. A smaller one may have to use the cache.
	blocks := make([]byte, (skip+size+Block-1)/Block*Block)
	err := f.direct(blocks, at-skip, func(blocks []byte, at int64) (_ int, err error) {
		n, err = f.ReadAt(blocks, at)
		return n, err
	})
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return blocks[min(skip, int64(n)):min(skip+size, int64(n))], nil
}

// uncached reports whether the page cache is known to lack most of a range. That needs Linux 6.5 or later.
func (f osFile) uncached(at, size int64) bool {
	var stat unix.Cachestat_t
	err := f.syscall("cachestat", func(fd int) error {
		return unix.Cachestat(uint(fd), &unix.CachestatRange{Off: uint64(at), Len: uint64(size)}, &stat, 0)
	})
	return err == nil && int64(stat.Cache)*int64(os.Getpagesize()) < size/2
}

// direct makes a transfer with direct I/O, or through the cache if the file system refuses that. A refusal is not a
// failure of the disk, so trying again is sound.
func (f osFile) direct(data []byte, at int64, transfer func([]byte, int64) (int, error)) error {
	setFlags := func(flags int) error {
		return f.syscall("fcntl", func(fd int) error {
			_, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags)
			return err
		})
	}
	if (at|int64(len(data)))%Block == 0 && setFlags(unix.O_DIRECT) == nil {
		_, err := transfer(data, at)
		if err := setFlags(0); err != nil {
			return err
		}
		if !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	_, err := transfer(data, at)
	return err
}

func (f osFile) syscall(op string, call func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) {
		for failure = unix.EINTR; errors.Is(failure, unix.EINTR); {
			failure = call(int(fd))
		}
	})
	if failure != nil {
		return &fs.PathError{Op: op, Path: f.Name(), Err: failure}
	}
	return err
}
