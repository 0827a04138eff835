package partition

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// stallTimeout is how long requests wait for an owner that cannot write. It outlasts a takeover, a roll or an
	// election, so clients see those only as a pause.
	stallTimeout = 2 * time.Second
	// When a takeover reaches stallTimeout, it gets timePerTakeover more for each other takeover in progress. Otherwise
	// a broker that takes over many partitions would refuse appends, and get their retries, when it is busiest.
	timePerTakeover = 500 * time.Microsecond
	// maxReportedStalls bounds the topics in one heartbeat.
	maxReportedStalls = 100
)

// A stall is a period in which a partition has no ledger that works. One stall may cover several failed ledgers. Once
// it has timed out, appends are refused with its latest reason, and so are reads if the log has yet to open. The
// owner's task begins and ends it, and its timer's goroutine times it out.
type stall struct {
	partition *Partition
	timer     *time.Timer
	// takeover is set for an epoch's first stall.
	takeover bool

	mu              sync.Mutex
	reason          *fault.Error
	timedOut, ended bool
}

// stallForTakeover begins the stall that lasts until the epoch's first ledger works.
func (o *owner) stallForTakeover() {
	o.shared.takeovers.Add(1)
	reason := fault.New(fault.Unavailable, "%s is being taken over", o.name)
	s := &stall{partition: o.Partition, reason: reason, takeover: true}
	s.timer = time.AfterFunc(o.shared.Mirror.ShortenInTests(stallTimeout), func() {
		time.AfterFunc(time.Duration(o.shared.takeovers.Load()-1)*timePerTakeover, s.timeOut)
	})
	o.stalled = s
}

// stall begins a stall, or gives the present one a new reason.
func (o *owner) stall(reason *fault.Error) {
	if s := o.stalled; s != nil {
		s.update(func() { s.reason = reason })
		return
	}
	o.stalled = &stall{partition: o.Partition, reason: reason}
	o.stalled.timer = time.AfterFunc(o.shared.Mirror.ShortenInTests(stallTimeout), o.stalled.timeOut)
}

func (p *Partition) errWaitingFor(what string) *fault.Error {
	return fault.New(fault.Unavailable, "%s is waiting for %s", p.name, what)
}

func (s *stall) timeOut() {
	s.update(func() {
		s.timedOut = true
		s.partition.shared.Metrics.stalled.Inc()
		s.partition.shared.Logger.Warn("partition is stalled", "reason", s.reason.Message)
	})
}

// update changes a stall that has not ended. If the stall has timed out, the partition then refuses with its reason.
func (s *stall) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return
	}
	change()
	if s.timedOut {
		s.partition.appends.refuse(s.reason)
		s.partition.log.refuseUntilOpen(s.reason)
		s.partition.shared.stalls.put(s.partition, s.reason.Message)
	}
}

// endStall ends the stall, if there is one.
func (o *owner) endStall() {
	s := o.stalled
	if s == nil {
		return
	}
	o.stalled = nil
	s.timer.Stop()
	if s.takeover {
		o.shared.takeovers.Add(-1)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	if s.timedOut {
		o.shared.Metrics.stalled.Dec()
		o.shared.stalls.remove(o.Partition)
		o.appends.accept()
	}
}

// A stallRegistry holds the reason of each of a broker's partitions whose stall has timed out.
type stallRegistry struct {
	mu      sync.Mutex
	reasons map[*Partition]string
}

func (r *stallRegistry) put(p *Partition, reason string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reasons == nil {
		r.reasons = make(map[*Partition]string)
	}
	r.reasons[p] = reason
}

func (r *stallRegistry) remove(p *Partition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.reasons, p)
}

// reason returns "" for a partition that takes appends.
func (r *stallRegistry) reason(p *Partition) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reasons[p]
}

// Stalls lists the topics in which this broker refuses appends, each with the reason of its lowest such partition.
func (s *Set) Stalls() (topics []*metaapi.Stall) {
	s.shared.stalls.mu.Lock()
	reasons := maps.Clone(s.shared.stalls.reasons)
	s.shared.stalls.mu.Unlock()
	byKey := func(a, b *Partition) int { return a.key().Compare(b.key()) }
	for _, p := range slices.SortedFunc(maps.Keys(reasons), byKey) {
		if p.removed {
			continue
		}
		if len(topics) == 0 || topics[len(topics)-1].Topic != p.claim.Topic {
			topics = append(topics, &metaapi.Stall{Topic: p.claim.Topic, Reason: reasons[p]})
		}
		topics[len(topics)-1].Partitions++
	}
	return topics[:min(len(topics), maxReportedStalls)]
}
