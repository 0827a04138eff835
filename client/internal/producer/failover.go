package producer

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/health"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// A message with no key and no chosen partition is movable. The sender tells a health table how each partition answers,
// and acts on it in three ways:
//
//   - New movable messages avoid the partitions that are failing or slow.
//   - Movable messages that wait for an unhealthy partition move to a fallback, a partition that is known to work.
//   - Partitions that get no messages are probed, so that no message is put at risk to learn whether they work.
//
// Unless duplicates are allowed, a message moves only to a partition that has been sent no later one. The health table
// names one working partition as the standby. The sender holds back the standby's batches while earlier movable
// messages wait for a partition that is untried or unhealthy, so that those messages can still move to the standby.
// While there is no standby, every partition's batches are held back in this way.

type failoverState struct {
	health health.Table
	// probeBatch can never be stored: it has sequence 1 under an unused producer id, and a new producer must start at
	// sequence 0. The owner refuses it only once a quorum of bookies has confirmed that it is still the owner, so the
	// refusal tests and times the whole path of a write.
	probeBatch record.Batch

	// The remaining fields are reset at each step of the sender. accepted is the number of the latest message that was in
	// the buffer when the step began. pending is filled in on first use, in order of number, and listed is then set.
	accepted uint64
	pending  []pendingMove
	listed   bool
}

// A pendingMove is the number of the oldest message that may have to leave a partition.
type pendingMove struct {
	partition int
	number    uint64
}

func newFailoverState(cfg Config, probeID int64) failoverState {
	var builder record.Builder
	builder.Add(record.Record{})
	f := failoverState{probeBatch: builder.Build(record.Uncompressed)}
	f.probeBatch.SetProducer(probeID, 1)
	// A move that can duplicate messages is delayed, in case the trouble is brief. Any other move is made at once: it
	// costs nothing, and a partition can no longer be the fallback once it has taken later messages.
	if cfg.AllowDuplicates {
		f.health.MoveDelay = conn.CheckInterval
	}
	return f
}

func (s *sender) updateOwners() {
	ownerOf := func(partition int) string { return s.router.Owners[partition].Address }
	s.failover.health.SetOwners(s.layout.topic.Partitions, ownerOf)
}

// reviewHealth tells the buffer which partitions to avoid, and sends the probes that are due. It does nothing if the
// producer has no choice of partitions, and sends no probes if the producer is idle.
func (s *sender) reviewHealth(now time.Time) {
	table := &s.failover.health
	if !table.Due(now) || !s.buffer.sawMovable.Load() || len(s.partitions) == 1 {
		return
	}
	s.updateOwners()
	table.Review(now)
	for partition := range s.layout.topic.Partitions {
		s.buffer.queues[partition].avoided.Store(table.Avoided(partition))
	}
	stuck := 0
	for _, p := range s.active {
		if table.Unhealthy(p.Partition) {
			queued, _ := s.buffer.queued(p.Partition)
			stuck += queued
			for b := range p.window.Payloads() {
				stuck += b.cost
			}
		}
	}
	s.buffer.setStuck(stuck)
	if len(s.active) > 0 {
		for _, partition := range table.Probes(now) {
			s.probe(s.partition(partition), now)
		}
	}
}

// probe finds out whether a partition takes writes. It goes alone, since a reply waits for its slowest partition.
func (s *sender) probe(p *partitionState, sentAt time.Time) {
	s.router.MarkStale() // the partition may have a new owner
	via, _ := p.Path(sentAt)
	if via == p.probing {
		s.client.Probe(via.Addr, sentAt)
		return
	}
	p.probing = via
	batches := []*brokerapi.PartitionBatch{s.requests.partitionBatch(p.Partition, s.failover.probeBatch)}
	args := &brokerapi.BrokerProduceArgs{Request: &brokerapi.ProduceRequest{Batches: batches, Direct: via.Direct}}
	var result brokerapi.BrokerProduceResult
	s.loop.Go(via.Addr, "produce", args, &result, nil, func(err error) {
		switch {
		case via != p.probing:
			return
		case err != nil:
		case result.Error != nil:
			err = result.Error
		case len(result.Success) == 1 && result.Success[0].Error != nil:
			err = result.Success[0].Error
		}
		now := time.Now()
		p.probing = conn.Path{}
		p.Report(via, err, now)
		if errs.HasCode(err, brokerapi.ErrorCode_OUT_OF_SEQUENCE, brokerapi.ErrorCode_PRODUCER_EXPIRED) {
			s.failover.health.Worked(p.Partition, sentAt, now)
		} else if !errs.HasCode(err, brokerapi.ErrorCode_OVER_RATE) {
			s.failover.health.Failed(p.Partition, now)
		}
	})
}

// failOver moves what it can out of an unhealthy partition, and reports whether the partition's queued messages should
// stay in the buffer, to wait for a fallback.
func (s *sender) failOver(p *partitionState, now time.Time) (held bool) {
	table := &s.failover.health
	if !table.Unhealthy(p.Partition) || s.resizing() {
		return false
	}
	// Only messages with numbers above after may move. A message stops moving once it has been moving for the client's
	// timeout. Otherwise one that every partition refuses would move for ever, and never fail.
	var after uint64
	mayMove := func(b *batch) bool {
		overdue := !b.movedAt.IsZero() && now.Sub(b.movedAt) >= s.client.Timeout
		return b.hasMovable() && b.lastMovable > after && !overdue
	}
	_, queued := s.buffer.queued(p.Partition)
	if !queued && p.findInWindow(mayMove) == nil {
		return false
	}
	fallback, found := table.Fallback(p.Partition, now)
	if found && !s.cfg.AllowDuplicates {
		after = s.lastSent(fallback)
		found = p.findInWindow(mayMove) != nil || s.buffer.firstMovable(p.Partition, mayMove) != 0
	}
	if !found {
		return queued && table.Hold(p.Partition, now)
	}

	withdrawn := p.window.Withdraw(mayMove)
	if s.cfg.AllowDuplicates && now.Sub(p.progressAt) > conn.StallTimeout {
		s.duplicate(p, fallback, mayMove, now)
	}
	if queued || len(withdrawn) > 0 {
		s.buffer.putBackAll(p.Partition, withdrawn)
		if left := s.buffer.move(p.Partition, fallback, after, mayMove, now); !left && p.window.Empty() {
			p.ResetRetries()
		}
	}
	return false
}

// duplicate copies the movable messages of batches that may be stored to a fallback. Those batches go on being sent
// unchanged for the sake of their other messages, if there are any.
func (s *sender) duplicate(p *partitionState, fallback int, mayMove func(*batch) bool, now time.Time) {
	for b := range p.window.Payloads() {
		if mayMove(b) {
			s.buffer.duplicate(b, fallback, now)
		}
	}
	if !p.window.Empty() && p.findInWindow(func(b *batch) bool { return b.cost > 0 }) == nil {
		p.window.FailAll(errs.NoAnswer(p.via.Addr))
	}
}

// findInWindow returns the oldest batch in the window that matches, or nil.
func (p *partitionState) findInWindow(match func(*batch) bool) *batch {
	for b := range p.window.Payloads() {
		if match(b) {
			return b
		}
	}
	return nil
}

// lastSent returns the number of the latest message that a partition may have stored, or is being sent.
func (s *sender) lastSent(partition int) uint64 {
	p := s.partition(partition)
	last := p.lastCompleted
	for b := range p.window.Payloads() {
		last = max(last, b.last())
	}
	return last
}

// needsStandby reports whether the producer must keep a standby partition for its movable messages.
func (s *sender) needsStandby() bool {
	return s.buffer.sawMovable.Load() && !s.cfg.AllowDuplicates && s.layout.topic.Partitions > 1
}

// resetPendingMoves begins a step. It must come before the step takes the buffer's list of changed partitions.
func (s *sender) resetPendingMoves() {
	s.failover.accepted, s.failover.pending, s.failover.listed = 0, nil, false
	if s.needsStandby() {
		s.failover.accepted = s.buffer.lastAccepted()
	}
}

// mustHoldBack reports whether sending a batch now could leave an earlier message nowhere to move to.
func (s *sender) mustHoldBack(b *batch, now time.Time) bool {
	f := &s.failover
	standby, found := f.health.Standby()
	if !s.needsStandby() || found && standby != b.partition {
		return false
	}
	if b.last() > f.accepted {
		s.buffer.changed.Post(b.partition) // for the next step to decide
		return true
	}
	if !f.listed {
		var after uint64
		if found {
			after = s.lastSent(standby)
		}
		f.pending, f.listed = s.listPendingMoves(after, now), true
	}
	other := slices.IndexFunc(f.pending, func(m pendingMove) bool { return m.partition != b.partition })
	return other >= 0 && f.pending[other].number <= b.last()
}

// listPendingMoves returns, oldest first, a pendingMove for each untried or unhealthy partition that has one. It
// ignores messages with numbers up to after, which can no longer move.
func (s *sender) listPendingMoves(after uint64, now time.Time) (pending []pendingMove) {
	mayMove := func(b *batch) bool { return b.lastMovable > after && now.Sub(b.openedAt) < s.client.MaxHoldBack }
	for _, p := range s.active {
		if !s.failover.health.Untried(p.Partition) && !s.failover.health.Unhealthy(p.Partition) {
			continue
		}
		number := s.buffer.firstMovable(p.Partition, mayMove)
		if b := p.findInWindow(mayMove); b != nil && !p.window.InDoubt() {
			number = b.firstMovable
		}
		if number != 0 {
			pending = append(pending, pendingMove{p.Partition, number})
		}
	}
	slices.SortFunc(pending, func(x, y pendingMove) int { return cmp.Compare(x.number, y.number) })
	return pending
}

// move moves the movable messages of a partition's queued batches to another, if their numbers are above after. It
// reports whether any messages stay behind. They keep their order.
func (b *buffer) move(from, to int, after uint64, mayMove func(*batch) bool, now time.Time) (left bool) {
	// Messages that come while a batch is being split wait behind what is put back.
	var staying, leaving []*batch
	for _, taken := range b.takeAll(from) {
		if !mayMove(taken) {
			staying = append(staying, taken)
			continue
		}
		moving, rest := taken.split(after)
		if moving != nil {
			leaving = append(leaving, moving)
		}
		if rest != nil {
			staying = append(staying, rest)
		}
	}
	b.requeue(leaving, to, now)
	b.putBackAll(from, staying)
	return len(staying) > 0
}

// duplicate copies the movable messages of a batch that is still being sent. The copies take their callbacks and cost.
func (b *buffer) duplicate(from *batch, to int, now time.Time) {
	copies, _ := from.split(0)
	if copies == nil {
		return
	}
	for _, number := range copies.numbers {
		index, _ := slices.BinarySearch(from.numbers, number)
		from.callbacks[index] = nil
	}
	from.cost -= copies.cost
	from.movable, from.duplicated = 0, true
	copies.inDoubt = true
	b.requeue([]*batch{copies}, to, now)
}

// requeue queues batches of movable messages for another partition, in order among those that wait there.
func (b *buffer) requeue(leaving []*batch, to int, now time.Time) {
	if len(leaving) == 0 {
		return
	}
	for _, moving := range leaving {
		moving.partition = to
		moving.movedAt = cmp.Or(moving.movedAt, now)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.repack(append(leaving, b.queues[to].popAll()...), func(*message) (int, error) { return to, nil })
}

// queued returns the cost of a partition's queue, and whether it has movable messages.
func (b *buffer) queued(partition int) (cost int, movable bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	if q.open == nil {
		return q.cost, q.movable > 0
	}
	return q.cost + q.open.cost, q.movable+q.open.movable > 0
}

// firstMovable returns the number of the first movable message in the oldest queued batch that matches, or else 0.
func (b *buffer) firstMovable(partition int, match func(*batch) bool) uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	if i := slices.IndexFunc(q.sealed, match); i >= 0 {
		return q.sealed[i].firstMovable
	}
	if q.open != nil && match(q.open) {
		return q.open.firstMovable
	}
	return 0
}

func (b *buffer) lastAccepted() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.accepted
}

func (b *buffer) setStuck(cost int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if cost > b.stuck {
		b.wakeCallers()
	}
	b.stuck = cost
}
