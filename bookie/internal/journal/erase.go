package journal

// This file removes the data of dead entries from the journal's files, without moving any live entry. That data can be
// in three places, and a pass of the eraser deals with each:
//
//	a spare               is overwritten with zeros
//	an unsealed segment   is ended early, and the reclaimer then truncates what a reused file holds past its end
//	a sealed segment      has the data of its dead records overwritten with zeros
//
// Erasure changes neither a live record nor a good header. So a torn write damages only data that is dead already, and
// a scan still finds every record. Erasure waits for the checkpoint to cover a segment, since recovery would take an
// erased record for damage.

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// The first pass begins one part in firstEraseDivisor of the interval after a start, so that restarts do not put off
	// erasure.
	firstEraseDivisor = 30
	// maxEraseTime is how long the eraser works before it saves its progress and lets the reclaimer free space.
	maxEraseTime = 10 * time.Second
	// eraseChunk is the most that is overwritten at once.
	eraseChunk = 1 << 20
)

// The eraser belongs to the reclaimer's goroutine, so no segment is freed or reused while it is being erased.
type eraser struct {
	*state
	space    *space
	store    *segmentStore
	files    *stateFiles
	interval time.Duration
	nextPass time.Time
	// unfinished is true if the last step ran out of time. No pass begins then, or later segments might never be reached.
	unfinished bool
}

func newEraser(j *Journal, interval time.Duration) *eraser {
	return &eraser{
		state: j.state, space: j.space, store: j.store, files: j.stateFiles,
		interval: interval, nextPass: time.Now().Add(interval / firstEraseDivisor),
	}
}

// step begins a pass if one is due, and goes on with the current one. It takes the checkpointed segments that have live
// entries, and returns the error of a write.
func (e *eraser) step(ctx context.Context, live []*segment) error {
	if !e.unfinished && !time.Now().Before(e.nextPass) {
		e.nextPass = time.Now().Add(e.interval)
		// The spares go first, so that clean files replace the segments that are ended early.
		err := e.eraseSpares(ctx)
		e.markSegments()
		if !e.space.checkRetryableWrite(err) {
			return err
		}
	}
	e.requestRoll()
	return e.eraseSegments(ctx, live)
}

func (e *eraser) eraseSpares(ctx context.Context) (err error) {
	for more := true; more && err == nil && ctx.Err() == nil; {
		more, err = e.space.reserve.eraseSome(e.zero)
	}
	return err
}

// markSegments puts every segment in the pass, and decides which must end early.
func (e *eraser) markSegments() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.segments {
		s.eraseDue = true
		if s.hasGarbage && !s.sealed() {
			e.endThrough = s.Number
		}
	}
}

// requestRoll asks the writer for one roll, if a segment has yet to end early. Asking for one at a time keeps the
// writer from waiting for the preparer.
func (e *eraser) requestRoll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last := e.segments.between(e.endThrough, e.endThrough); len(last) > 0 && !last[0].sealed() {
		e.wakeRoll.Notify()
	}
}

func (e *eraser) eraseSegments(ctx context.Context, live []*segment) error {
	stopAt := time.Now().Add(maxEraseTime)
	erased := false
	e.unfinished = false
	for _, s := range live {
		if ctx.Err() != nil || time.Now().After(stopAt) {
			e.unfinished = true
			e.wakeReclaimer.Notify()
			break
		}
		// The writer has finished with the segment, so only this goroutine changes Unerased.
		s.eraseDue = s.eraseDue && s.Unerased != s.liveEntries
		if !s.eraseDue {
			continue
		}
		if err := e.eraseSegment(s); err != nil {
			return err
		}
		erased = true
	}
	if !erased {
		return nil
	}
	return e.files.saveManifest()
}

// eraseSegment erases all that lies between a segment's live records. The index cannot say where the dead ones are,
// since it leaves out those that are damaged, or were deleted before the segment ended.
func (e *eraser) eraseSegment(s *segment) error {
	live, readErr := e.liveSlots(s)
	if readErr != nil {
		e.postponeReclaim(s, readErr)
		return nil
	}
	err := e.dir.change(e.dir.pathOf(s.Number, segmentSuffix), func(file disk.File) error {
		var size int64
		size, readErr = file.Size()
		from := int64(firstGroup)
		for _, next := range append(live, slot{offset: uint32(s.End)}) {
			scan := newScanner(file, min(int64(next.offset), size), s.segmentID)
			for start, end := range scan.dataFrom(from) {
				if err := e.zero(file, start, end); err != nil {
					return err
				}
			}
			readErr = cmp.Or(readErr, scan.err)
			from = next.end()
		}
		return nil
	})
	if failure := cmp.Or(err, readErr); failure != nil {
		e.postponeReclaim(s, failure)
		return err
	}
	s.eraseDue = false
	e.mu.Lock()
	defer e.mu.Unlock()
	s.Unerased = int64(len(live))
	return nil
}

// liveSlots returns the slots of a segment's live entries, in order of offset.
func (e *eraser) liveSlots(s *segment) (live []slot, err error) {
	err = e.store.withIndex(s, func(x index) error {
		live = nil
		return e.store.walkLive(s, x, func(r row, extent extent) error {
			slots, err := x.slotsOf(r, extent.interval)
			live = append(live, slots...)
			return err
		})
	})
	slices.SortFunc(live, func(a, b slot) int { return cmp.Compare(a.offset, b.offset) })
	return live, err
}

// zero overwrites part of a file with zeros, but for the chunks that it can read and that hold only zeros already.
func (e *eraser) zero(file disk.File, from, to int64) error {
	chunk := make([]byte, min(to-from, eraseChunk))
	for ; from < to; from += eraseChunk {
		chunk = chunk[:min(to-from, eraseChunk)]
		_, err := file.ReadAt(chunk, from)
		if err == nil && bytes.Count(chunk, []byte{0}) == len(chunk) {
			continue
		}
		clear(chunk)
		if _, err := file.WriteAt(chunk, from); err != nil {
			return err
		}
		e.Counts.ErasedBytes.Add(int64(len(chunk)))
	}
	return nil
}
