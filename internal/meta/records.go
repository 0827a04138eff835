package meta

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// TakesWrites reports whether a bookie may be put in a new write set.
func TakesWrites(n *metaapi.Node) bool {
	return n.Live && !n.Leaving && !n.Draining && n.ReadOnly == ""
}

// Removed reports whether a resize has taken a partition out of its topic's layout.
func Removed(t *metaapi.Topic, p *metaapi.Partition) bool { return p.ID >= t.Partitions }

// Gone reports whether a partition has been removed and cut, and retention has
// emptied it. All that is left is its next offset.
func Gone(t *metaapi.Topic, p *metaapi.Partition) bool {
	return Removed(t, p) && p.Layout == t.Layout && p.StartOffset >= p.NextOffset
}

// MemberOf returns a group's member, or nil.
func MemberOf(g *metaapi.Group, id string) *metaapi.GroupMember {
	for _, m := range g.Members {
		if m.ID == id {
			return m
		}
	}
	return nil
}

// LayoutReached returns the latest layout before which a reader at an offset has had all
// that a partition retains. A key may have gone from any partition to any other, so it
// may read a layout only once it has reached that in every partition.
func LayoutReached(p *metaapi.Partition, offset int64) int32 {
	for _, cut := range p.Cuts {
		if offset < cut.Offset { //mutant:cut
			return cut.Layout - 1
		}
	}
	return p.Layout
}

// Issued reports whether this metadata has drawn an id. A ledger with such an id can be
// missing only because it was removed, unlike one that was opened after a backup.
func Issued(c *metaapi.Cluster, id int64) bool {
	unknown := func(r *metaapi.Range) bool { return r.First <= id && id < r.Limit }
	return id < c.Sequence && !slices.ContainsFunc(c.Abandoned, unknown)
}
