package partition

import (
	"maps"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// reportedTopics bounds the stalls in one heartbeat.
const reportedTopics = 100

// stalls holds the reason of each of a broker's partitions that refuses writes.
type stalls struct {
	mu      sync.Mutex
	reasons map[*Partition]string
}

func (s *stalls) put(p *Partition, reason string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.reasons == nil {
		s.reasons = make(map[*Partition]string)
	}
	s.reasons[p] = reason
}

func (s *stalls) remove(p *Partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.reasons, p)
}

// reason returns "" for a partition that takes writes.
func (s *stalls) reason(p *Partition) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reasons[p]
}

// Stalls lists the topics in which this broker refuses writes, each with the reason of its lowest such partition.
func (s *Set) Stalls() []*metaapi.Stall {
	all := &s.host.stalls
	all.mu.Lock()
	defer all.mu.Unlock()
	topics := make(map[int64]*metaapi.Stall)
	lowest := make(map[int64]meta.PartitionKey)
	for p, reason := range all.reasons {
		key := p.key()
		if p.removed {
			continue
		}
		if topics[key.Topic] == nil {
			topics[key.Topic], lowest[key.Topic] = &metaapi.Stall{Topic: key.Topic}, key
		}
		topics[key.Topic].Partitions++
		if key.Compare(lowest[key.Topic]) <= 0 {
			topics[key.Topic].Reason, lowest[key.Topic] = reason, key
		}
	}
	var report []*metaapi.Stall
	for _, id := range slices.Sorted(maps.Keys(topics))[:min(len(topics), reportedTopics)] {
		report = append(report, topics[id])
	}
	return report
}
