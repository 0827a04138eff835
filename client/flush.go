package client

import (
	"cmp"
	"context"
	"slices"
)

// A flush waits for the messages that a buffer had accepted when it began. No batch
// holds messages from both sides of that moment.
type flush struct {
	// last is the number of the last of them, and left the cost of those without an outcome.
	last uint64
	left int
	done chan struct{}
	// failure is the first among them that this flush is to report.
	failure error
}

// startFlush returns a flush of all that has been accepted.
func (b *buffer) startFlush() *flush {
	f := &flush{last: b.accepted, left: b.used, done: make(chan struct{}), failure: b.unreported}
	b.unreported = nil
	if f.left > 0 {
		b.sealAll()
		b.flushes = append(b.flushes, f)
	}
	return f
}

func (b *buffer) flush(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	// The buffer cannot tell whose message failed, so no later caller may be told nil.
	earlier := b.failure
	f := b.startFlush()
	if f.left > 0 {
		b.mu.Unlock()
		select {
		case <-f.done:
		case <-ctx.Done():
		}
		b.mu.Lock()
	}
	switch {
	case f.left > 0:
		b.flushes = slices.DeleteFunc(b.flushes, func(other *flush) bool { return other == f })
		b.unreported = cmp.Or(f.failure, b.unreported)
		return unknown(ctx.Err())
	case f.failure == nil && earlier != nil:
		return errorf(ErrFailedEarlier, "%v: %v", ErrFailedEarlier, earlier)
	}
	return f.failure
}

// advanceFlushes ends the flushes that waited only for a batch that has had its callbacks.
func (b *buffer) advanceFlushes(settled *batch) {
	b.flushes = slices.DeleteFunc(b.flushes, func(f *flush) bool {
		if settled.first() <= f.last {
			if f.left -= settled.cost; f.left == 0 {
				close(f.done)
			}
		}
		return f.left == 0
	})
}

// flushBetween reports whether a flush waits for the message numbered earlier, and not for the later.
func (b *buffer) flushBetween(earlier, later uint64) bool {
	return slices.ContainsFunc(b.flushes, func(f *flush) bool { return earlier <= f.last && f.last < later })
}

// noteFailure gives a message's failure to every flush that waits for it, or else keeps it for the next.
func (b *buffer) noteFailure(number uint64, err error) {
	b.failure = cmp.Or(b.failure, err)
	awaited := false
	for _, f := range b.flushes {
		if number <= f.last {
			f.failure, awaited = cmp.Or(f.failure, err), true
		}
	}
	if !awaited {
		b.unreported = cmp.Or(b.unreported, err)
	}
}

// noteLoss is noteFailure for messages that had been acknowledged, which concern every flush.
func (b *buffer) noteLoss(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.noteFailure(0, err)
}
