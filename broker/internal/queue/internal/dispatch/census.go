package dispatch

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// keysShown bounds the blocked keys in a description.
const keysShown = 100

// A Progress is how far a board has got in one partition.
type Progress struct {
	Partition int32
	// Oldest is the first offset that is not done, and Next the first not read.
	Oldest, Next int64
	// ahead holds the offsets beyond Next that are open or done.
	ahead []*metaapi.Span
}

// Ahead counts the messages beyond Next that are open or done. An earlier board
// may have passed over the partition's gaps, which hold none.
func (r Progress) Ahead(gaps []meta.Gap) (messages int64) {
	for _, span := range r.ahead {
		messages += span.Limit - span.First
		for _, gap := range gaps {
			if gap.Entries == nil {
				messages -= max(0, min(span.Limit, gap.Next)-max(span.First, gap.First))
			}
		}
	}
	return messages
}

// Describe returns what the board knows of its queue. What it has not read, it leaves
// to the caller, who is told where that begins.
func (b *Dispatcher) Describe(now time.Time) (*brokerapi.QueueDescription, []Progress) {
	d := &brokerapi.QueueDescription{
		Ready:   int64(b.counts[ready]),
		Leased:  int64(b.counts[leased]),
		Waiting: int64(b.counts[behind] + b.counts[delayed] + b.counts[doomed]),
		Note:    b.note(now),
	}
	var blocked []*line
	for _, l := range b.lines.all {
		if l.blocked() {
			blocked = append(blocked, l)
		}
	}
	slices.SortFunc(blocked, func(a, b *line) int {
		return cmp.Or(cmp.Compare(len(b.messages), len(a.messages)), bytes.Compare(a.label, b.label))
	})
	d.BlockedCount = int64(len(blocked))
	for _, l := range blocked[:min(len(blocked), keysShown)] {
		d.Blocked = append(d.Blocked, l.describe(now))
	}

	reaches := make([]Progress, len(b.sources))
	for i, s := range b.sources {
		r := Progress{Partition: s.partition, Oldest: s.next, Next: s.next, ahead: s.ahead}
		for m := range s.open.all() {
			r.Oldest = min(r.Oldest, m.offset)
		}
		reaches[i] = r
	}
	return d, reaches
}

// blocked reports whether a key waits for more than its turn.
func (l *line) blocked() bool {
	switch first := l.messages[0]; first.state {
	case ready:
		return first.failures > 0
	case leased:
		return len(l.messages) > 1
	}
	return true
}

func (l *line) describe(now time.Time) *brokerapi.BlockedKey {
	m := l.messages[0]
	k := &brokerapi.BlockedKey{
		Key: l.label, Partition: m.origin.partition, Offset: m.origin.offset, State: brokerapi.JobState_DYING,
		Failures: m.failures, Reason: m.reason, Waiting: int64(len(l.messages) - 1),
	}
	switch m.state {
	case leased:
		k.State, k.Worker = brokerapi.JobState_LEASED, m.lease.call.Worker
	case ready:
		k.State = brokerapi.JobState_RETRYING
	case delayed:
		k.State, k.RetryInMs = brokerapi.JobState_RETRYING, max(m.due.Sub(now).Milliseconds(), 0)
	}
	return k
}
