package journal

// This file gives the writer room for each group: it grows the current segment, or ends it and rolls to the next. All
// of it runs on the writer's goroutine.

import "errors"

// allocate finds space for a group in the current segment or the next, or fails with errDiskFull.
func (w *writer) allocate(size int64) error {
	if s := w.segment; s != nil && s.written < w.segmentSize && !s.missing.Load() {
		if err := w.growSegment(size); !errors.Is(err, errDiskFull) || s.written == firstGroup {
			return err
		}
	}
	if err := w.rollSegment(); err != nil {
		return err
	}
	return w.growSegment(size)
}

// growSegment lengthens the segment's file if a group would run past its end.
func (w *writer) growSegment(size int64) error {
	s := w.segment
	end := s.written + size + paddingSize(s.written, size)
	if end <= s.Size {
		return nil
	}
	err := w.space.fitWithinLimit(end - s.Size)
	if err == nil {
		err = resize(w.file, end)
	}
	if w.space.noteIfFull(err) {
		return errDiskFull
	}
	return err
}

// rollSegment moves on to the segment that the preparer has ready.
func (w *writer) rollSegment() error {
	if err := w.syncBuffered(); err != nil {
		return err
	}
	select {
	case next := <-w.prepared:
		if next.segment == nil {
			return errDiskFull
		}
		w.endSegment()
		w.segment, w.file = next.segment, next.file
		w.zeroed = 0
		return nil
	case <-w.failed:
		return w.ReadOnlyErr()
	}
}

// rollEarly moves on from a segment that the eraser waits for. If there is no room for another, the eraser asks again.
func (w *writer) rollEarly() error {
	w.mu.Lock()
	wanted := w.segment == nil || w.segment.Number <= w.endThrough
	w.mu.Unlock()
	if !wanted {
		return nil
	}
	if err := w.rollSegment(); !errors.Is(err, errDiskFull) {
		return err
	}
	return nil
}

// endSegment closes the current segment, if there is one, and passes it to the sealer.
func (w *writer) endSegment() {
	s := w.segment
	if s == nil {
		return
	}
	_ = w.file.Close() // All that was confirmed has been synced.
	w.segment, w.file = nil, nil

	w.mu.Lock()
	if w.failure != nil {
		w.mu.Unlock()
		return
	}
	s.End = s.written
	checkpoint := encodeCheckpoint(w.table, s.Number)
	w.mu.Unlock()
	select {
	case w.full <- fullSegment{s, checkpoint}:
	case <-w.failed:
	}
}
