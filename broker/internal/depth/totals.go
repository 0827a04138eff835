package depth

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

// A total is what one label stands for: a queue, or all those that are not named.
type total struct {
	queue    string
	troubled int64
	// deadCounted says that dead is known, and measured that the rest of what follows is.
	measured, deadCounted                          bool
	ready, leased, waiting, dead, skipped, blocked int64
	oldest                                         time.Duration
}

func totalOf(d *brokerapi.QueueDescription, deadCounted bool) total {
	t := total{
		queue: d.Queue.Name, measured: true, ready: d.Ready, leased: d.Leased, waiting: d.Waiting, dead: d.Dead, deadCounted: deadCounted,
		skipped: d.Skipped, blocked: d.BlockedCount, oldest: time.Duration(d.OldestMs) * time.Millisecond,
	}
	if d.Note != "" {
		t.troubled = 1
	}
	return t
}

func (t *total) add(other total) {
	t.troubled += other.troubled
	t.measured = t.measured || other.measured
	t.deadCounted = t.deadCounted || other.deadCounted
	t.ready += other.ready
	t.leased += other.leased
	t.waiting += other.waiting
	t.dead += other.dead
	t.skipped += other.skipped
	t.blocked += other.blocked
	t.oldest = max(t.oldest, other.oldest)
}

// capped names the queues with the oldest messages, and then those with most dead letters,
// and folds the rest into one. Names break ties, so that the choice is steady while all is well.
func capped(all []total) []total {
	if len(all) <= telemetry.MaxNamedSeries {
		return all
	}
	slices.SortFunc(all, func(a, b total) int {
		return cmp.Or(cmp.Compare(b.oldest, a.oldest), cmp.Compare(b.dead, a.dead), cmp.Compare(a.queue, b.queue))
	})
	rest := total{queue: telemetry.OtherLabel}
	for _, t := range all[telemetry.MaxNamedSeries:] {
		rest.add(t)
	}
	return append(all[:telemetry.MaxNamedSeries], rest)
}
