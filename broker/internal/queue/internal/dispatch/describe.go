package dispatch

// This file describes a queue to its operator: its counts and its blocked keys. Nothing here affects which jobs are
// given out.

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// maxKeysShown bounds the blocked keys in a description.
const maxKeysShown = 100

// A Description is what a dispatcher knows of its queue. The caller accounts for the messages that have not been read.
type Description struct {
	*brokerapi.QueueDescription
	Progress []Progress

	// blocked has the keys to show. retries has each source's packed retries, whose times count from retryEpoch.
	blocked    []BlockedKey
	retries    []meta.SpanList
	retryEpoch time.Time
}

// A BlockedKey is a blocked key, and the place of its head. Its Key is nil if that has to be read from there.
type BlockedKey struct {
	*brokerapi.BlockedKey
	Source   int32
	Position int64

	hash meta.KeyHash
}

// Describe describes the queue. stallTime is StallTime, unless a test has shortened it.
func (d *Dispatcher) Describe(now time.Time, stallTime time.Duration) *Description {
	waiting := d.counts[following] + d.counts[delayed] + d.counts[deadLettering]
	due := d.countDueRetries(now)
	description := &Description{retryEpoch: d.retries.epoch, QueueDescription: &brokerapi.QueueDescription{
		Ready:        int64(d.counts[ready]+d.counts[unplaced]) + due,
		Leased:       int64(d.counts[leased]),
		Waiting:      int64(waiting) + d.retries.count - due + d.keys.unread,
		BlockedCount: int64(len(d.keys.retrying)),
		Note:         d.whyStalled(now, stallTime),
	}}
	if m := d.longestLeased(); m != nil && now.Sub(m.lease.began) > d.usualJobTime(stallTime) {
		description.LongRunningMs = now.Sub(m.lease.began).Milliseconds()
		description.LongRunning = &brokerapi.JobSummary{
			ID: &brokerapi.JobId{Partition: m.origin.partition, Offset: m.origin.offset}, Key: m.name().key,
			State: brokerapi.JobState_LEASED, Failures: m.failures, Reason: m.reason, Worker: m.lease.Worker,
		}
	}
	var most []*keyQueue
	for _, q := range d.keys.queues {
		for _, b := range q.backlogs {
			if b.recount != nil {
				// The queue must not seem empty before the count is known.
				description.Waiting += max(b.recount.count, 1)
				description.Note = "the jobs that a purge has left are being counted"
			}
		}
		if q.head != nil && q.blocked() {
			description.BlockedCount++
		} else if q.head != nil || !d.keys.isRetrying(q.hash) {
			continue
		}
		if len(most) < maxKeysShown || mostWaiting(q, most[maxKeysShown-1]) < 0 {
			i, _ := slices.BinarySearchFunc(most, q, mostWaiting)
			most = slices.Insert(most[:min(len(most), maxKeysShown-1)], i, q)
		}
	}
	for _, q := range most {
		description.blocked = append(description.blocked, q.describe(now))
	}
	for _, s := range d.sources {
		progress := Progress{Partition: s.partition, Next: s.next, inherited: s.inherited}
		description.Progress = append(description.Progress, progress)
		description.retries = append(description.retries, s.retries)
	}
	d.subtractDiscarded(description)
	return description
}

// subtractDiscarded takes out of a description the messages that have been discarded, and have yet to be dropped.
func (d *Dispatcher) subtractDiscarded(description *Description) {
	d.discardedOpen = slices.DeleteFunc(d.discardedOpen, func(m *message) bool { return m.state == done })
	for _, m := range d.discardedOpen {
		if m.state == leased {
			description.Leased--
		} else {
			description.Waiting--
		}
	}
	behind := make(map[meta.KeyHash]int64)
	for at, key := range d.discarded {
		if s := d.source(at.partition); s != nil && s.hasRead(at.offset) {
			behind[key]++
			description.Waiting = max(description.Waiting-1, 0)
		} else if s != nil {
			description.Progress[at.partition+1].Discarded++
		}
	}
	for _, k := range description.blocked {
		k.Waiting = max(k.Waiting-behind[k.hash], 0)
	}
}

func mostWaiting(a, b *keyQueue) int {
	return cmp.Or(cmp.Compare(b.waiting(), a.waiting()), cmp.Compare(a.hash, b.hash))
}

// BlockedKeys returns the blocked keys that have most waiting. It looks through the packed retries, which takes a
// while, and so it does not use the dispatcher.
func (d *Description) BlockedKeys(now time.Time) []BlockedKey {
	blocked := slices.Clone(d.blocked)
	known, packed := make(map[meta.KeyHash]int), 0
	for i, k := range blocked {
		if known[k.hash] = i; k.State == 0 {
			packed++
		}
	}
	for source, retries := range d.retries {
		for span := range retries.From(0) {
			if packed == 0 && len(blocked) == int(min(d.BlockedCount, maxKeysShown)) {
				return blocked
			}
			i, isKnown := known[span.Key]
			switch {
			case isKnown:
				packed--
			case span.Key > meta.NoKey && len(blocked) < maxKeysShown:
				i, blocked = len(blocked), append(blocked, BlockedKey{BlockedKey: new(brokerapi.BlockedKey)})
			default:
				continue
			}
			k := &blocked[i]
			k.Source, k.Position = int32(source)+meta.DeadLetters, span.First
			k.Partition, k.Offset, _ = span.OriginOf(k.Source, span.First)
			k.State, k.Failures, k.Reason = brokerapi.JobState_RETRYING, span.Failures, span.Reason
			k.RetryInMs = max(span.Due-now.Sub(d.retryEpoch).Milliseconds(), 0)
		}
	}
	return blocked
}

// Progress is how far a dispatcher has got in one partition.
type Progress struct {
	Partition int32
	// Next is the first offset that has not been read.
	Next int64
	// Discarded counts the messages that have been discarded and have yet to be read.
	Discarded int64
	inherited []metaapi.Range
}

// Ahead counts the messages beyond Next that the dispatcher knows of. It leaves out the partition's gaps, which an
// earlier dispatcher may have recorded as done, but which hold no messages.
func (p Progress) Ahead(gaps []meta.Gap) (messages int64) {
	for _, r := range p.inherited {
		messages += r.Limit - r.First
		for _, gap := range gaps {
			if gap.Entries == nil {
				messages -= max(0, min(r.Limit, gap.Next)-max(r.First, gap.First))
			}
		}
	}
	return messages
}

// blocked reports whether a key whose head is open waits for more than a free worker.
func (q *keyQueue) blocked() bool {
	switch q.head.state {
	case ready:
		return q.head.failures > 0
	case leased:
		return q.waiting() > 0
	}
	return true
}

// describe leaves out the head if that is not open.
func (q *keyQueue) describe(now time.Time) BlockedKey {
	k := BlockedKey{BlockedKey: &brokerapi.BlockedKey{Key: q.prefix, Waiting: q.waiting()}, hash: q.hash}
	m := q.head
	if m == nil {
		return k
	}
	k.Key = m.name().key
	k.Source, k.Position, k.Partition, k.Offset = m.source.partition, m.offset, m.origin.partition, m.origin.offset
	k.State, k.Failures, k.Reason = brokerapi.JobState_DYING, m.failures, m.reason
	switch m.state {
	case leased:
		k.State, k.Worker = brokerapi.JobState_LEASED, m.lease.Worker
	case ready:
		k.State = brokerapi.JobState_RETRYING
	case delayed:
		k.State, k.RetryInMs = brokerapi.JobState_RETRYING, max(m.due.Sub(now).Milliseconds(), 0)
	}
	return k
}
