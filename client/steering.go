package client

import "time"

// Messages that may go to any partition are called movable. The sender tells its
// health table how each partition answers, and does as that says in three ways:
//
//   - New movable messages avoid the partitions that are shunned.
//   - Those that wait for a partition in trouble move to one that is known to work.
//   - Partitions that get no messages are probed, so that no message is put at risk
//     to learn whether they work.

// movePatience is how long messages wait for a partition in trouble. A move costs them
// their place in the order, so by default they wait out a handover or a broker's crash.
func movePatience(cfg ProducerConfig, timeout time.Duration) time.Duration {
	if cfg.AllowDuplicates {
		return tick
	}
	return min(2*time.Second, timeout/4)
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
	// Messages that every partition refuses, though it passes its probes, must in
	// the end stay somewhere long enough to time out.
	mayMove := func(b *batch) bool {
		return b.hasMovable() && (b.displaced.IsZero() || now.Sub(b.displaced) < s.client.timeout)
	}
	_, queued := s.buffer.queued(l.partition)
	if !queued && !inWindow(l, mayMove) {
		return false
	}
	refuge, found := s.health.Refuge(l.partition, now)
	if !found {
		return queued && s.health.Hold(l.partition, now)
	}

	withdrawn := l.window.Withdraw(mayMove)
	if s.buffer.cfg.AllowDuplicates && now.Sub(l.progress) > stall {
		s.shed(l, refuge, mayMove, now)
	}
	if queued || len(withdrawn) > 0 {
		s.buffer.takeBack(l.partition, withdrawn)
		if left := s.buffer.divert(l.partition, refuge, mayMove, now); !left && l.window.Empty() {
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
