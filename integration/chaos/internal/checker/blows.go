package checker

import (
	"math"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// lateness is how long after its time a sync may come, on a busy machine.
const lateness = 500 * time.Millisecond

// A blow is a fault that can take entries from one bookie's disk. A history does not
// say which bookies hold a message, so it is taken to be any.
type blow struct {
	bookie string
	// A power cut takes only what is unsynced. Any other blow is damage, and takes anything.
	powerCut bool
	// It struck no sooner than from, and spared all that was sent after until.
	from, until time.Duration
}

func (j *judge) findBlows() (blows []blow) {
	for f := range j.all(history.Fault) {
		b := blow{from: f.Start, until: f.Confirmed}
		switch f.Actor {
		case "power-cut", "blackout":
			b.powerCut = true
		case "wipe", "shorten", "old-disk", "torn-write":
		case "flip-bits":
			// The bookie goes on with its ledgers, and recovery ends one at its first bad entry.
			b.until = j.repairAfter(f.End)
		default:
			continue
		}
		for _, b.bookie = range f.Bookies {
			blows = append(blows, b)
		}
	}
	return blows
}

func (j *judge) repairAfter(t time.Duration) time.Duration {
	for r := range j.all(history.Repaired) {
		if r.End > t {
			return r.End
		}
	}
	return math.MaxInt64
}

// explainsLoss reports whether the faults can have taken a message that was stored
// between two times.
func (j *judge) explainsLoss(topic string, sent, stored time.Duration) bool {
	window := j.rules.Topics[topic].SyncWindow + lateness
	return j.quorumStruck(topic, func(b blow) bool { return sent <= b.until && (!b.powerCut || b.from <= stored+window) })
}

// explainsDoubt reports whether the faults up to a time can have left the cluster unsure
// of a topic's messages. That takes no loss, and may come to light long afterwards.
func (j *judge) explainsDoubt(topic string, told time.Duration) bool {
	return j.quorumStruck(topic, func(b blow) bool { return b.from <= told })
}

// quorumStruck reports whether some of the blows reach as many disks as must confirm a
// topic's message. Damage counts once, since each is repaired before the next.
func (j *judge) quorumStruck(topic string, counts func(blow) bool) bool {
	terms, struck := j.rules.Topics[topic], make(map[string]bool)
	for _, b := range j.blows {
		if b.powerCut && terms.SyncWindow > 0 && counts(b) {
			struck[b.bookie] = true
		}
	}
	for _, b := range j.blows {
		if !b.powerCut && !struck[b.bookie] && counts(b) {
			struck[b.bookie] = true
			break
		}
	}
	return len(struck) >= terms.Quorum
}
