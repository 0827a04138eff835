package api

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// group finds a group. As with a topic, it is missing only once a consistent reading says so.
func (l *locator) group(ctx context.Context, name string) (g *metaapi.Group, _ *fault.Error) {
	lookUp := func(s *meta.State) { g = s.GroupNamed(name) }
	if l.Mirror.View(lookUp); g != nil {
		return g, nil
	}
	if err := limits.CheckName("group", name); err != nil {
		return nil, fault.New(fault.Invalid, "%v", err)
	}
	if !l.fresh(ctx) {
		return nil, errNoMetastore()
	}
	if l.Mirror.View(lookUp); g == nil {
		return nil, fault.New(fault.GroupNotFound, "group %q does not exist", name)
	}
	return g, nil
}

// ensureGroup returns the id of a group for a command of format 1, and makes the group if need be.
// At later formats it returns 0: the command names the group and makes it, so that both happen or neither.
func (l *locator) ensureGroup(ctx context.Context, name string) (int64, *fault.Error) {
	switch g, err := l.group(ctx, name); {
	case err != nil && err.Code != fault.GroupNotFound:
		return 0, err
	case l.index != 0:
		return 0, nil
	case err == nil:
		return g.ID, nil
	}
	return l.command(ctx, &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: name}})
}

// coordinator returns a group's coordinator if it is here, and else its address.
func (l *locator) coordinator(g *metaapi.Group) (local *group.Coordinator, addr string, _ *fault.Error) {
	l.Mirror.View(func(s *meta.State) {
		if local = l.Groups.Get(g.ID); s.Group(g.ID) != nil {
			addr = addressOf(s, s.Group(g.ID).Coordinator)
		}
	})
	if local == nil && (addr == "" || l.direct) {
		return nil, addr, fault.New(fault.NotOwner, "group %q is changing coordinator", g.Name)
	}
	return local, addr, nil
}

// ListGroups lists the groups, as last known if the metastore is down.
func (h *Handler) ListGroups(ctx context.Context) ([]*brokerapi.GroupSummary, error) {
	h.sync(ctx)
	groups, known := []*brokerapi.GroupSummary{}, false
	h.Mirror.View(func(s *meta.State) {
		known = s.Version() > 0
		for _, g := range s.Groups() {
			var topics []string
			for _, p := range group.SurveyOf(s, g).Places {
				topics = append(topics, p.Topic.Name)
			}
			topics = slices.Compact(topics)
			slices.Sort(topics)
			groups = append(groups, &brokerapi.GroupSummary{Name: g.Name, Members: int32(len(g.Members)), Topics: topics})
		}
	})
	if !known {
		return nil, errNoMetastore()
	}
	return groups, nil
}

// DescribeGroup is answered by the coordinator if it can be, since only that
// knows who is silent and what is paused.
func (h *Handler) DescribeGroup(ctx context.Context, name string, direct bool) (*brokerapi.GroupDescription, error) {
	locator := locator{Handler: h, direct: direct}
	locator.fresh(ctx)
	g, err := locator.group(ctx, name)
	if err != nil {
		return nil, err
	}
	var pulses map[string]group.Pulse
	coordinator, addr, err := locator.coordinator(g)
	if coordinator != nil {
		pulses = coordinator.Pulses()
	} else if err == nil {
		if description, err := h.peer(addr).DescribeGroup(ctx, name, true); err == nil {
			return description, nil
		}
	}

	var survey *group.Survey
	h.Mirror.View(func(s *meta.State) {
		if g = s.Group(g.ID); g != nil {
			survey = group.SurveyOf(s, g)
		}
	})
	if survey == nil {
		return nil, fault.New(fault.GroupNotFound, "group %q has been deleted", name)
	}
	description := &brokerapi.GroupDescription{Name: name, Coordinator: addr, Members: survey.Roster(), Partitions: h.lags(ctx, survey, pulses)}
	if len(g.Members) > 0 {
		description.Leader = g.Members[0].ID
	}
	return description, nil
}

func (h *Handler) lags(ctx context.Context, survey *group.Survey, pulses map[string]group.Pulse) []*brokerapi.GroupPartition {
	queries := make([]*brokerapi.SeekQuery, len(survey.Places))
	for i, p := range survey.Places {
		queries[i] = &brokerapi.SeekQuery{Topic: p.Topic.Name, TopicID: p.Topic.ID, Partition: p.Partition.ID, BacklogFrom: &p.Cursor.Offset}
	}
	now := h.Clock.Now()
	partitions := make([]*brokerapi.GroupPartition, len(queries))
	for i, found := range h.seekPatiently(ctx, queries, settleTime) {
		p, oldest := survey.Places[i], time.UnixMilli(found.BacklogTime)
		d := &brokerapi.GroupPartition{
			Topic: p.Topic.Name, Partition: p.Partition.ID, Member: p.Cursor.Holder, Committed: p.Cursor.Offset, EndOffset: found.EndOffset,
			Unsubscribed: p.Unsubscribed,
		}
		switch {
		case found.Error != nil:
			d.EndOffset, d.Lag, d.LagMs, d.Note = max(found.EndOffset, p.Partition.NextOffset), -1, -1, found.Error.Message
		case p.Unsubscribed:
			d.Note = "unsubscribed: the group no longer reads this topic"
		case p.Cursor.Offset > found.EndOffset:
			d.Note = "a member has committed an offset past the end; seek the group back"
		case found.Backlog > 0 && !h.Mirror.Connected():
			d.Note = "commits cannot be confirmed while the metastore is out of reach"
		case found.Backlog > 0:
			d.Note = survey.Explain(p, oldest, pulses, now)
		}
		if found.Backlog > 0 {
			d.Lag, d.LagMs = found.Backlog, max(now.Sub(oldest).Milliseconds(), 0)
		}
		d.Skipped = p.Skipped(ctx, h.Partitions, d.EndOffset)
		if !p.Unsubscribed {
			used := group.RetentionUsed(p.Topic, time.Duration(d.LagMs)*time.Millisecond, found.BacklogBytes)
			notes := append(group.ExplainMisses(d.Skipped, used), d.Note)
			d.Note = strings.TrimSuffix(strings.Join(notes, "; "), "; ")
		}
		partitions[i] = d
	}
	return partitions
}

// DeleteGroup deletes a group and its cursors.
func (h *Handler) DeleteGroup(ctx context.Context, name string) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, groupSubject(name), func() (*metaapi.Command, *fault.Error) {
		g, err := locator.group(ctx, name)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteGroup: &metaapi.DeleteGroup{Group: g.ID}}, nil
	})
	return thrown(err)
}
