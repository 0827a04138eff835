package partition

import (
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
)

// patience is how long requests wait for an owner that cannot go on. It outlasts
// a takeover, a roll or an election, so those are only seen as a pause.
const patience = 2 * time.Second

// A stall is a stretch in which a partition has no ledger that works, however
// many it tries. Once it has lasted too long, writes are refused with its latest
// reason, and so are reads if the log has yet to open.
type stall struct {
	partition *Partition
	timer     *time.Timer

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
	s.timer = time.AfterFunc(patience, func() {
		s.update(func() {
			s.overdue = true
			o.host.Metrics.stalled.Inc()
			o.host.Logger.Warn("partition is stalled", "reason", s.reason.Message)
		})
	})
	o.stalled = s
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
	}
}

func (o *owner) resume() {
	s := o.stalled
	if o.stalled = nil; s == nil {
		return
	}
	s.timer.Stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; s.overdue {
		o.host.Metrics.stalled.Dec()
		o.intake.accept()
	}
}

func (p *Partition) waitingFor(what string) *fault.Error {
	return fault.New(fault.Unavailable, "%s is waiting for %s", p.name, what)
}
