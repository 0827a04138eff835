package disktest

import (
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/quire-mq/quire/internal/disk"
)

// A view is the disk as one process sees it.
type view struct {
	disk *Disk
	life *life
}

// do runs an operation with the disk locked, if the process lives.
func (v view) do(op, path string, run func(d *Disk) error) error {
	v.disk.mu.Lock()
	defer v.disk.mu.Unlock()
	err := v.life.cause
	if err == nil {
		err = run(v.disk)
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: path, Err: err}
	}
	return nil
}

// try is do for an operation that the fault may strike. One that fails calls
// botch, if that is not nil, in place of run.
func (v view) try(kind Kind, path string, run func(d *Disk) error, botch func(d *Disk)) error {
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
			// What reaches the cache is then up to the crash, like all else there.
			if !syncs {
				_ = run(d)
			}
			d.crash(err)
		case botch != nil:
			botch(d)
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
		taken, v.life.locks[dir] = v.life.locks[dir], true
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
		delete(l.life.locks, l.dir)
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
