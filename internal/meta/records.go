package meta

import (
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// TakesWrites reports whether a bookie may be put in a new write set.
func TakesWrites(n *metaapi.Node) bool {
	return n.Live && !n.Leaving && !n.Draining && n.ReadOnly == ""
}

// KeepsRevoked reports whether a bookie is of a release that keeps the hashes of revoked tokens.
func KeepsRevoked(bookie *metaapi.Node) bool { return bookie.Format >= 2 }

// Shortage says why too few bookies take appends for a quorum, or returns "" if enough do. A bookie that is draining or
// leaving counts, since its open ledgers still work.
func (s *State) Shortage(quorum int32) string {
	var writable, down, readOnly int32
	var cause string
	for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
		switch {
		case !n.Live:
			down++
		case n.ReadOnly != "":
			readOnly++
			cause = ReadOnlyCause(n)
		default:
			writable++
		}
	}
	if writable >= quorum {
		return ""
	}
	return fmt.Sprintf("a quorum needs %s, and the cluster has %d (%d down, %d read-only)%s",
		WritableBookies(int(quorum)), writable, down, readOnly, cause)
}

// WritableBookies puts a count of writable bookies into words.
func WritableBookies(count int) string {
	if count == 1 {
		return "1 writable bookie"
	}
	return fmt.Sprintf("%d writable bookies", count)
}

// ReadOnlyCause is what the report of a shortage adds about a bookie that is read-only.
func ReadOnlyCause(n *metaapi.Node) string {
	return fmt.Sprintf("; bookie %s is read-only: %s", n.Address, n.ReadOnly)
}

// Removed reports whether a resize has taken a partition out of its topic's layout.
func Removed(t *metaapi.Topic, p *metaapi.Partition) bool { return p.ID >= t.Partitions }

// Gone reports whether a partition has been removed and cut, and retention has emptied it. Only its next offset is
// left.
func Gone(t *metaapi.Topic, p *metaapi.Partition) bool {
	return Removed(t, p) && p.Layout == t.Layout && p.StartOffset >= p.NextOffset
}

// LayoutReached returns the latest layout that a reader at an offset has reached: it has read all that the partition
// retains of earlier layouts. A resize may move a key from any partition to any other, so a group may read a layout
// only once it has reached it in every partition.
func LayoutReached(p *metaapi.Partition, offset int64) int32 {
	for _, cut := range p.Cuts {
		if offset < cut.Offset { //mutant:cut
			return cut.Layout - 1
		}
	}
	return p.Layout
}

// A Gap is a range of a partition's offsets, from First up to Next, that holds nothing.
type Gap struct {
	First, Next int64
	// Ledger and Entries are set if the gap is some lost entries of a ledger. The offsets are then those of the whole
	// ledger, and only its other entries can narrow them.
	Ledger  *metaapi.Ledger
	Entries *metaapi.Range
}

// Gaps returns the gaps above a partition's start, in order, as far as its chain is closed.
func Gaps(p *metaapi.Partition, chain []*metaapi.Ledger) (gaps []Gap) {
	next, unclosed := p.StartOffset, false
	for _, l := range chain {
		e := l.Extent
		switch {
		case e == nil:
			unclosed = true
			continue
		case unclosed:
			// What seems to be missing may be in the ledger that is still open.
			return gaps
		case e.FirstOffset == e.EndOffset || e.EndOffset <= next:
			continue
		case e.FirstOffset > next:
			gaps = append(gaps, Gap{First: next, Next: e.FirstOffset})
		}
		for _, lost := range l.Lost {
			gaps = append(gaps, Gap{max(next, e.FirstOffset), e.EndOffset, l, lost})
		}
		next = e.EndOffset
	}
	if p.NextOffset > next {
		gaps = append(gaps, Gap{First: next, Next: p.NextOffset})
	}
	return gaps
}

// CleaningOf returns a copy of a partition's record of rewrites. It is blank if there is none, or no partition.
func CleaningOf(p *metaapi.Partition) metaapi.Cleaning {
	if p == nil || p.Cleaning == nil {
		return metaapi.Cleaning{}
	}
	return *p.Cleaning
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

// HasKafkaMembers reports whether a group has members that are Kafka clients. It then has no others.
func HasKafkaMembers(g *metaapi.Group) bool { return len(g.Members) > 0 && g.Members[0].Kafka != nil }

// Subscriptions returns the topics that a group's members read, in order. For a group without members it returns those
// of its last member, or none if they are not known.
func Subscriptions(g *metaapi.Group) []int64 {
	if len(g.Members) == 0 {
		return g.LastTopics
	}
	var topics []int64
	for _, m := range g.Members {
		topics = append(topics, m.Topics...)
	}
	slices.Sort(topics)
	return slices.Compact(topics)
}

// CountSkipped counts the offsets that a cursor skips as gaps on its way to an offset: those below the partition's
// start, and those in the lost ranges.
func CountSkipped(c *metaapi.Cursor, start, to int64, lost []*metaapi.Range) (count int64) {
	from := c.Offset
	if from < 0 && c.Origin != nil {
		from = *c.Origin
	}
	// A member that is told that messages have expired goes straight to the start. A member that commits below the start
	// fetched its messages before they expired, and so has skipped none.
	if 0 <= from && from < start && start <= to {
		count = start - from
	}
	for _, r := range lost {
		count += max(min(r.Limit, to)-max(r.First, from, start), 0)
	}
	return count
}

// Issued reports whether a ledger that this metadata lacks was issued by it, and so has been removed. Otherwise the
// ledger is newer than the metadata, or than the backup that the metadata comes from. A removal issues a later number,
// so the latest number is never that of a removed ledger.
func Issued(c *metaapi.Cluster, id int64) bool {
	abandoned := func(r *metaapi.Range) bool { return r.First <= id && id < r.Limit }
	return id < c.Sequence && !slices.ContainsFunc(c.Abandoned, abandoned)
}

// TakesPartitions reports whether a node, which may be nil, is a broker that may be given partitions.
func TakesPartitions(n *metaapi.Node) bool {
	return n != nil && n.Role == metaapi.Role_BROKER && n.Live && !n.Leaving && !n.Draining
}
