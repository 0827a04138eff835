package journal

// This file keeps the journal from filling its disk. Its room is all that could still be written: free space, the
// reserve, and the unused parts of segments. As the room shrinks, work stops at these floors, counted in segments:
//
//	4    appends and repairs stop, until there is a margin above this again
//	1.5  copies for a ledger's recovery stop
//	0.5  compaction stops; the rest is for tombstones, indexes and a restart
//
// MaxDisk limits only appends and repairs. They stop early enough for the rest to fit, and a limit that has been
// lowered must not block the work that frees space.

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// MinSegments is how many segments MaxDisk must allow for. Half of them hold data.
	MinSegments = 8
	// spaceInterval is how often free space is measured, and how often work that failed for want of it is retried.
	spaceInterval = time.Second
	// The reserve has minSpares files whenever the disk has room for them, and keeps freed segments up to maxSpares.
	minSpares = 2
	maxSpares = 3
)

var (
	errNoSpace  = fmt.Errorf("%w: out of space", ErrReadOnly)
	errDiskFull = fmt.Errorf("%w: the disk is nearly full", errNoSpace)
)

// space accounts for the journal's room, and decides what may still be written.
type space struct {
	*state
	maxDisk int64
	reserve reserve
	// queuedBytes returns the size of the write queue. Its caller holds the journal's lock.
	queuedBytes func() int64
	// stateFileBytes is the size of the manifest and the checkpoint.
	stateFileBytes atomic.Int64

	// The journal's lock guards the rest. free is the disk's free space, or what MaxDisk leaves if that is less.
	free int64
	// room is how many more bytes the disk could take when it was last measured, less the records admitted since.
	// roomInLimit is the same for MaxDisk.
	room, roomInLimit int64
	// prepareFailed is true if the last attempt to get the next segment ready failed.
	prepareFailed bool
	// shortage is why appends have stopped, or nil.
	shortage error
}

// A floor is the free room below which one kind of write stops. Appends stop first, then the copies that a ledger's
// recovery makes, and compaction last.
func (sp *space) appendFloor() int64     { return 4 * sp.segmentSize }
func (sp *space) recoveryFloor() int64   { return 3 * sp.segmentSize / 2 }
func (sp *space) compactionFloor() int64 { return sp.segmentSize / 2 }

// slack is left free when the reserve is filled, so that not every small file has to draw on the reserve.
func (sp *space) slack() int64 { return sp.segmentSize / 4 }

// diskCost returns what entries take in a segment and its index.
func diskCost(entries ...[]byte) (bytes int64) {
	for _, data := range entries {
		bytes += recordHeaderSize + int64(len(data)) + slotSize
	}
	return bytes
}

// checkRoom returns why there is no room for so many more bytes, or nil. Only a ledger's recovery sets useHeldBack,
// which lets it write during a shortage and beyond MaxDisk. The caller holds the journal's lock.
func (sp *space) checkRoom(bytes int64, useHeldBack bool) error {
	room := sp.room
	if !useHeldBack {
		if sp.shortage != nil {
			return sp.shortage
		}
		room = min(room, sp.roomInLimit)
	}
	if room-bytes < sp.recoveryFloor() {
		return fmt.Errorf("%w for %s more", errNoSpace, humanize.IBytes(uint64(bytes)))
	}
	return nil
}

// charge takes admitted bytes off the room, and stops appends at their floor. The caller holds the journal's lock.
func (sp *space) charge(bytes int64) {
	sp.room -= bytes
	sp.roomInLimit -= bytes
	switch {
	case sp.shortage != nil:
	case sp.roomInLimit < sp.appendFloor():
		sp.stopAppends(fmt.Errorf("%w: near its limit of %s", errNoSpace, humanize.IBytes(uint64(sp.maxDisk))))
	case sp.room < sp.appendFloor():
		sp.stopAppends(errDiskFull)
	}
}

// stopAppends begins a shortage. It keeps the first reason, since the metastore records every change of reason. The
// caller holds the journal's lock.
func (sp *space) stopAppends(reason error) {
	if sp.shortage == nil {
		sp.shortage = reason
		sp.logger.Warn("taking no appends until space is freed", "reason", reason,
			"used", sp.used(), "held_back", sp.appendFloor())
		sp.wakeReclaimer.Notify()
	}
}

// anyShortage returns the shortage of space, or else that of descriptors or memory, or nil.
func (sp *space) anyShortage() error {
	sp.mu.Lock()
	defer sp.mu.Unlock()
	return cmp.Or(sp.shortage, sp.dir.retrying.shortage())
}

// used returns the size of all the journal's files. The caller holds the journal's lock.
func (sp *space) used() int64 {
	bytes := sp.reserve.bytes.Load() + sp.stateFileBytes.Load()
	for _, s := range sp.segments {
		bytes += s.Size + s.indexSize.Load()
	}
	return bytes
}

// leftInLimit returns how much MaxDisk lets the files grow. The caller holds the journal's lock.
func (sp *space) leftInLimit() int64 {
	if sp.maxDisk == 0 {
		return math.MaxInt64 / 2
	}
	return sp.maxDisk - sp.used()
}

// measure works out the room from the disk's free space, and begins or ends a shortage.
func (sp *space) measure() error {
	free, err := sp.dir.free()
	if err != nil {
		return err
	}
	sp.mu.Lock()
	defer sp.mu.Unlock()
	allocated := sp.reserve.bytes.Load() - sp.queuedBytes()
	for _, s := range sp.segments.between(sp.checkpointed+1, sp.history.LastSegment) {
		if !s.sealed() {
			allocated += s.Size - s.written
		}
	}
	left := sp.leftInLimit()
	sp.free = max(0, min(free, left))
	sp.room, sp.roomInLimit = free+allocated, left+allocated

	// The margin keeps a bookie at the floor from flapping. So does waiting for the reserve and the next segment, in
	// case a quota refuses space that seems to be free.
	margin := max(sp.segmentSize/2, sp.used()/32)
	ample := free >= sp.slack() && min(sp.room, sp.roomInLimit) >= sp.appendFloor()+margin
	if sp.shortage != nil && ample && !sp.prepareFailed && sp.reserve.bytes.Load() >= minSpares*sp.segmentSize {
		sp.shortage = nil
		sp.logger.Info("there is space again; taking appends")
	}
	if free < sp.slack()/2 {
		sp.stopAppends(errDiskFull)
	}
	sp.charge(0)
	return nil
}

// refillReserve measures the room, and grows the reserve with what is free.
func (sp *space) refillReserve() error {
	if sp.anyShortage() != nil {
		if err := sp.reserve.trim(minSpares); err != nil {
			return err
		}
	}
	// If the disk gives no figures, the last ones stand.
	if sp.measure() != nil {
		return nil
	}
	before := sp.reserve.bytes.Load()
	sp.mu.Lock()
	budget := sp.free - sp.slack()
	sp.mu.Unlock()
	err := sp.reserve.fill(budget)
	if sp.reserve.bytes.Load() != before {
		_ = sp.measure()
	}
	return err
}

// noteIfFull reports whether an error says that the disk is full, and stops appends if so.
func (sp *space) noteIfFull(err error) bool {
	if !disk.IsFull(err) {
		return false
	}
	sp.mu.Lock()
	defer sp.mu.Unlock()
	sp.stopAppends(errDiskFull)
	return true
}

// checkRetryableWrite is checkWrite for work that can be begun again, so a full disk does not count as a failure.
func (sp *space) checkRetryableWrite(err error) bool { return sp.noteIfFull(err) || sp.checkWrite(err) }

// fitWithinLimit shrinks the reserve, if the files could not otherwise grow by so many bytes within MaxDisk.
func (sp *space) fitWithinLimit(bytes int64) error {
	sp.mu.Lock()
	excess := bytes - sp.leftInLimit()
	sp.mu.Unlock()
	if excess <= 0 {
		return nil
	}
	return sp.reserve.release(excess)
}

// drawOnReserve runs a step that takes so many bytes, and retries it while the disk is full and the reserve lasts. It
// releases the reserve little by little, since whatever filled the disk may take what is released.
func (sp *space) drawOnReserve(bytes int64, step func() error) error {
	if err := sp.fitWithinLimit(bytes); err != nil {
		return err
	}
	for {
		if err := step(); !sp.noteIfFull(err) || sp.reserve.bytes.Load() == 0 {
			return err
		}
		if err := sp.reserve.release(max(bytes, sp.segmentSize/64)); err != nil {
			return err
		}
	}
}

// replaceFile saves a file durably, drawing on the reserve if need be.
func (sp *space) replaceFile(path string, data []byte) error {
	return sp.drawOnReserve(int64(len(data)), func() error { return disk.Replace(sp.dir.fs, path, data) })
}

// A reserve is the spare files from which segments are made. It also holds space back, where nothing else that fills
// the disk can take it. It is synced as it grows, since the start after a power cut may need it.
type reserve struct {
	dir       *directory
	spareSize int64
	// bytes is the sum of the spares' sizes.
	bytes atomic.Int64

	// mu guards the rest, and is held during I/O.
	mu sync.Mutex
	// spares is in order of size, and then of age.
	spares     []spare
	lastNumber int64
	// needsDirSync is true if a spare may have a name that is not yet durable.
	needsDirSync bool
}

type spare struct {
	number, size int64
	// stale is the offset up to which the file may still hold what it did as a segment.
	stale int64
}

// load finds the spares among a directory's files.
func (r *reserve) load(names []string) {
	r.mu.Lock()
	defer r.recountAndUnlock()
	for _, name := range names {
		if number, ok := numberOf(name, spareSuffix); ok {
			r.spares = append(r.spares, spare{number: number})
			r.lastNumber = max(r.lastNumber, number)
		}
	}
	r.readSizes()
	for i := range r.spares {
		r.spares[i].stale = r.spares[i].size
	}
}

// take opens the largest and newest spare under a new name, or else an empty file. A freed segment makes the best
// spare: its blocks have been written before, so a sync need not wait for the file system's metadata. take reports
// whether the file may still hold entries.
func (r *reserve) take(path string) (file disk.File, stale bool, err error) {
	r.mu.Lock()
	defer r.recountAndUnlock()
	if last := len(r.spares) - 1; last >= 0 {
		if err := r.dir.fs.Rename(r.pathOf(r.spares[last]), path); err != nil && !isMissing(err) {
			return nil, false, err
		}
		stale = r.spares[last].stale > firstGroup
		r.spares = r.spares[:last]
	}
	file, err = r.dir.openOrCreate(path)
	return file, stale, err
}

// recycle makes a spare of a file that is no longer a segment. If there are then too many, the smallest or oldest goes.
func (r *reserve) recycle(path string) error {
	size, err := r.dir.sizeOf(path)
	if err != nil {
		return err
	}
	r.mu.Lock()
	r.lastNumber++
	s := spare{number: r.lastNumber, size: size, stale: size}
	if err = r.dir.fs.Rename(path, r.pathOf(s)); err == nil {
		r.spares = append(r.spares, s)
		r.needsDirSync = true
	}
	r.recountAndUnlock()
	if isMissing(err) || disk.IsFull(err) {
		return r.dir.remove(path)
	}
	return cmp.Or(err, r.trim(maxSpares))
}

// eraseSome has zero overwrite one chunk of a spare's old contents, and reports false if there were none. The lock is
// held for only that long, so the preparer can take a spare meanwhile.
func (r *reserve) eraseSome(zero func(file disk.File, from, to int64) error) (found bool, err error) {
	r.mu.Lock()
	defer r.recountAndUnlock()
	r.readSizes()
	for i := range r.spares {
		s := &r.spares[i]
		s.stale = min(s.stale, s.size)
		if s.stale == 0 {
			continue
		}
		from := max(0, s.stale-eraseChunk)
		err = r.dir.change(r.pathOf(*s), func(file disk.File) error { return zero(file, from, s.stale) })
		if err == nil {
			s.stale = from
		}
		return true, err
	}
	return false, nil
}

// trim removes all but count spares.
func (r *reserve) trim(count int) error {
	r.mu.Lock()
	defer r.recountAndUnlock()
	for ; len(r.spares) > count; r.spares = r.spares[1:] {
		if err := r.dir.remove(r.pathOf(r.spares[0])); err != nil {
			return err
		}
	}
	return nil
}

// release gives the disk back so many bytes, or as many as the reserve has.
func (r *reserve) release(bytes int64) error {
	r.mu.Lock()
	defer r.recountAndUnlock()
	r.readSizes()
	for i := 0; i < len(r.spares) && bytes > 0; i++ {
		s := &r.spares[i]
		part := min(bytes, s.size)
		if err := r.resize(s, s.size-part); err != nil {
			return err
		}
		bytes -= part
	}
	return nil
}

// fill grows the spares to their full size, using at most budget bytes.
func (r *reserve) fill(budget int64) error {
	r.mu.Lock()
	defer r.recountAndUnlock()
	r.readSizes()
	for len(r.spares) < minSpares {
		r.lastNumber++
		r.spares = slices.Insert(r.spares, 0, spare{number: r.lastNumber})
	}
	for i := range slices.Backward(r.spares) {
		s := &r.spares[i]
		growth := min(r.spareSize-s.size, max(0, budget))
		if err := r.resize(s, s.size+growth); err != nil {
			return err
		}
		budget -= growth
	}
	if !r.needsDirSync {
		return nil
	}
	r.needsDirSync = false
	return r.dir.sync()
}

func (r *reserve) resize(s *spare, size int64) error {
	if size == s.size {
		return nil
	}
	file, err := r.dir.openOrCreate(r.pathOf(*s))
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := resize(file, size); err != nil {
		return err
	}
	shrunk := size < s.size
	s.size = size
	if shrunk {
		return nil
	}
	r.needsDirSync = true
	return file.Sync()
}

// readSizes reads the spares' sizes again, since an operator who is short of space may well have removed the files. If
// it cannot read one, the last known size stands.
func (r *reserve) readSizes() {
	for i, s := range r.spares {
		if size, err := r.dir.sizeOf(r.pathOf(s)); err == nil {
			r.spares[i].size = size
		}
	}
}

func (r *reserve) recountAndUnlock() {
	defer r.mu.Unlock()
	slices.SortStableFunc(r.spares, func(a, b spare) int { return cmp.Compare(a.size, b.size) })
	var bytes int64
	for _, s := range r.spares {
		bytes += s.size
	}
	r.bytes.Store(bytes)
}

func (r *reserve) pathOf(s spare) string { return r.dir.pathOf(s.number, spareSuffix) }
