package disktest

import (
	"io"
	"io/fs"
	"syscall"

	"github.com/quire-mq/quire/internal/disk"
)

// A file is an open inode.
type file struct {
	view
	path   string
	inode  *inode
	closed bool
}

// whileOpen guards an operation against use after Close.
func (f *file) whileOpen(run func(d *Disk) error) func(*Disk) error {
	return func(d *Disk) error {
		if f.closed {
			return fs.ErrClosed
		}
		return run(d)
	}
}

func (f *file) fits(d *Disk, size int64) bool {
	return size <= f.inode.size || size-f.inode.size <= d.capacity-d.used()
}

func (f *file) ReadAt(data []byte, at int64) (n int, err error) {
	err = f.try(Read, f.path, f.whileOpen(func(*Disk) error {
		n = f.inode.read(data, at)
		return nil
	}), nil)
	if err == nil && n < len(data) {
		err = io.EOF
	}
	return n, err
}

func (f *file) WriteAt(data []byte, at int64) (n int, err error) {
	write := func(d *Disk, data []byte) error {
		if !f.fits(d, at+int64(len(data))) {
			return syscall.ENOSPC
		}
		f.inode.write(data, at)
		n = len(data)
		return nil
	}
	err = f.try(Write, f.path,
		f.whileOpen(func(d *Disk) error { return write(d, data) }),
		func(d *Disk) { _ = write(d, data[:d.rand.IntN(len(data)+1)]) })
	return n, err
}

func (f *file) Size() (size int64, err error) {
	err = f.do("stat", f.path, f.whileOpen(func(*Disk) error {
		size = f.inode.size
		return nil
	}))
	return size, err
}

func (f *file) Allocate(size int64) error {
	return f.resize(func() int64 { return max(size, f.inode.size) })
}

func (f *file) Truncate(size int64) error {
	return f.resize(func() int64 { return size })
}

func (f *file) resize(size func() int64) error {
	return f.try(Resize, f.path, f.whileOpen(func(d *Disk) error {
		if !f.fits(d, size()) {
			return syscall.ENOSPC
		}
		f.inode.truncate(size())
		return nil
	}), nil)
}

func (f *file) Sync() error {
	return f.try(Sync, f.path, f.whileOpen(func(*Disk) error {
		f.inode.sync()
		return nil
	}), func(d *Disk) { f.inode.tear(d.luck()) })
}

func (*file) WriteBack(int64, int64) {}

func (*file) Evict() {}

func (f *file) WriteDirect(data []byte, at int64) error {
	_, err := f.WriteAt(data, at)
	return err
}

func (f *file) ReadDirect(at, size int64) ([]byte, error) { return disk.ReadRange(f, at, size) }

func (f *file) Close() error {
	return f.do("close", f.path, f.whileOpen(func(*Disk) error {
		f.closed = true
		return nil
	}))
}
