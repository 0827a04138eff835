package api

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	defaultSession  = 10 * time.Second
	shortestSession = time.Second
	longestSession  = time.Hour
)

// Heartbeat joins a member to its group if need be, and passes it to the coordinator.
func (h *Handler) Heartbeat(ctx context.Context, beat *brokerapi.Heartbeat) (*brokerapi.Assignment, error) {
	if err := checkHeartbeat(beat); err != nil {
		return nil, err
	}
	locator := locator{Handler: h, direct: beat.Direct}
	if beat.Version == 0 {
		if err := locator.join(withCall(ctx, &brokerapi.Call{Index: beat.Index}), beat); err != nil {
			return nil, err
		}
	}
	g, err := locator.group(ctx, beat.Group)
	if err != nil && err.Code == fault.GroupNotFound {
		err = group.UnknownMember(beat)
	}
	if err != nil {
		return nil, err
	}
	// The member may have joined through another broker a moment ago.
	if m := meta.MemberOf(g, beat.Member); (m == nil || m.Incarnation != beat.Token) && !locator.fresh(ctx) {
		return nil, errNoMetastore()
	}

	coordinator, addr, err := locator.coordinator(g)
	if err != nil {
		return nil, err
	}
	if coordinator == nil {
		forward := *beat
		forward.Direct, forward.Index = true, cmp.Or(beat.Index, locator.index)
		return forwarded(h.peer(addr).Heartbeat(ctx, &forward))
	}
	assignment, err := coordinator.Heartbeat(ctx, beat)
	if err != nil {
		return nil, err
	}
	// The coordinator's copy is shared with other calls.
	answer := *assignment
	answer.OutOfTouch = !h.Mirror.Connected()
	return &answer, nil
}

func forwarded[T any](result *T, err error) (*T, error) {
	if err != nil {
		return nil, forwardFault(err)
	}
	return result, nil
}

func checkHeartbeat(beat *brokerapi.Heartbeat) *fault.Error {
	if beat == nil {
		return errNoRequest()
	}
	if err := cmp.Or(limits.CheckName("group", beat.Group), limits.CheckName("member", beat.Member)); err != nil {
		return fault.New(fault.Invalid, "%v", err)
	}
	switch session := time.Duration(beat.SessionMs) * time.Millisecond; {
	case beat.Token == 0:
		return fault.New(fault.Invalid, "a member needs a random token that is not 0")
	case session != 0 && (session < shortestSession || session > longestSession):
		return fault.New(fault.Invalid, "a session must be from %v to %v; got %v", shortestSession, longestSession, session)
	case beat.Version == 0:
		return checkRange("a member's topics", int32(len(beat.Topics)), limits.Subscriptions, "the limit")
	}
	return nil
}

// join puts a member in the metadata, and gives a new group a moment to get a coordinator.
func (l *locator) join(ctx context.Context, beat *brokerapi.Heartbeat) *fault.Error {
	if !l.fresh(ctx) {
		return errNoMetastore()
	}
	member := &metaapi.GroupMember{
		ID: beat.Member, Incarnation: beat.Token, Plans: beat.Plans, SessionMs: cmp.Or(beat.SessionMs, int32(defaultSession.Milliseconds())),
	}
	for _, name := range beat.Topics {
		topic, err := l.topic(ctx, name, 0)
		if err != nil {
			return err
		}
		member.Topics = append(member.Topics, topic.ID)
	}
	slices.Sort(member.Topics)
	member.Topics = slices.Compact(member.Topics)

	// A member may go on asking to join until it has a grant, and that must cost no proposal.
	joined := false
	l.Mirror.View(func(s *meta.State) {
		l.index = s.ChangeIndex()
		g := s.GroupNamed(beat.Group)
		joined = g != nil && member.Equals(meta.MemberOf(g, member.ID))
	})
	if joined {
		return nil
	}
	_, err := l.change(ctx, memberSubject(beat.Group, beat.Member), func() (*metaapi.Command, *fault.Error) {
		id, err := l.ensureGroup(ctx, beat.Group)
		return &metaapi.Command{Join: &metaapi.Join{Group: id, GroupName: beat.Group, Member: member}}, err
	})
	if err != nil {
		return err
	}
	l.await(ctx, func(s *meta.State) bool {
		g := s.GroupNamed(beat.Group)
		return g == nil || g.Coordinator != ""
	})
	return nil
}

// SubmitPlan passes a leader's plan to the coordinator.
func (h *Handler) SubmitPlan(ctx context.Context, name string, request int64, shares []*brokerapi.Share, direct bool) error {
	locator := locator{Handler: h, direct: direct}
	g, err := locator.group(ctx, name)
	if err != nil {
		return err
	}
	coordinator, addr, err := locator.coordinator(g)
	if coordinator != nil {
		err = coordinator.SubmitPlan(ctx, request, shares)
	} else if err == nil {
		if failure := h.peer(addr).SubmitPlan(ctx, name, request, shares, true); failure != nil {
			err = forwardFault(failure)
		}
	}
	return thrown(err)
}

// LeaveGroup removes a member. Like a commit, it needs no coordinator.
func (h *Handler) LeaveGroup(ctx context.Context, name, member string, token int64) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, memberSubject(name, member), func() (*metaapi.Command, *fault.Error) {
		switch g, err := locator.group(ctx, name); {
		case err == nil:
			return &metaapi.Command{Leave: &metaapi.Leave{Group: g.ID, Member: member, Incarnation: token}}, nil
		case err.Code == fault.GroupNotFound:
			return nil, nil
		default:
			return nil, err
		}
	})
	return thrown(err)
}
