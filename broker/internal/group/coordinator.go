// Package group coordinates the consumer groups that a broker has been given.
//
// Members, the plan, grants and cursors are all in the metadata, and the state
// machine alone decides who holds a partition. A Coordinator adds only what must
// not go through Raft: it times heartbeats, gets plans made, and tells each
// member its part. So it can be replaced at any moment, and a slow or deposed one
// can delay a group but never give a partition two holders.
package group

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// planTime is how long the leader has to make a plan.
	planTime = 5 * time.Second
	// expiryTick is how often a group with members is checked for silent ones.
	expiryTick = 100 * time.Millisecond
	// commandTime bounds a command, which is made again if it is still wanted.
	commandTime = time.Second
	// After each survey the coordinator rests for so many times as long as it
	// took, up to a tick, so that the commits of a large group do not keep it busy.
	restFactor = 10
)

// A Coordinator serves one group for one epoch.
type Coordinator struct {
	host      *Host
	name      string
	id, epoch int64
	// stale is raised when the metadata of the group may have changed.
	stale  chan struct{}
	depose context.CancelFunc
	done   <-chan struct{}

	mu sync.Mutex
	// The survey and what follows from it are replaced together, and changed is then closed.
	survey      *Survey
	request     *brokerapi.PlanRequest
	assignments map[string]*brokerapi.Assignment
	changed     chan struct{}
	// due is when the coordinator stops waiting for the leader's plan.
	due    time.Time
	pulses map[string]Pulse
}

func (c *Coordinator) poke() {
	select {
	case c.stale <- struct{}{}:
	default:
	}
}

func (c *Coordinator) run(ctx context.Context) {
	for c.poke(); ; {
		var tick <-chan time.Time
		if c.survey != nil && (len(c.survey.Members) > 0 || c.request != nil) {
			tick = time.After(expiryTick)
		}
		looked := time.Now()
		select {
		case <-c.stale:
			began := time.Now()
			c.refresh(began)
			backoff.Sleep(ctx, min(restFactor*time.Since(began), expiryTick))
		case <-tick:
		case <-ctx.Done():
			return
		}
		if c.survey == nil {
			continue
		}
		// A pause of this process would make every member look silent.
		awake := time.Since(looked) < commandTime
		for _, command := range c.decide(time.Now(), awake && c.host.Mirror.Connected()) {
			c.propose(ctx, command)
		}
	}
}

func (c *Coordinator) refresh(now time.Time) {
	var survey *Survey
	c.host.Mirror.View(func(s *meta.State) {
		if g := s.Group(c.id); g != nil && g.Epoch == c.epoch {
			survey = SurveyOf(s, g)
		}
	})
	if survey == nil {
		return
	}
	request := survey.planRequest()
	assignments := survey.assignments(request, c.host.Address)

	c.mu.Lock()
	defer c.mu.Unlock()
	if request != nil && (c.request == nil || c.request.ID != request.ID) {
		if c.due = now; len(survey.Members) > 0 && survey.Members[0].Plans {
			c.due = now.Add(planTime)
		}
	}
	c.survey, c.request, c.assignments = survey, request, assignments
	maps.DeleteFunc(c.pulses, func(id string, _ Pulse) bool { return assignments[id] == nil })
	close(c.changed)
	c.changed = make(chan struct{})
}

// decide returns the expiries that are due, or else the plan if one is. Timers
// run only while the coordinator is in a position to act on them, so nobody
// expires for an outage of the metastore.
func (c *Coordinator) decide(now time.Time, able bool) (commands []*metaapi.Command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.survey
	for _, m := range v.Members {
		pulse, heard := c.pulses[m.ID]
		if !heard || !able {
			c.pulses[m.ID] = Pulse{At: now, Paused: pulse.Paused}
		} else if now.Sub(pulse.At) > sessionOf(m) {
			commands = append(commands, &metaapi.Command{Leave: &metaapi.Leave{Group: c.id, Member: m.ID, Incarnation: m.Incarnation, Epoch: &c.epoch}})
		}
	}
	if able && commands == nil && c.request != nil && !now.Before(c.due) {
		commands = append(commands, v.command(sticky(c.request)))
	}
	return commands
}

func sessionOf(m *metaapi.GroupMember) time.Duration {
	return time.Duration(m.SessionMs) * time.Millisecond
}

func (v *Survey) session(member string) time.Duration {
	return sessionOf(meta.MemberOf(v.Group, member))
}

// propose leaves a command that fails to be decided on again, after a fresh look.
func (c *Coordinator) propose(ctx context.Context, command *metaapi.Command) {
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	_, err := c.host.Mirror.Propose(ctx, command)
	switch {
	case err != nil:
		backoff.Sleep(ctx, expiryTick)
	case command.Leave != nil:
		c.host.expired.Inc()
		c.host.Logger.Info("a silent member has expired", "group", c.name, "member", command.Leave.Member)
	default:
		c.host.plans.Inc()
	}
	c.poke()
}

// SubmitPlan puts the leader's plan into effect. If it is not valid, the
// coordinator's own takes its place.
func (c *Coordinator) SubmitPlan(ctx context.Context, id int64, shares []*brokerapi.Share) *fault.Error {
	c.mu.Lock()
	survey, request := c.survey, c.request
	c.mu.Unlock()
	if request == nil || request.ID != id {
		return nil
	}
	p, err := validate(request, shares)
	if err != nil {
		c.host.Logger.Warn("a leader's plan is not valid, so the sticky one is used", "group", survey.Name, "error", err)
		c.propose(ctx, survey.command(sticky(request)))
		return fault.New(fault.Invalid, "the plan is not valid: %v", err)
	}
	c.propose(ctx, survey.command(p))
	return nil
}

// Pulses returns what has last been heard from each member.
func (c *Coordinator) Pulses() map[string]Pulse {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.pulses)
}
