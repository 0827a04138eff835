// Package disktest is a disk in memory that fails in the ways real ones do.
//
// A Disk outlives the processes that use it. Each of those gets its own view
// from Mount, and that view, with its files and locks, fails for ever once the
// process is killed or the power is cut. So nothing left running from before a
// crash can touch what comes after.
//
// It promises no more than package disk does. A power cut keeps or drops each
// unsynced sector, size and directory entry on its own, as the seed decides. A
// failed sync behaves as on Linux: what it did not write stays readable until
// the power goes, and no later sync writes it.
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
	slowed atomic.Int64
	life   *life
	// boots counts the power cuts.
	boots int

	dirs map[string]bool
	// names is what processes see. It is durable with the edits applied.
	names   map[string]*inode
	durable map[string]*inode
	edits   []edit
}

// A life lasts from one crash to the next.
type life struct {
	locks map[string]bool
	over  chan struct{}
	cause error
}

func newLife() *life {
	return &life{locks: make(map[string]bool), over: make(chan struct{})}
}

// An edit is an unsynced change to a directory: it gives a file the name path
// in place of any that it had, or without a file it removes that name.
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
		life:     newLife(),
		dirs:     map[string]bool{"/": true, ".": true},
		names:    make(map[string]*inode),
		durable:  make(map[string]*inode),
	}
}

// Mount returns a view of the disk that works until the next crash.
func (d *Disk) Mount() disk.FS {
	d.mu.Lock()
	defer d.mu.Unlock()
	return view{d, d.life}
}

// Kill ends every view. What they had not synced stays in the cache, where the
// next view reads it and a later power cut may still lose it.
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
	d.life.cause = cause
	close(d.life.over)
	d.life = newLife()
	if !errors.Is(cause, ErrPowerCut) {
		return
	}
	d.boots++
	luck := d.luck()
	for _, e := range d.edits {
		if luck.pick(1) == 1 {
			e.apply(d.durable)
		}
	}
	d.names, d.edits = maps.Clone(d.durable), nil
	for _, path := range slices.Sorted(maps.Keys(d.names)) {
		d.names[path].losePower(d.luck())
	}
}

// A luck decides what survives of unsynced changes.
type luck struct {
	rand *rand.Rand
	// odds is the chance that something is not left as last synced.
	odds float64
}

// luck favours the extremes, which independent choices would never reach in a
// large write: all lost, all kept, and all but a little.
func (d *Disk) luck() luck {
	odds := [...]float64{0, 0.1, 0.5, 0.9, 1}
	return luck{d.rand, odds[d.rand.IntN(len(odds))]}
}

// pick chooses how many of n successive changes took effect.
func (l luck) pick(n int) int {
	switch {
	case n == 0 || l.rand.Float64() >= l.odds:
		return 0
	case l.rand.Float64() < l.odds:
		return n
	default:
		return 1 + l.rand.IntN(n)
	}
}

// SetCapacity limits the sum of the files' sizes. Growing past it fails with
// ENOSPC.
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
