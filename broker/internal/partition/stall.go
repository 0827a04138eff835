package partition

import (
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
)

// patience is how long requests wait for an owner that cannot go on. It outlasts
// a takeover, a roll or an election, so those are only seen as a pause.
const patience = 2 * time.Second

// A stall is a stretch in which the owner cannot write. Once it has lasted too
// long, requests are refused with its latest reason.
type stall struct {
	partition *Partition
	// reads is set if readers are held up too.
	reads bool
	timer *time.Timer

	mu      sync.Mutex
	reason  *fault.Error
	overdue bool
	ended   bool
}

func (p *Partition) stall(reads bool, reason *fault.Error) *stall {
	s := &stall{partition: p, reads: reads, reason: reason}
	s.timer = time.AfterFunc(patience, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if !s.ended {
			s.overdue = true
			p.host.Metrics.stalled.Inc()
			p.host.Logger.Warn("partition is stalled", "reason", s.reason.Message)
			s.publish()
		}
	})
	return s
}

func (s *stall) because(reason *fault.Error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.reason = reason; s.overdue {
		s.publish()
	}
}

func (s *stall) publish() {
	s.partition.intake.refuse(s.reason)
	if s.reads {
		s.partition.log.refuse(s.reason)
	}
}

func (s *stall) end() {
	s.timer.Stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; s.overdue {
		s.partition.host.Metrics.stalled.Dec()
		s.partition.intake.accept()
	}
}

func (p *Partition) awaitingMetastore() *fault.Error {
	return fault.New(fault.Unavailable, "%s is waiting for the metastore", p.name)
}
