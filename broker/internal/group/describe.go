package group

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	// stuckAfter is how long a cursor with a backlog stands still before that is worth a note.
	stuckAfter = 10 * time.Second
	// nearExpiry is the share of a topic's retention at which a backlog is worth a note.
	nearExpiry = 0.75
	// hugeSkip is less than the width of any gap whose true extent is unknown, which is about 2^32 or more.
	hugeSkip = 1 << 31
)

// List lists the groups, as last known if the metastore is down.
func (s *Service) List(ctx context.Context, selected catalog.Selection) ([]*brokerapi.GroupSummary, error) {
	return catalog.List(ctx, s.Mirror, selected, (*meta.State).GroupsFrom, summarise)
}

func summarise(state *meta.State, g *metaapi.Group) *brokerapi.GroupSummary {
	ids := state.CursorTopics(g.ID)
	for _, m := range g.Members {
		ids = append(ids, m.Topics...)
	}
	summary := &brokerapi.GroupSummary{Name: g.Name, Members: int32(len(g.Members))}
	for _, id := range xslices.Distinct(ids) {
		if topic := state.Topic(id); topic != nil {
			summary.Topics = append(summary.Topics, topic.Name)
		}
	}
	slices.Sort(summary.Topics)
	return summary
}

// Describe returns a group's members and its lag. The coordinator answers if it can, since only
// it knows which members are silent and which partitions are paused. Otherwise this broker does.
func (s *Service) Describe(ctx context.Context, name string, direct bool) (*brokerapi.GroupDescription, error) {
	cat := catalog.New(s.Mirror)
	cat.Refresh(ctx)
	g, err := find(ctx, cat, name)
	if err != nil {
		return nil, err
	}
	var heartbeats map[string]lastHeartbeat
	target, err := s.locate(g, direct)
	if target.Local != nil {
		heartbeats = target.Local.lastHeartbeats()
	} else if err == nil && !s.isIdle(g) {
		if d, err := s.Router.Peer(target.Addr).DescribeGroup(ctx, name, true); err == nil {
			return d, nil
		}
	}

	snapshot := SnapshotOf(s.Mirror, g.ID)
	if snapshot == nil {
		return nil, fault.New(fault.GroupNotFound, "group %q has been deleted", name)
	}
	d := &brokerapi.GroupDescription{
		Name: name, Coordinator: target.Addr, Members: snapshot.members, Protocol: protocolOf(snapshot.Group),
		Partitions: s.describePartitions(ctx, snapshot, heartbeats),
	}
	if len(snapshot.Members) > 0 {
		d.Leader = snapshot.Members[0].ID
	}
	return d, nil
}

// describePartitions asks the owners for the group's backlog in each partition.
func (s *Service) describePartitions(
	ctx context.Context, snapshot *Snapshot, heartbeats map[string]lastHeartbeat,
) []*brokerapi.GroupPartition {
	queries := make([]*brokerapi.SeekQuery, len(snapshot.Partitions))
	for i, p := range snapshot.Partitions {
		queries[i] = seekQuery(p.Topic, p.Partition.ID)
		queries[i].BacklogFrom = &p.Cursor.Offset
	}
	now := s.Clock.Now()
	partitions := make([]*brokerapi.GroupPartition, len(queries))
	for i, found := range s.Messages.Offsets(ctx, queries...) {
		p := snapshot.Partitions[i]
		oldest := time.UnixMilli(found.BacklogTime)
		d := &brokerapi.GroupPartition{
			Topic: p.Topic.Name, Partition: p.Partition.ID, Member: p.Cursor.Holder,
			Committed: p.Cursor.Offset, EndOffset: found.EndOffset, Unsubscribed: p.Unsubscribed,
		}
		switch {
		case found.Error != nil:
			d.EndOffset = max(found.EndOffset, p.Partition.NextOffset)
			d.Lag, d.LagMs = -1, -1
			d.Note = found.Error.Message
		case p.Unsubscribed:
			d.Note = "unsubscribed: the group no longer reads this topic"
		case p.Cursor.Offset > writtenEnd(found):
			d.Note = "a member has committed an offset past the end; seek the group back"
		case found.Backlog > 0 && !s.Mirror.Connected():
			d.Note = "commits cannot be confirmed while the metastore is out of reach"
		case found.Backlog > 0:
			d.Note = snapshot.explainStall(p, heartbeats, oldest, now)
		case found.OpenTransaction != nil:
			d.Note = messages.WaitingFor(found.OpenTransaction)
		}
		if found.Backlog > 0 {
			d.Lag, d.LagMs = found.Backlog, max(now.Sub(oldest).Milliseconds(), 0)
		}
		d.Skipped = p.Skipped(ctx, s.Partitions, d.EndOffset)
		if !p.Unsubscribed {
			used := RetentionUsed(p.Topic, time.Duration(d.LagMs)*time.Millisecond, found.BacklogBytes)
			notes := append(explainSkips(d.Skipped, used), d.Note)
			d.Note = strings.TrimSuffix(strings.Join(notes, "; "), "; ")
		}
		partitions[i] = d
	}
	return partitions
}

// explainStall says why a partition with a backlog is not advancing, or returns "" if it seems to be.
// oldest is when the backlog's first message was stored, and now is the cluster time.
func (s *Snapshot) explainStall(p Progress, heartbeats map[string]lastHeartbeat, oldest, now time.Time) string {
	c := p.Cursor
	switch {
	case len(s.Members) == 0:
		return "the group has no members"
	case c.Holder == "" && meta.HasKafkaMembers(s.Group):
		return "the leader, " + s.Members[0].ID + ", has assigned it to no member"
	case c.Holder == "" && s.Members[0].Plans:
		return "waiting for a plan from the leader, " + s.Members[0].ID
	case c.Holder == "":
		return "waiting for a plan from the coordinator"
	}
	last, heard := heartbeats[c.Holder]
	if heard {
		silence, session := time.Since(last.at), sessionOf(meta.MemberOf(s.Group, c.Holder))
		if silence > session/2 {
			return fmt.Sprintf("%s has been silent for %v, and expires after %v", c.Holder, silence.Round(time.Second), session)
		}
	}
	switch stuck := min(now.Sub(time.UnixMilli(c.Time)), now.Sub(oldest)); {
	case c.PlannedMember != c.Holder:
		return fmt.Sprintf("waiting for %s to finish its message and hand the partition over", c.Holder)
	case slices.Contains(last.paused, c.Grant):
		return c.Holder + " has paused it"
	case meta.LayoutReached(p.Partition, c.Offset) > p.layout && !meta.HasKafkaMembers(s.Group):
		return fmt.Sprintf("the topic was resized here; to keep keys in order, "+
			"partition %d must first be committed up to the resize", p.blocker)
	case stuck > stuckAfter:
		return fmt.Sprintf("%s has committed nothing for %v", c.Holder, stuck.Round(time.Second))
	}
	return ""
}

// OwnedProgress yields a group's progress in the partitions that it subscribes to and that this broker owns. It is
// cheaper than a Snapshot, and views each partition separately, so that no group keeps the mirror from its updates.
func OwnedProgress(
	mirror *meta.Mirror, partitions *partition.Set, g *metaapi.Group,
) iter.Seq2[*partition.Partition, Progress] {
	return func(yield func(*partition.Partition, Progress) bool) {
		for _, topic := range subscribedTopics(mirror, g) {
			for id := range topic.Width {
				key := meta.PartitionKey{Topic: topic.ID, Partition: id}
				owned := partitions.Get(key)
				if owned == nil {
					continue
				}
				p := Progress{Topic: topic}
				mirror.View(func(s *meta.State) { p.Partition, p.Cursor = s.Partition(key), s.Cursor(g.ID, key) })
				if p.Cursor == nil {
					p.Cursor = &metaapi.Cursor{Topic: topic.ID, Partition: id, Offset: -1}
				}
				if p.Partition != nil && !yield(owned, p) {
					return
				}
			}
		}
	}
}

// subscribedTopics returns the topics in which a Snapshot of a group has a Progress that is not Unsubscribed.
func subscribedTopics(mirror *meta.Mirror, g *metaapi.Group) (topics []*metaapi.Topic) {
	ids := meta.Subscriptions(g)
	mirror.View(func(state *meta.State) {
		if len(g.Members) == 0 {
			notLast := func(id int64) bool { return len(g.LastTopics) > 0 && !slices.Contains(g.LastTopics, id) }
			ids = slices.DeleteFunc(state.CursorTopics(g.ID), notLast)
		}
		for _, id := range ids {
			if topic := state.Topic(id); topic != nil {
				topics = append(topics, topic)
			}
		}
	})
	return topics
}

// Skipped counts the offsets that the group has passed over as gaps, and those that it will before it reaches end.
func (p Progress) Skipped(ctx context.Context, partitions *partition.Set, end int64) int64 {
	lost := lostRanges(ctx, partitions, p.Cursor, end)
	return p.Cursor.Skipped + meta.CountSkipped(p.Cursor, p.Partition.StartOffset, end, lost)
}

// RetentionUsed returns the share of a topic's retention that a backlog takes, by
// its age or its size, whichever is more. At 1 its first message expires.
func RetentionUsed(t *metaapi.Topic, age time.Duration, bytes int64) (used float64) {
	if t.RetentionMs > 0 {
		used = float64(age.Milliseconds()) / float64(t.RetentionMs)
	}
	if t.RetentionBytes > 0 {
		used = max(used, float64(bytes)/float64(t.RetentionBytes))
	}
	return used
}

// explainSkips says what a group has skipped in a partition, and whether it will soon skip more.
func explainSkips(skipped int64, retentionUsed float64) (notes []string) {
	if skipped > 0 {
		notes = append(notes, fmt.Sprintf("up to %d messages expired or were lost before the group read them", skipped))
	}
	if skipped >= hugeSkip {
		notes[0] += " (a gap that a crash or a restore left counts at its full width, and may hide no message at all)"
	}
	if retentionUsed >= nearExpiry {
		notes = append(notes, fmt.Sprintf(
			"unread messages will soon expire: the backlog takes %.0f%% of the retention", 100*min(retentionUsed, 1)))
	}
	return notes
}
