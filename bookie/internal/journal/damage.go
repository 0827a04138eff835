package journal

// This file has what the journal tells the metastore about a bad disk: which ledgers need repair, and whether the
// disk can be read at all.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

// DamageReports is a queue of the ledgers that may need repair, each of them once. The journal's lock guards it. None
// of its methods does I/O.
type DamageReports struct {
	*state
	queue  []int64
	queued map[int64]bool
}

// Next returns up to n ledgers that still need repair. It moves them to the back of the queue, so that successive
// calls name every one.
func (d *DamageReports) Next(n int) (ledgers []int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; len(d.queue) > 0 && len(ledgers) < n; d.queue = d.queue[1:] {
		if id := d.queue[0]; d.table.ledgers[id].needsRepair() {
			ledgers = append(ledgers, id)
		} else {
			delete(d.queued, id)
		}
	}
	d.queue = append(d.queue, ledgers...)
	return ledgers
}

// Report names a ledger in heartbeats until it is repaired or deleted.
func (d *DamageReports) Report(ledger int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l := d.table.ledgers[ledger]; l != nil {
		d.requireVerification(ledger, l)
	}
}

// StopReporting drops the reports of the ledgers from first up to limit, which nobody will repair.
func (d *DamageReports) StopReporting(first, limit int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queue = slices.DeleteFunc(d.queue, func(id int64) bool {
		if id < first || id >= limit {
			return false
		}
		delete(d.queued, id)
		return true
	})
}

// reportUnreadable reports a ledger because the disk failed to read an entry. The error may pass, so the entry is not
// recorded as lost. A repair replaces it if it still cannot be read.
func (d *DamageReports) reportUnreadable(ledger, entry int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l := d.table.ledgers[ledger]; l != nil && !l.ignored.covers(only(entry)) {
		d.requireVerification(ledger, l)
	}
}

// reportAll reports every ledger, because records may have been lost without trace. Some may have been tombstones, and
// only the metastore can tell which deleted ledgers have come back. Ledgers of earlier eras are left out, since it
// would never answer for those that it does not know. The caller holds the journal's lock.
func (d *DamageReports) reportAll() {
	for id, l := range d.table.ledgers {
		if !d.history.fromEarlierEra(id) {
			d.requireVerification(id, l)
		}
	}
}

// requireVerification reports a ledger though no entry is known to be damaged. The caller holds the journal's lock.
func (d *DamageReports) requireVerification(ledger int64, l *storedLedger) {
	l.unverified = true
	d.enqueue(ledger)
}

// enqueue adds a ledger to the queue, unless it is there. The caller holds the journal's lock.
func (d *DamageReports) enqueue(ledger int64) {
	if !d.queued[ledger] {
		d.queue = append(d.queue, ledger)
		d.queued[ledger] = true
	}
}

const (
	// The disk is tested once failedReads reads in a row have failed, over at least failingTime.
	failedReads = 8
	failingTime = 2 * time.Second
	// testedSegments is how many segments that test tries to read.
	testedSegments = 4
)

// readHealth takes the journal offline when the disk can read nothing. Its fields are atomic, so reads need no lock.
type readHealth struct {
	*state
	// failures counts the reads that have failed in a row, and since is when the first of them did.
	failures atomic.Int64
	since    atomic.Pointer[time.Time]
	offline  atomic.Pointer[error]
}

// Offline returns why the disk must not be used again in this run, or nil.
func (j *Journal) Offline() error {
	if reason := j.reader.health.offline.Load(); reason != nil {
		return *reason
	}
	return nil
}

// observe is told how each read ended. A client may ask again and again for one bad sector, which must not take the
// other ledgers offline. So a streak of failures counts only if nothing else can be read either.
func (h *readHealth) observe(err error) {
	switch {
	case err == nil:
		h.failures.Store(0)
		return
	case errors.Is(err, ErrDamaged), errors.Is(err, ErrNoEntry), disk.IsExhausted(err),
		errors.Is(err, context.Canceled):
		return
	}
	failures := h.failures.Add(1)
	if failures == 1 {
		h.since.Store(new(time.Now()))
	}
	if since := h.since.Load(); failures < failedReads || since == nil || time.Since(*since) < failingTime {
		return
	}
	h.failures.Store(0)
	if !h.canReadAnything() && h.offline.CompareAndSwap(nil, new(fmt.Errorf("its disk keeps failing reads: %w", err))) {
		h.logger.Error("the disk keeps failing reads; offline until restarted", "error", err)
	}
}

// canReadAnything tries the headers of a few segments, spread over the journal.
func (h *readHealth) canReadAnything() bool {
	segments := h.listSegments()
	for i := 0; i < len(segments); i += len(segments)/testedSegments + 1 {
		err := h.dir.withSegment(segments[i].Number, func(file disk.File) error {
			file.Evict() // Otherwise the cache would answer for a dead disk.
			_, err := disk.ReadRange(file, 0, segmentHeaderSize)
			return err
		})
		if err == nil {
			return true
		}
	}
	return false
}
