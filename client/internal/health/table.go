// Package health decides where a producer's unkeyed messages should go, from how its partitions have answered. It does
// no I/O and reads no clock.
//
// The invariants: some partition is always open to new messages, however bad all are; a message is moved only to a
// partition that has worked since its own became unhealthy, so none goes round and round in an outage; and whatever is
// avoided is probed, so it comes back by itself.
package health

import (
	"cmp"
	"slices"
	"time"
)

const (
	// maxHold is how long messages that are due to move are held back in the hope of a fallback.
	maxHold = time.Second

	reviewInterval = 100 * time.Millisecond
	probeInterval  = 500 * time.Millisecond
	// probesPerReview spares a failing cluster a probe of thousands of partitions at once.
	probesPerReview = 32

	// An owner is slow if each of its latest round trips took slowFactor times as long as the quickest owner's, and
	// slowMargin more.
	roundTrips = 3
	slowFactor = 4
	slowMargin = 50 * time.Millisecond
)

// A rank says how fit a partition is for new messages. The lowest is the best.
type rank int

const (
	healthy rank = iota
	slow
	// suspect is for a partition whose owner failed for another partition, or was unreachable, and has not worked since.
	suspect
	failing
)

type partition struct {
	owner *owner
	// failingSince is zero if the partition has worked since it last failed.
	failingSince, workedAt time.Time
	nextProbe              time.Time
}

type owner struct {
	suspectSince time.Time
	slow         bool
	nextProbe    time.Time

	// trips holds the latest round trips, newest first, and measuredAt is when the newest ended.
	trips      [roundTrips]time.Duration
	measuredAt time.Time
}

func (p *partition) rank() rank {
	switch {
	case !p.failingSince.IsZero():
		return failing
	case !p.owner.suspectSince.IsZero():
		return suspect
	case p.owner.slow:
		return slow
	}
	return healthy
}

// unhealthySince is zero unless the partition is failing or suspect.
func (p *partition) unhealthySince() time.Time {
	if p.failingSince.IsZero() {
		return p.owner.suspectSince
	}
	return p.failingSince
}

// latency is zero until the owner has made enough round trips.
func (o *owner) latency() time.Duration { return slices.Min(o.trips[:]) }

// A Table holds what a producer has seen of one topic's partitions and their owners.
type Table struct {
	// MoveDelay is how long a partition is unhealthy before its messages are moved.
	MoveDelay time.Duration

	// partitions never shrinks, since a removed one may still be heard from.
	partitions []partition
	writable   int
	owners     map[string]*owner

	reviewAt time.Time
	best     rank
	// fallback is the healthy partition that worked last. searching is set when a better one is needed.
	fallback  int
	searching bool
	// standby is the first partition to have worked, until it stops being healthy and the next to work replaces it.
	standby int
	// probeTurn is the partition last considered for a probe.
	probeTurn int
}

// SetOwners says how many partitions take writes and who owns each. Call it before any other method, and then whenever
// either may have changed.
func (t *Table) SetOwners(partitions int, ownerOf func(partition int) string) {
	t.partitions = append(t.partitions, make([]partition, max(partitions-len(t.partitions), 0))...)
	t.writable = partitions
	owners := make(map[string]*owner, len(t.owners))
	for i := range t.partitions {
		p, addr := &t.partitions[i], ownerOf(i)
		if owners[addr] == nil {
			owners[addr] = cmp.Or(t.owners[addr], new(owner))
		}
		if p.owner != owners[addr] {
			p.owner = owners[addr]
			p.nextProbe, t.reviewAt = time.Time{}, time.Time{}
		}
	}
	t.owners = owners
}

// Worked notes that a partition has taken a write or passed a probe.
func (t *Table) Worked(partition int, sent, now time.Time) {
	p := &t.partitions[partition]
	if p.rank() >= suspect {
		t.reviewAt = now
	}
	if _, found := t.Standby(); !found {
		t.standby = partition
	}
	o := p.owner
	p.workedAt = now
	p.failingSince, o.suspectSince = time.Time{}, time.Time{}
	if !o.slow {
		t.fallback = partition
	}
	// Calls that overlap count once, or one delay would make an owner slow.
	if !sent.Before(o.measuredAt) {
		copy(o.trips[1:], o.trips[:])
		o.trips[0], o.measuredAt = now.Sub(sent), now
	}
}

// Failed notes that a partition has refused a write or a probe, or is late to answer. One that keeps being reported is
// not probed: its retries serve as probes.
func (t *Table) Failed(partition int, now time.Time) {
	p := &t.partitions[partition]
	if p.failingSince.IsZero() {
		p.failingSince, t.reviewAt = now, now
		t.suspect(p.owner, now)
	}
	p.nextProbe = now.Add(probeInterval)
}

// Unreachable notes that a partition's calls must go through another broker. That is usual behind a load balancer, so
// it counts only until the owner first answers.
func (t *Table) Unreachable(partition int, now time.Time) {
	if o := t.partitions[partition].owner; o.measuredAt.IsZero() {
		t.suspect(o, now)
	}
}

func (t *Table) suspect(o *owner, now time.Time) {
	if o.suspectSince.IsZero() {
		o.suspectSince, t.reviewAt = now, now
	}
}

// Unhealthy reports whether a partition may be unable to take writes.
func (t *Table) Unhealthy(partition int) bool { return t.partitions[partition].rank() >= suspect }

// Untried reports whether a partition has yet to take a write or pass a probe.
func (t *Table) Untried(partition int) bool { return t.partitions[partition].workedAt.IsZero() }

// Standby returns the partition that is tried first as a fallback, if one is known to work. It stays the same while it
// is healthy, so a sender can keep later messages out of it.
func (t *Table) Standby() (int, bool) { return t.standby, t.workedSince(t.standby, time.Time{}) }

func (t *Table) workedSince(partition int, since time.Time) bool {
	p := &t.partitions[partition]
	return partition < t.writable && p.rank() == healthy && p.workedAt.After(since)
}

// Hold reports whether a partition's unkeyed messages should wait to be sent. Until they are, they can be moved without
// any doubt about their outcome.
func (t *Table) Hold(partition int, now time.Time) bool {
	since := t.partitions[partition].unhealthySince()
	return t.writable > 1 && !since.IsZero() && now.Sub(since) < t.MoveDelay+maxHold
}

// Fallback returns where to move an unhealthy partition's unkeyed messages, if they should move now. If no place is
// known to be better, the next probes look for one.
func (t *Table) Fallback(partition int, now time.Time) (int, bool) {
	since := t.partitions[partition].unhealthySince()
	if since.IsZero() || now.Sub(since) < t.MoveDelay {
		return 0, false
	}
	if t.workedSince(t.standby, since) {
		return t.standby, true
	}
	t.searching = true
	return t.fallback, t.workedSince(t.fallback, since)
}

// Due reports whether it is time for a review.
func (t *Table) Due(now time.Time) bool { return !now.Before(t.reviewAt) }

// Review decides afresh which owners are slow and which partitions are avoided.
func (t *Table) Review(now time.Time) {
	t.reviewAt = now.Add(reviewInterval)
	var quickest time.Duration
	for i := range t.writable {
		if d := t.partitions[i].owner.latency(); d > 0 && !t.Unhealthy(i) && (quickest == 0 || d < quickest) {
			quickest = d
		}
	}
	for _, o := range t.owners {
		o.slow = quickest > 0 && o.latency() > slowFactor*quickest+slowMargin
	}
	t.best = failing
	for i := range t.writable {
		t.best = min(t.best, t.partitions[i].rank())
	}
}

// Avoided reports whether new messages should go to other partitions. Ask just after a review.
func (t *Table) Avoided(partition int) bool { return t.partitions[partition].rank() > t.best }

// Probes returns the partitions to probe now. Report how each probe ends to Worked or Failed.
func (t *Table) Probes(now time.Time) (due []int) {
	if standby, found := t.Standby(); found && t.searching && !now.Before(t.partitions[standby].nextProbe) {
		t.partitions[standby].nextProbe = now.Add(probeInterval)
		due = append(due, standby)
	}
	for range t.writable {
		t.probeTurn = (t.probeTurn + 1) % t.writable
		p := &t.partitions[t.probeTurn]
		rank := p.rank()
		ownerTimed := rank == slow && now.Before(p.owner.nextProbe) // one partition is enough to time a slow owner
		if now.Before(p.nextProbe) || rank == healthy && !t.searching || ownerTimed {
			continue
		}
		p.nextProbe, p.owner.nextProbe = now.Add(probeInterval), now.Add(probeInterval)
		due = append(due, t.probeTurn)
		if len(due) == probesPerReview {
			break
		}
	}
	t.searching = false
	return due
}
