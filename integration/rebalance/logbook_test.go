package rebalance

import (
	"fmt"
	"slices"
	"sync"
	"time"
)

// A logbook records who handles each partition, and when.
type logbook struct {
	mu     sync.Mutex
	tracks [partitions]track
}

type track struct {
	next uint64
	// member handled the last message, and has handled all since it took over.
	member         int
	tookOver, last time.Time
	// pause is the longest time between messages since the event began.
	pause time.Duration
}

// An outcome is what one event did to the group.
type outcome struct {
	moved int
	// settled runs from the event until the last partition to move had a message
	// handled by its new member.
	settled time.Duration
	// pause is the longest time between messages in a partition that did not move.
	pause time.Duration
}

// record fails unless a message is its partition's next.
func (l *logbook) record(member, partition int, number uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	t, now := &l.tracks[partition], time.Now()
	if number != t.next {
		return fmt.Errorf("member %d got message %d of partition %d, where %d was due after member %d", member, number, partition, t.next, t.member)
	}
	if member != t.member {
		t.member, t.tookOver = member, now
	}
	t.next, t.last, t.pause = number+1, now, max(t.pause, now.Sub(t.last))
	return nil
}

// begin starts the record of an event.
func (l *logbook) begin() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.tracks {
		l.tracks[i].pause = 0
	}
	return time.Now()
}

func (l *logbook) outcome(began time.Time) (o outcome) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.tracks {
		if t.tookOver.After(began) {
			o.moved, o.settled = o.moved+1, max(o.settled, t.tookOver.Sub(began))
		} else {
			o.pause = max(o.pause, t.pause, time.Since(t.last))
		}
	}
	return o
}

// even reports whether the n members from first on, and no others, are handling
// the partitions in equal shares.
func (l *logbook) even(first, n int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	shares := make([]int, n)
	for _, t := range l.tracks {
		if t.member < first {
			return false
		}
		shares[t.member-first]++
	}
	return slices.Max(shares)-slices.Min(shares) <= 1
}

// reached reports whether each partition has had so many messages handled.
func (l *logbook) reached(n uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !slices.ContainsFunc(l.tracks[:], func(t track) bool { return t.next != n })
}
