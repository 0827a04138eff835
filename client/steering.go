package client

import (
	"cmp"
	"slices"
	"time"
)

// Messages that may go to any partition are called movable. The sender tells its
// health table how each partition answers, and does as that says in three ways:
//
//   - New movable messages avoid the partitions that are shunned.
//   - Those that wait for a partition in trouble move to one that is known to work.
//   - Partitions that get no messages are probed, so that no message is put at risk
//     to learn whether they work.
//
// Unless duplicates are allowed, a message moves only to a partition that has been sent no
// later one. To keep such a partition, the sender holds back the batches of the table's
// reserve while earlier movable messages wait for a partition that is untried or in
// trouble. While there is no reserve, it does so for every partition.

// longestYield is how long a batch of movable messages may hold back later batches.
const longestYield = 2 * time.Second

// movePatience is how long messages wait for a partition in trouble. A move costs nothing
// by default, and the sooner it comes the fewer partitions have taken later messages.
func movePatience(cfg ProducerConfig) time.Duration {
	if cfg.AllowDuplicates {
		return tick
	}
	return 0
}

// keepsReserve reports whether the producer has messages that may need a partition without later ones.
func (s *sender) keepsReserve() bool {
	return s.buffer.unkeyed.Load() && !s.buffer.cfg.AllowDuplicates && s.out.topic.Partitions > 1
}

// lastSent returns the number of the latest message that a partition may have stored, or is being sent.
func (s *sender) lastSent(partition int) uint64 {
	l := s.lane(partition)
	last := l.lastSettled
	for b := range l.window.Payloads() {
		last = max(last, b.last())
	}
	return last
}

// A risk is the number of the oldest message that may have to leave a partition.
type risk struct {
	partition int
	number    uint64
}

// A riskList is what one step of the sender knows of the risks.
type riskList struct {
	// accepted is the number of the latest message whose lane the step is sure to know of.
	accepted uint64
	// all is in order of number, once listed is set.
	all    []risk
	listed bool
}

// mustYield reports whether sending a batch now could leave an earlier message nowhere to move to.
func (s *sender) mustYield(b *batch, now time.Time) bool {
	reserve, kept := s.health.Reserve()
	if !s.keepsReserve() || kept && reserve != b.partition {
		return false
	}
	if b.last() > s.risks.accepted {
		s.buffer.news.post(b.partition) // for the next step to decide
		return true
	}
	if !s.risks.listed {
		var passed uint64
		if kept {
			passed = s.lastSent(reserve)
		}
		s.risks.all, s.risks.listed = s.listRisks(passed, now), true
	}
	other := slices.IndexFunc(s.risks.all, func(r risk) bool { return r.partition != b.partition })
	if other < 0 || s.risks.all[other].number > b.last() {
		return false
	}
	s.wakeBy(now.Add(tick))
	return true
}

// listRisks leaves out the messages up to a number, which could no longer move anyway.
func (s *sender) listRisks(passed uint64, now time.Time) (risks []risk) {
	mayMove := func(b *batch) bool { return b.lastMovable > passed && now.Sub(b.opened) < longestYield }
	for _, l := range s.active {
		if !s.health.Untried(l.partition) && !s.health.Troubled(l.partition) {
			continue
		}
		number := s.buffer.firstMovable(l.partition, mayMove)
		for b := range l.window.Payloads() {
			if mayMove(b) && !l.window.InDoubt() {
				number = b.firstMovable
				break
			}
		}
		if number != 0 {
			risks = append(risks, risk{l.partition, number})
		}
	}
	slices.SortFunc(risks, func(x, y risk) int { return cmp.Compare(x.number, y.number) })
	return risks
}

func (s *sender) routeHealth() {
	s.health.Route(s.out.topic.Partitions, func(partition int) string { return s.router.owners[partition].Address })
}

// review passes the health table's verdicts on to the buffer, and sends its probes.
// A producer that has no choice of partitions is spared the work, and an idle one the probes.
func (s *sender) review(now time.Time) {
	if !s.health.Due(now) || !s.buffer.unkeyed.Load() || len(s.lanes) == 1 {
		return
	}
	s.routeHealth()
	s.health.Review(now)
	for partition := range s.out.topic.Partitions {
		s.buffer.queues[partition].shunned.Store(s.health.Shunned(partition))
	}
	stranded := 0
	for _, l := range s.active {
		if s.health.Troubled(l.partition) {
			queued, _ := s.buffer.queued(l.partition)
			stranded += queued
			for b := range l.window.Payloads() {
				stranded += b.cost
			}
		}
	}
	s.buffer.setStranded(stranded)
	if len(s.active) > 0 {
		for _, partition := range s.health.Probes(now) {
			s.probe(s.lane(partition), now)
		}
	}
}

// evacuate moves what it can out of a lane in trouble. It reports whether movable
// messages are left in the buffer that should not be sent yet.
func (s *sender) evacuate(l *lane, now time.Time) (held bool) {
	if !s.health.Troubled(l.partition) || s.resizing() {
		return false
	}
	// Only messages with numbers above after may move. Those that every partition refuses,
	// though it passes its probes, must in the end stay somewhere long enough to time out.
	var after uint64
	mayMove := func(b *batch) bool {
		overdue := !b.displaced.IsZero() && now.Sub(b.displaced) >= s.client.timeout
		return b.hasMovable() && b.lastMovable > after && !overdue
	}
	_, queued := s.buffer.queued(l.partition)
	if !queued && !inWindow(l, mayMove) {
		return false
	}
	refuge, found := s.health.Refuge(l.partition, now)
	if found && !s.buffer.cfg.AllowDuplicates {
		after = s.lastSent(refuge)
		found = inWindow(l, mayMove) || s.buffer.firstMovable(l.partition, mayMove) != 0
	}
	if !found {
		return queued && s.health.Hold(l.partition, now)
	}

	withdrawn := l.window.Withdraw(mayMove)
	if s.buffer.cfg.AllowDuplicates && now.Sub(l.progress) > stall {
		s.shed(l, refuge, mayMove, now)
	}
	if queued || len(withdrawn) > 0 {
		s.buffer.takeBack(l.partition, withdrawn)
		if left := s.buffer.divert(l.partition, refuge, after, mayMove, now); !left && l.window.Empty() {
			s.forgive(l)
		}
	}
	return false
}

// shed moves the movable messages out of batches that may be stored. Those batches
// are sent on unchanged for the sake of their other messages, if there are any.
func (s *sender) shed(l *lane, refuge int, mayMove func(*batch) bool, now time.Time) {
	for b := range l.window.Payloads() {
		if mayMove(b) {
			s.buffer.shed(b, refuge, now)
		}
	}
	if !l.window.Empty() && !inWindow(l, func(b *batch) bool { return b.cost > 0 }) {
		l.window.GiveUp(noAnswer(l.via.addr))
	}
}

func inWindow(l *lane, match func(*batch) bool) bool {
	for b := range l.window.Payloads() {
		if match(b) {
			return true
		}
	}
	return false
}
