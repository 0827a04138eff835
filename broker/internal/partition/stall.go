package partition

import (
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
)

// patience is how long requests wait for an owner that cannot go on. It outlasts
// a takeover, a roll or an election, so those are only seen as a pause.
const patience = 2 * time.Second

// turnTime is how much longer they wait for a takeover, for each other one that is
// still under way by then. To refuse writes that only wait their turn would have them
// all sent again and again, when the broker is at its busiest.
const turnTime = 500 * time.Microsecond

// A stall is a stretch in which a partition has no ledger that works, however
// many it tries. Once it has lasted too long, writes are refused with its latest
// reason, and so are reads if the log has yet to open.
type stall struct {
	partition *Partition
	timer     *time.Timer
	// takeover marks an epoch's first stall.
	takeover bool

	mu      sync.Mutex
	reason  *fault.Error
	overdue bool
	ended   bool
}

// stall says why the owner cannot write, until it calls resume.
func (o *owner) stall(reason *fault.Error) {
	if s := o.stalled; s != nil {
		s.update(func() { s.reason = reason })
		return
	}
	s := &stall{partition: o.Partition, reason: reason}
	s.timer, o.stalled = time.AfterFunc(patience, s.expire), s
}

// stallForTakeover begins the stall that lasts until the epoch's first ledger works.
func (o *owner) stallForTakeover() {
	o.host.takeovers.Add(1)
	s := &stall{partition: o.Partition, reason: fault.New(fault.Unavailable, "%s is being taken over", o.name), takeover: true}
	s.timer, o.stalled = time.AfterFunc(patience, func() {
		time.AfterFunc(time.Duration(o.host.takeovers.Load()-1)*turnTime, s.expire)
	}), s
}

func (s *stall) expire() {
	host := s.partition.host
	s.update(func() {
		s.overdue = true
		host.Metrics.stalled.Inc()
		host.Logger.Warn("partition is stalled", "reason", s.reason.Message)
	})
}

func (s *stall) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return
	}
	if change(); s.overdue {
		s.partition.intake.refuse(s.reason)
		s.partition.log.delay(s.reason)
		s.partition.host.stalls.put(s.partition, s.reason.Message)
	}
}

func (o *owner) resume() {
	s := o.stalled
	if o.stalled = nil; s == nil {
		return
	}
	s.timer.Stop()
	if s.takeover {
		o.host.takeovers.Add(-1)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; s.overdue {
		o.host.Metrics.stalled.Dec()
		o.host.stalls.remove(o.Partition)
		o.intake.accept()
	}
}

func (p *Partition) waitingFor(what string) *fault.Error {
	return fault.New(fault.Unavailable, "%s is waiting for %s", p.name, what)
}
