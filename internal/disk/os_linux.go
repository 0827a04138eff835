package disk

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Boot implements FS.
func (OS) Boot() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

func (f osFile) Allocate(size int64) error {
	err := f.syscall("fallocate", func(fd int) error { return unix.Fallocate(fd, 0, 0, size) })
	if errors.Is(err, unix.EOPNOTSUPP) {
		return f.Truncate(size)
	}
	return err
}

// Sync leaves out the file's times, which would cost a second write.
func (f osFile) Sync() error {
	return f.syscall("fdatasync", unix.Fdatasync)
}

// WriteBack waits for no result, so the next sync is still the one to report an error.
func (f osFile) WriteBack(from, size int64) {
	_ = f.syscall("sync_file_range", func(fd int) error { return unix.SyncFileRange(fd, from, size, unix.SYNC_FILE_RANGE_WRITE) })
}

func (f osFile) Evict() {
	_ = f.syscall("fadvise", func(fd int) error { return unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) })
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
