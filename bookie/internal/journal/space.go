package journal

// Room is all that could still be written: what is free, the reserve, and what is
// allocated to segments and not yet used. As it runs out, counted in segments:
//
//	4    appends and repairs stop, until there is a margin above this again
//	1.5  recovery's copies stop
//	0.5  compaction stops; the rest is for tombstones, indexes and a restart
//
// MaxDisk limits only appends and repairs. They stop early enough for the rest to
// fit, and a limit that has been lowered must not block the work that frees space.

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// MinSegments is how many segments MaxDisk must allow for. Half hold data.
	MinSegments = 8
	// spaceInterval is how often the disk's free space is read, and what failed for
	// want of it is tried again.
	spaceInterval = time.Second
)

var (
	errNoSpace  = fmt.Errorf("%w: out of space", ErrReadOnly)
	errDiskFull = fmt.Errorf("%w: the disk is nearly full", errNoSpace)
)

func (o *Options) appendFloor() int64     { return 4 * o.SegmentSize }
func (o *Options) recoveryFloor() int64   { return 3 * o.SegmentSize / 2 }
func (o *Options) compactionFloor() int64 { return o.SegmentSize / 2 }

// slack is left free when the reserve is filled, so that not every small file has
// to draw on it.
func (o *Options) slack() int64 { return o.SegmentSize / 4 }

// space is as last assessed, less the records that have been admitted since.
type space struct {
	// free is what the disk has free, or what MaxDisk leaves if that is less.
	free int64
	// room is on the disk, and allowed is the room within MaxDisk.
	room, allowed int64
	// writing is the size of the group that the writer has taken.
	writing int64
	// unprepared says that the last attempt to get the next segment ready failed.
	unprepared bool
	// shortage is why appends have stopped, or nil.
	shortage error
}

// Shortage returns nil, or says that appends and repairs wait for space, descriptors or memory.
func (j *Journal) Shortage() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return cmp.Or(j.space.shortage, j.waiting.shortage())
}

// footprint returns the size of all the files. The caller holds the lock.
func (j *Journal) footprint() int64 {
	bytes := j.reserve.bytes.Load() + j.savedSize.Load()
	for _, s := range j.segments {
		bytes += s.Size + s.indexSize.Load()
	}
	return bytes
}

// allowance returns how much MaxDisk lets the files grow. The caller holds the lock.
func (j *Journal) allowance() int64 {
	if j.MaxDisk == 0 {
		return math.MaxInt64 / 2
	}
	return j.MaxDisk - j.footprint()
}

// assess takes stock of the room, and decides whether it is short.
func (j *Journal) assess() error {
	free, err := j.FS.Free(j.Dir)
	if err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	inHand := j.reserve.bytes.Load() - int64(len(j.pending.bytes)) - j.space.writing
	for _, s := range j.between(j.covered+1, j.history.Last) {
		if !s.sealed() {
			inHand += s.Size - s.written
		}
	}
	allowance := j.allowance()
	j.space.free = max(0, min(free, allowance))
	j.space.room, j.space.allowed = free+inHand, allowance+inHand

	// The margin keeps a bookie at the threshold from turning back and forth. So does
	// waiting for the reserve and the next segment, where a quota refuses space that
	// seems to be free.
	margin := max(j.SegmentSize/2, j.footprint()/32)
	ample := free >= j.slack() && min(j.space.room, j.space.allowed) >= j.appendFloor()+margin
	if j.space.shortage != nil && ample && !j.space.unprepared && j.reserve.bytes.Load() >= minSpares*j.SegmentSize {
		j.space.shortage = nil
		j.Logger.Info("there is space again; taking appends")
	}
	if free < j.slack()/2 {
		j.runShort(errDiskFull)
	}
	j.spend(0)
	return nil
}

// spend counts bytes that are to be written. The caller holds the lock.
func (j *Journal) spend(bytes int64) {
	j.space.room -= bytes
	j.space.allowed -= bytes
	switch {
	case j.space.shortage != nil:
	case j.space.allowed < j.appendFloor():
		j.runShort(fmt.Errorf("%w: near its limit of %s", errNoSpace, humanize.IBytes(uint64(j.MaxDisk))))
	case j.space.room < j.appendFloor():
		j.runShort(errDiskFull)
	}
}

// runShort keeps the first reason, since the metastore records every change of it.
// The caller holds the lock.
func (j *Journal) runShort(reason error) {
	if j.space.shortage == nil {
		j.space.shortage = reason
		j.Logger.Warn("taking no appends until space is freed", "reason", reason,
			"used", j.footprint(), "held_back", j.appendFloor())
		signal(j.sweep)
	}
}

// afford says why there is no room for entries that take so many bytes. Urgent
// ones may use what is held back. The caller holds the lock.
func (j *Journal) afford(bytes int64, urgent bool) error {
	room := j.space.room
	if !urgent {
		if j.space.shortage != nil {
			return j.space.shortage
		}
		room = min(room, j.space.allowed)
	}
	if room-bytes < j.recoveryFloor() {
		return fmt.Errorf("%w for %s more", errNoSpace, humanize.IBytes(uint64(bytes)))
	}
	return nil
}

// cost is what an entry takes in its segment and in the index.
func cost(data []byte) int64 { return recordHeaderSize + int64(len(data)) + slotSize }

func costOf(entries [][]byte) (bytes int64) {
	for _, data := range entries {
		bytes += cost(data)
	}
	return bytes
}

// ranOut reports whether an error is that of a full disk, and takes note if so.
func (j *Journal) ranOut(err error) bool {
	if !disk.IsFull(err) {
		return false
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.runShort(errDiskFull)
	return true
}

// tolerate is check for work that can be begun again, and so survives a full disk.
func (j *Journal) tolerate(err error) bool { return j.ranOut(err) || j.check(err) }

// makeWay shrinks the reserve, if files could not otherwise grow within MaxDisk.
func (j *Journal) makeWay(bytes int64) error {
	j.mu.Lock()
	excess := bytes - j.allowance()
	j.mu.Unlock()
	if excess <= 0 {
		return nil
	}
	return j.reserve.release(excess)
}

// claim runs a step that takes so many bytes and can be begun again. It releases
// the reserve little by little, since whatever filled the disk may still be at it.
func (j *Journal) claim(bytes int64, step func() error) error {
	if err := j.makeWay(bytes); err != nil {
		return err
	}
	for {
		if err := step(); !j.ranOut(err) || j.reserve.bytes.Load() == 0 {
			return err
		}
		if err := j.reserve.release(max(bytes, j.SegmentSize/64)); err != nil {
			return err
		}
	}
}

// replace saves a file, drawing on the reserve if need be.
func (j *Journal) replace(path string, data []byte) error {
	return j.claim(int64(len(data)), func() error { return disk.Replace(j.FS, path, data) })
}
