package checker

import (
	"maps"
	"slices"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// progress checks that every wait ended, that no reader or worker broke down, and that
// each producer got a write through after the faults.
func (j *judge) progress() {
	for a := range j.all(history.Await) {
		if a.Outcome == history.Failed {
			j.report(NoProgress, "gave up at %.3fs waiting until %s: %s", a.End.Seconds(), a.Note, a.Error)
		}
	}
	for p := range j.all(history.Poll, history.Quit) {
		if p.Outcome == history.Failed {
			j.report(NoProgress, "%s could go no further at %.3fs: %s", p.Actor, p.End.Seconds(), p.Error)
		}
	}
	healed := slices.Collect(j.all(history.Healed))
	if len(healed) == 0 {
		j.report(NoProgress, "the faults were never healed")
		return
	}
	resumed := make(map[string]bool)
	for w := range j.all(history.Write) {
		resumed[w.Actor] = resumed[w.Actor] || w.Outcome == history.Succeeded && w.Start >= healed[0].End
	}
	for _, producer := range slices.Sorted(maps.Keys(resumed)) {
		if !resumed[producer] {
			j.report(NoProgress, "%s had no write acknowledged after healing", producer)
		}
	}
}

// enoughActivity checks that the trial put the cluster to the test.
func (j *judge) enoughActivity() {
	j.enoughWrites(j.rules.Topic)
	if j.rules.KafkaTopic != "" {
		j.enoughWrites(j.rules.KafkaTopic)
	}
	for f := range j.all(history.Fault) {
		if f.Outcome != history.Succeeded {
			j.report(Unconfirmed, "%s %s at %.3fs: %s", f.Actor, f.Key, f.Start.Seconds(), f.Error)
		}
	}
}

func (j *judge) enoughWrites(topic string) {
	var tried, acknowledged int
	for w := range j.all(history.Write) {
		if w.Topic != topic {
			continue
		}
		tried++
		if w.Outcome == history.Succeeded {
			acknowledged++
		}
	}
	if want := max(j.rules.MinAcknowledged, tried/2); acknowledged < want {
		j.report(TooFewWrites, "%d of %d to %s, and at least %d are needed", acknowledged, tried, topic, want)
	}
}
