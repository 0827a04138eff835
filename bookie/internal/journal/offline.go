package journal

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// The disk is put to a test once so many reads in a row have failed, over so long.
	failedReads = 8
	failingTime = 2 * time.Second
	// testedSegments is how many segments that test tries.
	testedSegments = 4
)

// readHealth follows the reads that the disk has failed since the last that it did not.
type readHealth struct {
	failures atomic.Int64
	since    atomic.Pointer[time.Time]
	offline  atomic.Pointer[error]
}

// Offline returns why the disk is not to be used again in this run, or nil.
func (j *Journal) Offline() error {
	if reason := j.reads.offline.Load(); reason != nil {
		return *reason
	}
	return nil
}

// noteRead is told how a read ended. A reader may ask again and again for one bad
// sector, which must not cost the other ledgers their bookie. So a streak of
// failures counts only if nothing else can be read either.
func (j *Journal) noteRead(err error) {
	h := &j.reads
	switch {
	case err == nil:
		h.failures.Store(0)
		return
	case errors.Is(err, ErrDamaged) || errors.Is(err, ErrNoEntry) || disk.IsExhausted(err):
		return
	}
	failures := h.failures.Add(1)
	if failures == 1 {
		h.since.Store(new(time.Now()))
	}
	if since := h.since.Load(); failures < failedReads || since == nil || time.Since(*since) < failingTime {
		return
	}
	if h.failures.Store(0); j.readsAnything() {
		return
	}
	if h.offline.CompareAndSwap(nil, new(fmt.Errorf("its disk keeps failing reads: %w", err))) {
		j.Logger.Error("the disk keeps failing reads; offline until restarted", "error", err)
	}
}

// readsAnything tries the beginnings of some segments, spread over the journal.
func (j *Journal) readsAnything() bool {
	j.mu.Lock()
	segments := j.segments
	j.mu.Unlock()
	for i := 0; i < len(segments); i += len(segments)/testedSegments + 1 {
		err := j.withFile(j.pathOf(segments[i].Number, segmentSuffix), func(file disk.File) error {
			file.Evict() // The cache would answer for a dead disk.
			_, err := file.ReadAt(make([]byte, segmentHeaderSize), 0)
			return err
		})
		if err == nil || errors.Is(err, io.EOF) {
			return true
		}
	}
	return false
}
