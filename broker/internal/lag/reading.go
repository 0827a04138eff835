package lag

import (
	"cmp"
	"context"
	"slices"

	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A place is a group's in one partition.
type place struct {
	group     int64
	partition meta.PartitionKey
}

// A reading is the backlog of one place at one scrape. Its Earliest is raised as
// more is learnt.
type reading struct {
	series
	partition.Backlog
	settings *metaapi.Topic
	skipped  int64
	// exact says that Earliest is the first message's own append time.
	exact bool
	// taken is when the backlog was measured, in the milliseconds of an append time.
	taken  int64
	lookUp func(context.Context, partition.Backlog) (int64, error)
}

// follow uses the place's last reading, if it has one. A group that is stuck then
// needs no second search, and one that keeps up is known to without any.
func (r *reading) follow(last *reading) {
	switch {
	case last == nil || r.First < last.First:
	case r.First >= last.End:
		r.Earliest = max(r.Earliest, last.taken)
	default:
		r.Earliest, r.exact = max(r.Earliest, last.Earliest), last.exact && r.First == last.First
	}
}

// date looks up append times until ctx ends, first those that may be oldest. It
// passes over any that cannot be the oldest of its series.
func date(ctx context.Context, readings []*reading) {
	slices.SortFunc(readings, func(a, b *reading) int { return cmp.Compare(a.Earliest, b.Earliest) })
	oldest := make(map[series]int64)
	for _, r := range readings {
		known, ok := oldest[r.series]
		if r.Messages == 0 || ok && known <= r.Earliest {
			continue
		}
		if !r.exact && ctx.Err() == nil {
			if at, err := r.lookUp(ctx, r.Backlog); err == nil {
				r.Earliest, r.exact = at, true
			}
		}
		if !ok || r.Earliest < known {
			oldest[r.series] = r.Earliest
		}
	}
}
