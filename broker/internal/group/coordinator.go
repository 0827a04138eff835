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
	// expiryInterval is how often a group is checked for silent members.
	expiryInterval = 100 * time.Millisecond
	// proposeTimeout bounds a command. One that fails is proposed again if it is still wanted.
	proposeTimeout = time.Second
	// After each refresh the coordinator sleeps for restFactor times as long as that took, up to
	// expiryInterval, so that the rebalancing of a large group does not keep it busy.
	restFactor = 10
	// Members that join within joinGapPerMember for each member, and at most maxJoinGap, of each other share one plan.
	// That plan waits for no longer than maxPlanDelay.
	joinGapPerMember = 5 * time.Millisecond
	maxJoinGap       = time.Second
	maxPlanDelay     = 5 * time.Second
)

// A coordinator serves one group for one epoch, or until the group has no members.
type coordinator struct {
	service   *Service
	name      string
	id, epoch int64
	// refreshDue is notified when the group's metadata may have changed.
	refreshDue wake.Signal
	// touched has the partitions whose records or cursors have changed, and notifies checkDue.
	touched  *wake.Mailbox[meta.PartitionKey]
	checkDue wake.Signal
	done     <-chan struct{}

	// Only the coordinator's goroutine uses these. planDue is when it makes its own plan. The plan has been out of date
	// since outdatedAt, and requestedAt is when the request for a new one last changed.
	planDue, outdatedAt, requestedAt time.Time
	// expiryDue is a time before which no member can expire.
	expiryDue time.Time

	// mu guards the rest. It may be taken inside a view of the mirror, and is never held around one.
	mu sync.Mutex
	// The snapshot and what follows from it are replaced together, and changed is then closed.
	snapshot    *Snapshot
	planRequest *brokerapi.PlanRequest
	assignments map[string]*brokerapi.Assignment
	changed     chan struct{}
	heartbeats  map[string]lastHeartbeat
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
		refreshDue: wake.NewSignal(), checkDue: wake.NewSignal(),
		changed: make(chan struct{}), heartbeats: make(map[string]lastHeartbeat),
	}
	c.touched = wake.NewMailbox[meta.PartitionKey](c.checkDue)
	return c, func() { c.run(ctx) }
}

func (c *coordinator) run(ctx context.Context) {
	defer c.service.readers.set(c, nil)
	for {
		var tick <-chan time.Time
		if untilPlan := time.Until(c.planDue); untilPlan > 0 {
			tick = time.After(min(untilPlan, expiryInterval))
		} else if c.snapshot != nil {
			tick = time.After(expiryInterval)
		}
		waitBegan := time.Now()
		select {
		case <-c.refreshDue:
			began := time.Now()
			c.refresh(began)
			backoff.Sleep(ctx, min(restFactor*time.Since(began), expiryInterval))
		case <-c.checkDue:
			c.checkTouched()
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
			if ctx.Err() == nil {
				c.propose(ctx, command)
			}
		}
	}
}

// refresh takes a new snapshot of the group, and wakes the heartbeats that are waiting.
func (c *coordinator) refresh(now time.Time) {
	var snapshot *Snapshot
	c.service.Mirror.View(func(state *meta.State) {
		if g := state.Group(c.id); g != nil && g.Epoch == c.epoch {
			snapshot = newSnapshot(state, g)
			// This is done within the view, so that every later change to these topics reaches the coordinator.
			c.service.readers.set(c, snapshot.topics)
		}
	})
	if snapshot == nil {
		return
	}
	request := snapshot.planRequest()
	assignments := snapshot.assignments(request, c.service.Address)
	if request != nil && (c.planRequest == nil || c.planRequest.ID != request.ID) {
		c.schedulePlan(now, snapshot.Members, request)
	}
	c.expiryDue = time.Time{}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.snapshot, c.planRequest, c.assignments = snapshot, request, assignments
	maps.DeleteFunc(c.heartbeats, func(member string, _ lastHeartbeat) bool { return assignments[member] == nil })
	close(c.changed)
	c.changed = make(chan struct{})
}

// checkTouched asks for a refresh if the snapshot is outdated at any partition that has been touched.
func (c *coordinator) checkTouched() {
	keys := c.touched.Take()
	c.service.Mirror.View(func(state *meta.State) {
		outdated := func(key meta.PartitionKey) bool { return c.snapshot.outdatedAt(state, key) }
		if c.snapshot == nil || slices.ContainsFunc(keys, outdated) {
			c.refreshDue.Notify()
		}
	})
}

// schedulePlan sets planDue for a request that is new.
//
// A plan for each of many members that arrive together would move most partitions many times. Most of those plans would
// also be written to Raft only to be refused, since another member has joined meanwhile. So a request that closely
// follows another waits for the arrivals to pause, unless the group is reading and some partition has lost its member.
func (c *coordinator) schedulePlan(now time.Time, members []*metaapi.GroupMember, request *brokerapi.PlanRequest) {
	if c.planRequest == nil {
		c.outdatedAt = now
	}
	unplanned := 0
	for _, share := range request.Shares {
		if share.Member == "" {
			unplanned++
		}
	}
	gap := min(time.Duration(len(members))*joinGapPerMember, maxJoinGap)
	switch {
	case len(members) > 0 && members[0].Plans:
		c.planDue = now.Add(planTimeout)
	case now.Sub(c.requestedAt) > gap, 0 < unplanned && unplanned < len(request.Shares):
		c.planDue = now
	default:
		c.planDue = now.Add(min(gap, maxPlanDelay-now.Sub(c.outdatedAt)))
	}
	c.requestedAt = now
}

// dueCommands returns the expiries that are due, or else the plan if one is.
func (c *coordinator) dueCommands(now time.Time, canAct bool) []*metaapi.Command {
	commands := c.dueExpiries(now, canAct)
	if canAct && commands == nil && c.planRequest != nil && !now.Before(c.planDue) {
		commands = append(commands, c.snapshot.planCommand(stickyPlan(c.planRequest)))
	}
	return commands
}

// dueExpiries returns a command for each member whose session has run out. Sessions start again whenever the
// coordinator cannot act, so that no member expires for an outage of the metastore.
func (c *coordinator) dueExpiries(now time.Time, canAct bool) (commands []*metaapi.Command) {
	if canAct && now.Before(c.expiryDue) {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	untilExpiry := maxSession
	for _, m := range c.snapshot.Members {
		last, heard := c.heartbeats[m.ID]
		if !heard || !canAct {
			last.at = now
			c.heartbeats[m.ID] = last
		}
		left := sessionOf(m) - now.Sub(last.at)
		untilExpiry = min(untilExpiry, left)
		if left < 0 {
			leave := &metaapi.Leave{Group: c.id, Member: m.ID, Incarnation: m.Incarnation, Epoch: &c.epoch}
			commands = append(commands, &metaapi.Command{Leave: leave})
		}
	}
	c.expiryDue = now.Add(untilExpiry)
	return commands
}

func sessionOf(m *metaapi.GroupMember) time.Duration {
	return time.Duration(m.SessionMs) * time.Millisecond
}

// propose tries a command once. If it fails, the next refresh shows whether it is still wanted.
func (c *coordinator) propose(ctx context.Context, command *metaapi.Command) {
	// The expiry of the last member stops the coordinator, and should still be counted and logged.
	bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), proposeTimeout)
	defer cancel()
	switch _, err := c.service.Mirror.Propose(bounded, command); {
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

	timeout := time.After(min(time.Duration(beat.WaitMs)*time.Millisecond, sessionOf(member)/3))
	for waited := false; ; {
		c.mu.Lock()
		snapshot, assignment, changed := c.snapshot, c.assignments[member.ID], c.changed
		c.mu.Unlock()
		if snapshot != nil && snapshot.version >= minVersion {
			if _, _, err := c.identify(beat); err != nil {
				return nil, err
			}
			m := snapshot.membersByID[member.ID]
			if m != nil && m.Incarnation == beat.Token && (waited || assignment.Version != beat.Version) {
				return c.reply(*assignment), nil
			}
		}
		select {
		case <-changed:
		case <-timeout:
			waited = true
		case <-c.done:
			return nil, errMoved()
		case <-ctx.Done():
			return nil, errMoved()
		}
	}
}

// reply brings a copy of an assignment up to date with the commits since its snapshot.
func (c *coordinator) reply(a brokerapi.Assignment) *brokerapi.Assignment {
	a.OutOfTouch = !c.service.Mirror.Connected()
	a.Grants = slices.Clone(a.Grants) // Other calls share the originals.
	c.service.Mirror.View(func(s *meta.State) {
		for i, grant := range a.Grants {
			cursor := s.Cursor(c.id, meta.PartitionKey{Topic: grant.TopicID, Partition: grant.Partition})
			if cursor != nil && cursor.Grant == grant.Number && cursor.Offset != grant.Offset {
				a.Grants[i] = new(*grant)
				a.Grants[i].Offset = cursor.Offset
			}
		}
	})
	return &a
}

// member is meta.MemberOf, without a search if the snapshot has that record of the group.
func (c *coordinator) member(g *metaapi.Group, id string) *metaapi.GroupMember {
	c.mu.Lock()
	snapshot := c.snapshot
	c.mu.Unlock()
	if snapshot != nil && snapshot.Group == g {
		return snapshot.membersByID[id]
	}
	return meta.MemberOf(g, id)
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
		switch m = c.member(g, beat.Member); {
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
