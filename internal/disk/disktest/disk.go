// Package disktest is a disk in memory that fails in the ways real ones do.
//
// A Disk outlives the processes that use it. Each process gets its own view from Mount. Once the process is killed or
// the power is cut, that view fails for ever, with its files and locks, so nothing left running from before a crash can
// touch what comes after.
//
// A Disk promises no more than package disk does. A power cut keeps or drops each unsynced sector, size and directory
// entry independently, as the seed decides. A failed sync behaves as on Linux: what it did not write stays readable
// until the power is cut or the file is evicted, and no later sync writes it.
package disktest

import (
	"errors"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

// The errors of a view whose process has ended. A Fault returns one to end it.
var (
	ErrPowerCut = errors.New("the power was cut")
	ErrKilled   = errors.New("the process was killed")
)

const defaultCapacity = 1 << 40

// A Disk is safe for concurrent use.
type Disk struct {
	mu       sync.Mutex
	rand     *rand.Rand
	capacity int64
	fault    Fault
	holds    []*Hold
	syncTime time.Duration
	// slowed counts the syncs that have waited for syncTime.
	slowed  atomic.Int64
	process *process
	// boots counts the power cuts.
	boots int

	dirs map[string]bool
	// names is what processes see: the durable names, with the unsynced edits applied.
	names   map[string]*inode
	durable map[string]*inode
	edits   []edit
}

// A process stands for whatever uses the disk from one crash to the next.
type process struct {
	locks map[string]bool
	ended chan struct{}
	cause error
}

func newProcess() *process {
	return &process{locks: make(map[string]bool), ended: make(chan struct{})}
}

// An edit is an unsynced change to a directory: it gives a file the name path in place of any that it had, or without a
// file it removes that name.
type edit struct {
	path string
	file *inode
}

func (e edit) apply(names map[string]*inode) {
	if e.file == nil {
		delete(names, e.path)
		return
	}
	maps.DeleteFunc(names, func(_ string, file *inode) bool { return file == e.file })
	names[e.path] = e.file
}

// New returns an empty disk whose chances are drawn from seed.
func New(seed uint64) *Disk {
	return &Disk{
		rand:     rand.New(rand.NewPCG(seed, 0)),
		capacity: defaultCapacity,
		process:  newProcess(),
		dirs:     map[string]bool{"/": true, ".": true},
		names:    make(map[string]*inode),
		durable:  make(map[string]*inode),
	}
}

// Mount returns a view of the disk that works until the next crash.
func (d *Disk) Mount() disk.FS {
	d.mu.Lock()
	defer d.mu.Unlock()
	return view{d, d.process}
}

// Kill ends every view. What they had not synced stays in the cache, where the next view reads it and a later power cut
// may still lose it.
func (d *Disk) Kill() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.crash(ErrKilled)
}

// CutPower ends every view, and loses none, some or all of what was not synced.
func (d *Disk) CutPower() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.crash(ErrPowerCut)
}

func (d *Disk) crash(cause error) {
	d.process.cause = cause
	close(d.process.ended)
	d.process = newProcess()
	if !errors.Is(cause, ErrPowerCut) {
		return
	}
	d.boots++
	survival := d.survival()
	for _, e := range d.edits {
		if survival.pick(1) == 1 {
			e.apply(d.durable)
		}
	}
	d.names = maps.Clone(d.durable)
	d.edits = nil
	for _, path := range slices.Sorted(maps.Keys(d.names)) {
		d.names[path].losePower(d.survival())
	}
}

// A survival decides at random which unsynced changes survive.
type survival struct {
	rand *rand.Rand
	// odds is the chance that an unsynced change has reached the medium.
	odds float64
}

// survival draws the odds. It favours extremes that independent choices would never reach in a large write: all lost,
// all kept, and all but a little.
func (d *Disk) survival() survival {
	odds := [...]float64{0, 0.1, 0.5, 0.9, 1}
	return survival{d.rand, odds[d.rand.IntN(len(odds))]}
}

// pick chooses how many of n successive changes took effect.
func (s survival) pick(n int) int {
	switch {
	case n == 0 || s.rand.Float64() >= s.odds:
		return 0
	case s.rand.Float64() < s.odds:
		return n
	default:
		return 1 + s.rand.IntN(n)
	}
}

// SetCapacity limits the sum of the files' sizes. Growing past it fails with ENOSPC.
func (d *Disk) SetCapacity(bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.capacity = bytes
}

// Used returns the sum of the files' sizes.
func (d *Disk) Used() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.used()
}

func (d *Disk) used() (bytes int64) {
	for _, file := range d.names {
		bytes += file.size
	}
	return bytes
}

func (d *Disk) edit(path string, file *inode) {
	e := edit{path, file}
	e.apply(d.names)
	d.edits = append(d.edits, e)
}

func (d *Disk) syncDir(dir string) {
	d.edits = slices.DeleteFunc(d.edits, func(e edit) bool {
		if filepath.Dir(e.path) != dir {
			return false
		}
		e.apply(d.durable)
		return true
	})
}

// Clone returns a new disk that holds, durably, what this one's processes see now, like a snapshot of a frozen file
// system. It has the same capacity, no fault, and the BootID of a machine that has since rebooted.
func (d *Disk) Clone() *Disk {
	d.mu.Lock()
	defer d.mu.Unlock()
	clone := New(0)
	clone.rand = rand.New(rand.NewPCG(d.rand.Uint64(), 0))
	clone.capacity = d.capacity
	clone.boots = d.boots + 1
	clone.dirs = maps.Clone(d.dirs)
	for path, file := range d.names {
		copied := newInode()
		copied.image = image{file.size, maps.Clone(file.pages)}
		copied.stored = image{file.size, maps.Clone(file.pages)}
		clone.names[path], clone.durable[path] = copied, copied
	}
	return clone
}
