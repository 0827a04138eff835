package disktest

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// A Kind is a kind of operation.
type Kind string

// The operations that a Fault sees. All but Read change the disk.
const (
	Read    Kind = "read"
	Write   Kind = "write"
	Resize  Kind = "resize"
	Sync    Kind = "sync"
	Create  Kind = "create"
	Rename  Kind = "rename"
	Remove  Kind = "remove"
	SyncDir Kind = "syncdir"
)

// An Op is an operation that is about to happen.
type Op struct {
	Kind Kind
	Path string
}

// A Fault decides whether an operation fails, and with what. With ErrPowerCut or ErrKilled, that crash happens in the
// middle of it. Calls come one at a time, and must not use the Disk.
type Fault func(Op) error

// Nth fails only the nth operation, from 1, of the given kinds. With no kinds it counts all that change the disk.
func Nth(n int, err error, kinds ...Kind) Fault {
	return func(op Op) error {
		if slices.Contains(kinds, op.Kind) || len(kinds) == 0 && op.Kind != Read {
			if n--; n == 0 {
				return err
			}
		}
		return nil
	}
}

// Inject replaces the disk's fault, which outlasts crashes. Nil is none.
func (d *Disk) Inject(fault Fault) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.fault = fault
}

func isCrash(err error) bool {
	return errors.Is(err, ErrPowerCut) || errors.Is(err, ErrKilled)
}

// A Hold keeps syncs waiting.
type Hold struct {
	disk     *Disk
	match    string
	reach    func()
	reached  chan struct{}
	released chan struct{}
}

// HoldSyncs makes the syncs of every path that contains match wait, until the hold is released or their process ends.
func (d *Disk) HoldSyncs(match string) *Hold {
	h := &Hold{disk: d, match: match, reached: make(chan struct{}), released: make(chan struct{})}
	h.reach = sync.OnceFunc(func() { close(h.reached) })
	d.mu.Lock()
	defer d.mu.Unlock()
	d.holds = append(d.holds, h)
	return h
}

// Reached is closed once a sync has been held.
func (h *Hold) Reached() <-chan struct{} { return h.reached }

// Release lets the syncs go on. It may be called again.
func (h *Hold) Release() {
	d := h.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	if i := slices.Index(d.holds, h); i >= 0 {
		d.holds = slices.Delete(d.holds, i, i+1)
		close(h.released)
	}
}

// SlowSyncs delays each sync by the given time, even after a crash. Zero ends the delay.
func (d *Disk) SlowSyncs(each time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.syncTime = each
}

// SlowedSyncs returns how many syncs SlowSyncs has delayed.
func (d *Disk) SlowedSyncs() int64 { return d.slowed.Load() }

func (v view) awaitHolds(path string) {
	v.disk.mu.Lock()
	holds, syncTime := slices.Clone(v.disk.holds), v.disk.syncTime
	v.disk.mu.Unlock()
	if syncTime > 0 {
		select {
		case <-time.After(syncTime):
			v.disk.slowed.Add(1)
		case <-v.process.ended:
		}
	}
	for _, h := range holds {
		if strings.Contains(path, h.match) {
			h.reach()
			select {
			case <-h.released:
			case <-v.process.ended:
			}
		}
	}
}

// FlipBit inverts one bit of a file, durably. Bits count from the file's start.
func (d *Disk) FlipBit(path string, bit int64) error {
	return d.damage(path, bit/8, func(file *inode) {
		for _, m := range []image{file.image, file.stored} {
			p := m.pages[bit/8/pageSize].clone()
			p[bit/8%pageSize] ^= 1 << (bit % 8)
			m.pages[bit/8/pageSize] = p
		}
	})
}

// Shorten cuts a file down to size, durably.
func (d *Disk) Shorten(path string, size int64) error {
	return d.damage(path, size, func(file *inode) {
		file.truncate(size)
		file.sync()
	})
}

func (d *Disk) damage(path string, at int64, apply func(*inode)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	file := d.names[filepath.Clean(path)]
	if file == nil {
		return &fs.PathError{Op: "damage", Path: path, Err: fs.ErrNotExist}
	}
	if at < 0 || at >= file.size {
		return fmt.Errorf("%s has %d bytes, and none at %d", path, file.size, at)
	}
	apply(file)
	return nil
}
