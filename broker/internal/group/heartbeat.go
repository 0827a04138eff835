package group

import (
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Heartbeat notes that a member lives, and waits for an assignment that it has
// not seen. The member must be in the metadata already.
func (c *Coordinator) Heartbeat(ctx context.Context, beat *brokerapi.Heartbeat) (*brokerapi.Assignment, *fault.Error) {
	member, version, err := c.identify(beat)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	c.pulses[member.ID] = Pulse{At: time.Now(), Paused: beat.Paused}
	c.mu.Unlock()
	if beat.Version == 0 {
		// An earlier survey may show this id with the grants of another process.
		c.poke()
	} else {
		version = 0
	}

	timer := time.NewTimer(min(time.Duration(beat.WaitMs)*time.Millisecond, sessionOf(member)/3))
	defer timer.Stop()
	for waited := false; ; {
		c.mu.Lock()
		survey, assignment, changed := c.survey, c.assignments[member.ID], c.changed
		c.mu.Unlock()
		if survey != nil && survey.version >= version {
			if _, _, err := c.identify(beat); err != nil {
				return nil, err
			}
			surveyed := meta.MemberOf(survey.Group, member.ID)
			if surveyed != nil && surveyed.Incarnation == beat.Token && (waited || assignment.Version != beat.Version) {
				return assignment, nil
			}
		}
		select {
		case <-changed:
		case <-timer.C:
			waited = true
		case <-c.done:
			return nil, errMoved()
		case <-ctx.Done():
			return nil, errMoved()
		}
	}
}

func errMoved() *fault.Error { return fault.New(fault.NotOwner, "the group's coordinator is changing") }

// identify finds the member that a heartbeat is from, and the version of the
// metadata that has it.
func (c *Coordinator) identify(beat *brokerapi.Heartbeat) (member *metaapi.GroupMember, version int64, err *fault.Error) {
	c.host.Mirror.View(func(s *meta.State) {
		g := s.Group(c.id)
		if g == nil || g.Epoch != c.epoch {
			err = errMoved()
			return
		}
		switch member, version = meta.MemberOf(g, beat.Member), s.Version(); {
		case member == nil:
			err = UnknownMember(beat)
		case member.Incarnation != beat.Token:
			err = fault.New(fault.MemberReplaced, "another process has joined group %q as member %q", g.Name, beat.Member)
		default:
			for _, id := range member.Topics {
				if s.Topic(id) == nil {
					err = fault.New(fault.TopicNotFound, "a topic that member %q subscribes to has been deleted", beat.Member)
				}
			}
		}
	})
	return member, version, err
}

// UnknownMember is the error of a heartbeat from one that is not in its group.
func UnknownMember(beat *brokerapi.Heartbeat) *fault.Error {
	return fault.New(fault.UnknownMember, "%q has expired from group %q, or has left it", beat.Member, beat.Group)
}
