package checker

import (
	"slices"
	"sort"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// groupDelivery checks that each group is given every message, and a producer's
// messages of one key in order, whichever partitions resizing has put them in. A
// group may repeat what it had not committed, so only first deliveries count.
func (j *judge) groupDelivery() {
	type stream struct{ producer, key string }
	// A trial that got stuck fails for that. Its groups have not lost what they never reached.
	finished := !slices.ContainsFunc(j.events, func(e history.Event) bool { return e.Op == history.Await && e.Outcome == history.Failed })
	for _, group := range j.rules.Groups {
		given, last := make(map[history.ID]bool), make(map[stream]*history.Event)
		for r := range j.all(history.Read) {
			if r.Group != group || given[r.ID] {
				continue
			}
			if given[r.ID] = true; !j.acknowledged(r.ID) {
				continue
			}
			s := stream{r.ID.Producer, r.Key}
			if before := last[s]; before != nil && before.ID.Sequence > r.ID.Sequence {
				j.report(Reordered, "for key %s, group %s got %s after %s", r.Key, group, describe(r), describe(before))
			}
			last[s] = r
		}
		for w := range j.succeeded(history.Write) {
			if finished && w.Topic == j.rules.Topic && !given[w.ID] {
				j.report(Lost, "group %s never got %s", group, describe(w))
			}
		}
	}
}

// cursors checks that a member never gains a partition below where its cursor was
// known to be: to anybody before that cursor can have been read, or to the member
// itself since.
func (j *judge) cursors() {
	type cursor struct {
		group     string
		partition partition
	}
	type view struct {
		member    string
		partition partition
	}
	// Each list of records rises, in time and in offset.
	records, own := make(map[cursor][]*history.Event), make(map[view]*history.Event)
	for i := range j.events {
		e := &j.events[i]
		if e.Op != history.Gain && e.Op != history.Commit || e.Outcome != history.Succeeded {
			continue
		}
		c, v := cursor{e.Group, partitionOf(e)}, view{e.Actor, partitionOf(e)}
		list := records[c]
		if e.Op == history.Gain {
			known := []*history.Event{own[v]}
			if n := sort.Search(len(list), func(i int) bool { return list[i].End >= e.Start }); n > 0 {
				known = append(known, list[n-1])
			}
			if i := slices.IndexFunc(known, func(k *history.Event) bool { return k != nil && k.Offset > max(e.Offset, 0) }); i >= 0 {
				j.report(CursorWentBack, "%s gained %v at %.3fs, after %s's %s of %d at %.3fs",
					e.Actor, placeOf(e), e.End.Seconds(), known[i].Actor, known[i].Op, known[i].Offset, known[i].End.Seconds())
			}
		}
		own[v] = e
		if len(list) == 0 || e.Offset > list[len(list)-1].Offset {
			records[c] = append(list, e)
		}
	}
}
