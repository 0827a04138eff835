package group

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// planTimeout is how long the group's leader has to make a plan.
	planTimeout = 5 * time.Second
	// expiryInterval is how often a group with members is checked for silent ones.
	expiryInterval = 100 * time.Millisecond
	// proposeTimeout bounds a command. One that fails is proposed again if it is still wanted.
	proposeTimeout = time.Second
	// After each refresh the coordinator sleeps for restFactor times as long as that took, up to
	// expiryInterval, so that the commits of a large group do not keep it busy.
	restFactor = 10
)

// A coordinator serves one group for one epoch.
type coordinator struct {
	service   *Service
	name      string
	id, epoch int64
	// refreshDue is notified when the group's metadata may have changed.
	refreshDue wake.Signal
	done       <-chan struct{}

	mu sync.Mutex
	// The snapshot and what follows from it are replaced together, and changed is then closed.
	snapshot    *Snapshot
	planRequest *brokerapi.PlanRequest
	assignments map[string]*brokerapi.Assignment
	changed     chan struct{}
	// planDue is when the coordinator stops waiting for the leader's plan, and makes its own.
	planDue    time.Time
	heartbeats map[string]lastHeartbeat
}

type lastHeartbeat struct {
	at time.Time
	// paused holds the numbers of the grants that the member has paused.
	paused []int64
}

// newCoordinator returns a coordinator, and the body of its goroutine.
func newCoordinator(ctx context.Context, service *Service, g *metaapi.Group) (*coordinator, func()) {
	c := &coordinator{
		service: service, name: g.Name, id: g.ID, epoch: g.Epoch, done: ctx.Done(),
		refreshDue: wake.NewSignal(), changed: make(chan struct{}), heartbeats: make(map[string]lastHeartbeat),
	}
	return c, func() { c.run(ctx) }
}

func (c *coordinator) run(ctx context.Context) {
	for {
		var tick <-chan time.Time
		if c.snapshot != nil && (len(c.snapshot.Members) > 0 || c.planRequest != nil) {
			tick = time.After(expiryInterval)
		}
		waitBegan := time.Now()
		select {
		case <-c.refreshDue:
			began := time.Now()
			c.refresh(began)
			backoff.Sleep(ctx, min(restFactor*time.Since(began), expiryInterval))
		case <-tick:
		case <-ctx.Done():
			return
		}
		if c.snapshot == nil {
			continue
		}
		// A pause of this process would make every member look silent.
		paused := time.Since(waitBegan) >= proposeTimeout
		for _, command := range c.dueCommands(time.Now(), !paused && c.service.Mirror.Connected()) {
			c.propose(ctx, command)
		}
	}
}

// refresh takes a new snapshot of the group, and wakes the heartbeats that are waiting.
func (c *coordinator) refresh(now time.Time) {
	snapshot := SnapshotOf(c.service.Mirror, c.id)
	if snapshot == nil || snapshot.Epoch != c.epoch {
		return
	}
	request := snapshot.planRequest()
	assignments := snapshot.assignments(request, c.service.Address)

	c.mu.Lock()
	defer c.mu.Unlock()
	if request != nil && (c.planRequest == nil || c.planRequest.ID != request.ID) {
		c.planDue = now
		if len(snapshot.Members) > 0 && snapshot.Members[0].Plans {
			c.planDue = now.Add(planTimeout)
		}
	}
	c.snapshot, c.planRequest, c.assignments = snapshot, request, assignments
	maps.DeleteFunc(c.heartbeats, func(member string, _ lastHeartbeat) bool { return assignments[member] == nil })
	close(c.changed)
	c.changed = make(chan struct{})
}

// dueCommands returns the expiries that are due, or else the plan if one is. Sessions start again
// whenever the coordinator cannot act, so that no member expires for an outage of the metastore.
func (c *coordinator) dueCommands(now time.Time, canAct bool) (commands []*metaapi.Command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.snapshot.Members {
		last, heard := c.heartbeats[m.ID]
		if !heard || !canAct {
			c.heartbeats[m.ID] = lastHeartbeat{now, last.paused}
		} else if now.Sub(last.at) > sessionOf(m) {
			leave := &metaapi.Leave{Group: c.id, Member: m.ID, Incarnation: m.Incarnation, Epoch: &c.epoch}
			commands = append(commands, &metaapi.Command{Leave: leave})
		}
	}
	if canAct && commands == nil && c.planRequest != nil && !now.Before(c.planDue) {
		commands = append(commands, c.snapshot.planCommand(stickyPlan(c.planRequest)))
	}
	return commands
}

func sessionOf(m *metaapi.GroupMember) time.Duration {
	return time.Duration(m.SessionMs) * time.Millisecond
}

// propose tries a command once. If it fails, the next refresh shows whether it is still wanted.
func (c *coordinator) propose(ctx context.Context, command *metaapi.Command) {
	ctx, cancel := context.WithTimeout(ctx, proposeTimeout)
	defer cancel()
	switch _, err := c.service.Mirror.Propose(ctx, command); {
	case err != nil:
		backoff.Sleep(ctx, expiryInterval)
	case command.Leave != nil:
		c.service.Metrics.expired.Inc()
		c.service.Logger.Info("a silent member has expired", "group", c.name, "member", command.Leave.Member)
	default:
		c.service.Metrics.plans.Inc()
	}
	c.refreshDue.Notify()
}

// submitPlan puts the leader's plan into effect. If it is not valid, the sticky plan takes its place.
func (c *coordinator) submitPlan(ctx context.Context, requestID int64, shares []*brokerapi.Share) *fault.Error {
	c.mu.Lock()
	snapshot, request := c.snapshot, c.planRequest
	c.mu.Unlock()
	if request == nil || request.ID != requestID {
		return nil
	}
	p, err := leadersPlan(request, shares)
	if err != nil {
		c.service.Logger.Warn("a leader's plan is not valid, so the sticky one is used", "group", c.name, "error", err)
		c.propose(ctx, snapshot.planCommand(stickyPlan(request)))
		return fault.New(fault.Invalid, "the plan is not valid: %v", err)
	}
	c.propose(ctx, snapshot.planCommand(p))
	return nil
}

// heartbeat notes that a member is alive, and waits for an assignment that it
// has not seen. The member must be in the metadata already.
func (c *coordinator) heartbeat(ctx context.Context, beat *brokerapi.Heartbeat) (*brokerapi.Assignment, *fault.Error) {
	member, version, err := c.identify(beat)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	c.heartbeats[member.ID] = lastHeartbeat{time.Now(), beat.Paused}
	c.mu.Unlock()
	// A member that joins needs a snapshot that has its join. An earlier
	// one may show its id with the grants of another process.
	var minVersion int64
	if beat.Version == 0 {
		minVersion = version
		c.refreshDue.Notify()
	}

	timer := time.NewTimer(min(time.Duration(beat.WaitMs)*time.Millisecond, sessionOf(member)/3))
	defer timer.Stop()
	for waited := false; ; {
		c.mu.Lock()
		snapshot, assignment, changed := c.snapshot, c.assignments[member.ID], c.changed
		c.mu.Unlock()
		if snapshot != nil && snapshot.version >= minVersion {
			if _, _, err := c.identify(beat); err != nil {
				return nil, err
			}
			m := meta.MemberOf(snapshot.Group, member.ID)
			if m != nil && m.Incarnation == beat.Token && (waited || assignment.Version != beat.Version) {
				reply := *assignment // Other calls share the original.
				reply.OutOfTouch = !c.service.Mirror.Connected()
				return &reply, nil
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

// identify finds the member that a heartbeat is from, and the version of the metadata that has it.
func (c *coordinator) identify(beat *brokerapi.Heartbeat) (m *metaapi.GroupMember, version int64, err *fault.Error) {
	c.service.Mirror.View(func(s *meta.State) {
		g := s.Group(c.id)
		if g == nil || g.Epoch != c.epoch {
			err = errMoved()
			return
		}
		version = s.Version()
		switch m = meta.MemberOf(g, beat.Member); {
		case m == nil:
			err = errUnknownMember(beat)
		case m.Incarnation != beat.Token:
			err = fault.New(fault.MemberReplaced, "another process has joined group %q as member %q", g.Name, beat.Member)
		case slices.ContainsFunc(m.Topics, func(id int64) bool { return s.Topic(id) == nil }):
			err = fault.New(fault.TopicNotFound, "a topic that member %q subscribes to has been deleted", beat.Member)
		}
	})
	return m, version, err
}

// lastHeartbeats returns the latest heartbeat of each member.
func (c *coordinator) lastHeartbeats() map[string]lastHeartbeat {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.heartbeats)
}

func errMoved() *fault.Error { return fault.New(fault.NotOwner, "the group's coordinator is changing") }

func errUnknownMember(beat *brokerapi.Heartbeat) *fault.Error {
	return fault.New(fault.UnknownMember, "%q has expired from group %q, or has left it", beat.Member, beat.Group)
}
