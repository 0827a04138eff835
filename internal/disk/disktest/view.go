package disktest

import (
	"io"
	"io/fs"
	"math/bits"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/quire-mq/quire/internal/disk"
)

// A view is the disk as one process sees it.
type view struct {
	disk    *Disk
	process *process
}

// do runs an operation with the disk locked, if the process lives.
func (v view) do(op, path string, run func(d *Disk) error) error {
	v.disk.mu.Lock()
	defer v.disk.mu.Unlock()
	err := v.process.cause
	if err == nil {
		err = run(v.disk)
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: path, Err: err}
	}
	return nil
}

// try is do for an operation that the Fault may fail. If it does, partial is called in place of run, unless it is nil.
func (v view) try(kind Kind, path string, run func(d *Disk) error, partial func(d *Disk)) error {
	syncs := kind == Sync || kind == SyncDir
	if syncs {
		v.awaitHolds(path)
	}
	return v.do(string(kind), path, func(d *Disk) (err error) {
		if d.fault != nil {
			err = d.fault(Op{kind, path})
		}
		switch {
		case err == nil:
			return run(d)
		case isCrash(err):
			// The operation reaches the cache, and the crash decides whether it survives.
			if !syncs {
				_ = run(d)
			}
			d.crash(err)
		case partial != nil:
			partial(d)
		}
		return err
	})
}

func (v view) MkdirAll(dir string) error {
	return v.do("mkdir", dir, func(d *Disk) error {
		for dir := filepath.Clean(dir); !d.dirs[dir]; dir = filepath.Dir(dir) {
			if d.names[dir] != nil {
				return syscall.ENOTDIR
			}
			d.dirs[dir] = true
		}
		return nil
	})
}

func (v view) Lock(dir string) (io.Closer, error) {
	dir = filepath.Clean(dir)
	taken := false
	err := v.do("lock", dir, func(d *Disk) error {
		if !d.dirs[dir] {
			return fs.ErrNotExist
		}
		taken, v.process.locks[dir] = v.process.locks[dir], true
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case taken:
		return nil, disk.ErrLocked
	}
	return &lock{view: v, dir: dir}, nil
}

type lock struct {
	view
	dir    string
	closed bool
}

func (l *lock) Close() error {
	return l.do("unlock", l.dir, func(*Disk) error {
		if l.closed {
			return fs.ErrClosed
		}
		l.closed = true
		delete(l.process.locks, l.dir)
		return nil
	})
}

func (v view) List(dir string) (names []string, err error) {
	dir = filepath.Clean(dir)
	add := func(path string) {
		if path != dir && filepath.Dir(path) == dir {
			names = append(names, filepath.Base(path))
		}
	}
	err = v.do("list", dir, func(d *Disk) error {
		if !d.dirs[dir] {
			return fs.ErrNotExist
		}
		for path := range d.names {
			add(path)
		}
		for path := range d.dirs {
			add(path)
		}
		return nil
	})
	slices.Sort(names)
	return names, err
}

func (v view) Create(path string) (disk.File, error) {
	f := &file{view: v, path: filepath.Clean(path)}
	err := v.try(Create, f.path, func(d *Disk) error {
		if !d.dirs[filepath.Dir(f.path)] {
			return fs.ErrNotExist
		}
		if d.names[f.path] == nil {
			d.edit(f.path, newInode())
		}
		f.inode = d.names[f.path]
		f.inode.truncate(0)
		return nil
	}, nil)
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (v view) Open(path string) (disk.File, error) {
	f := &file{view: v, path: filepath.Clean(path)}
	err := v.do("open", path, func(d *Disk) error {
		if f.inode = d.names[f.path]; f.inode == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (v view) Rename(from, to string) error {
	from, to = filepath.Clean(from), filepath.Clean(to)
	return v.try(Rename, from, func(d *Disk) error {
		if d.names[from] == nil || !d.dirs[filepath.Dir(to)] {
			return fs.ErrNotExist
		}
		d.edit(to, d.names[from])
		return nil
	}, nil)
}

func (v view) Remove(path string) error {
	path = filepath.Clean(path)
	return v.try(Remove, path, func(d *Disk) error {
		if d.names[path] == nil {
			return fs.ErrNotExist
		}
		d.edit(path, nil)
		return nil
	}, nil)
}

func (v view) SyncDir(dir string) error {
	dir = filepath.Clean(dir)
	return v.try(SyncDir, dir, func(d *Disk) error {
		if !d.dirs[dir] {
			return fs.ErrNotExist
		}
		d.syncDir(dir)
		return nil
	}, nil)
}

func (v view) Free(dir string) (free int64, err error) {
	err = v.do("statfs", dir, func(d *Disk) error {
		free = max(0, d.capacity-d.used())
		return nil
	})
	return free, err
}

func (v view) BootID() string {
	v.disk.mu.Lock()
	defer v.disk.mu.Unlock()
	return strconv.Itoa(v.disk.boots)
}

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
		func(d *Disk) { _ = write(d, f.cutShort(data, at, d.rand.IntN(len(data)+1))) })
	return n, err
}

// cutShort returns about size bytes of a write. A real write stops between sectors. This one may stop at any byte, but
// for one that it would leave wrong in a single bit or in none: nothing could tell that tear from a flipped bit.
func (f *file) cutShort(data []byte, at int64, size int) []byte {
	old := make([]byte, len(data))
	f.inode.read(old, at)
	for 0 < size && size < len(data) && bits.OnesCount8(old[size]^data[size]) < 2 {
		size--
	}
	return data[:size]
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
	}), func(d *Disk) { f.inode.tear(d.survival()) })
}

func (*file) WriteBack(int64, int64) {}

func (f *file) Evict() {
	_ = f.do("evict", f.path, f.whileOpen(func(*Disk) error {
		f.inode.evict()
		return nil
	}))
}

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
