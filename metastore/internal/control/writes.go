package control

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// namedTopics is how many topics one problem names.
const namedTopics = 10

// examineWrites says which topics cannot be written, and why. The metadata shows a lack
// of bookies at once. Any other cause is known from the owners that refuse the writes.
func (r *Report) examineWrites(s *meta.State, live *liveness) {
	stalls := reportedStalls(s, live)
	shortages := make(map[int32]string)
	short := make(map[int32][]string)
	var stalled []*metaapi.Topic
	for _, t := range s.Topics() {
		if _, known := shortages[t.Quorum]; !known {
			shortages[t.Quorum] = s.Shortage(t.Quorum)
		}
		if shortages[t.Quorum] != "" {
			short[t.Quorum] = append(short[t.Quorum], t.Name)
		} else if stalls[t.ID].Partitions > 0 {
			stalled = append(stalled, t)
		}
	}
	for _, quorum := range slices.Sorted(maps.Keys(short)) {
		r.problem("%s cannot take writes: %s", nameTopics(short[quorum]), shortages[quorum])
	}
	for _, t := range stalled[:min(len(stalled), namedTopics)] {
		r.problem("topic %s cannot take writes in %d of its %d partitions: %s",
			t.Name, stalls[t.ID].Partitions, t.Partitions, stalls[t.ID].Reason)
	}
	if more := len(stalled) - namedTopics; more > 0 {
		r.problem("%d more topics cannot take writes in some of their partitions", more)
	}
}

// reportedStalls adds up the live brokers' stalls, by topic.
func reportedStalls(s *meta.State, live *liveness) map[int64]metaapi.Stall {
	stalls := make(map[int64]metaapi.Stall)
	for _, broker := range s.Nodes(metaapi.Role_BROKER) {
		if !broker.Live || !live.present(broker.ID) {
			continue
		}
		for _, stall := range live.pulses[broker.ID].stalls {
			sum := *stall
			sum.Partitions += stalls[stall.Topic].Partitions
			stalls[stall.Topic] = sum
		}
	}
	return stalls
}

func nameTopics(names []string) string {
	switch {
	case len(names) == 1:
		return "topic " + names[0]
	case len(names) <= namedTopics:
		return "topics " + strings.Join(names, ", ")
	}
	return fmt.Sprintf("topics %s and %d more", strings.Join(names[:namedTopics], ", "), len(names)-namedTopics)
}
