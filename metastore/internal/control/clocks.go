package control

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/liveness"
)

// ClockTolerance is how far apart two clocks may be and still agree. It is well above the delay of a heartbeat.
const ClockTolerance = 10 * time.Second

// clusterTime returns the median of the machines' wall clocks, or the earlier of the middle two. A machine counts
// once however many nodes it runs, so one wrong clock among three is never chosen.
func clusterTime(v view) *metaapi.ClusterTime {
	machines := make(map[string][]time.Time)
	var hasBookie, hasMetastore, hasClockless bool
	var jumps []*metaapi.ClockJump
	for beat := range v.live.All() {
		if !v.live.Recent(beat.Node.ID, v.now) {
			continue
		}
		hasBookie = hasBookie || beat.Node.Role == metaapi.Role_BOOKIE
		hasMetastore = hasMetastore || beat.Node.Role == metaapi.Role_METASTORE
		if beat.Clock == nil {
			hasClockless = true
			continue
		}
		if totalSize(beat.Clock.Jumps) > totalSize(jumps) {
			jumps = beat.Clock.Jumps
		}
		machines[beat.Clock.Machine] = append(machines[beat.Clock.Machine], readingAt(beat, beat.Clock.WallMillis, v.now))
	}
	var clocks []time.Time
	for _, readings := range machines {
		// These differ by their heartbeats' delays, or by more if cloned virtual machines go by one name.
		slices.SortFunc(readings, time.Time.Compare)
		clocks = append(clocks, readings[len(readings)/2])
	}
	slices.SortFunc(clocks, time.Time.Compare)
	if len(clocks) == 0 {
		return &metaapi.ClusterTime{Agreement: metaapi.Agreement_PENDING}
	}
	earlier, later := clocks[(len(clocks)-1)/2], clocks[len(clocks)/2]
	result := &metaapi.ClusterTime{Millis: earlier.UnixMilli(), Agreement: metaapi.Agreement_UNCONFIRMED}
	switch {
	case hasMetastore && len(clocks) > 1 && clocks[len(clocks)-1].Sub(clocks[0]) <= ClockTolerance:
		// A new leader need not wait for the other clocks unless one differs, which may be its own.
		result.Agreement = metaapi.Agreement_AGREED
	case !hasBookie || awaitsClock(v):
		// Nothing can be written without a bookie, so it costs nothing to wait for one's clock.
		result.Agreement = metaapi.Agreement_PENDING
	case later.Sub(earlier) > ClockTolerance:
		// Either may be wrong, and the time serves only for stamps. A message that is stamped too late still expires
		// by its ledger's age. One that is stamped too early would be deleted once the clocks agree.
		result.Millis = later.UnixMilli()
	case len(clocks) > 1:
		result.Agreement = metaapi.Agreement_AGREED
	case !hasClockless:
		// The whole cluster is on one machine, so its clock can be checked only against its own past jumps.
		result.Agreement, result.Jumps = metaapi.Agreement_AGREED, jumps
	}
	return result
}

// readingAt advances a time that came with a heartbeat to the present.
func readingAt(beat *liveness.Beat, millis int64, now time.Time) time.Time {
	return time.UnixMilli(millis).Add(now.Sub(beat.At))
}

// A jumpTimer measures, by the leader's monotonic clock, how long the cluster time has run without a jump.
// A broker whose machine has been suspended sees a jump where there was none, and learns that from this.
type jumpTimer struct {
	// last is the last agreed time, and at is when it was given out. There has been no jump from since on.
	last, at, since time.Time
}

// smallestJump is well above the differences in the delays of heartbeats.
const smallestJump = time.Second

// note takes in a time that a broker is given, and returns how long the time has run without a jump.
func (j *jumpTimer) note(result *metaapi.ClusterTime, now time.Time) time.Duration {
	if result.Agreement != metaapi.Agreement_AGREED {
		return 0
	}
	expected := j.last.Add(now.Sub(j.at))
	j.last, j.at = time.UnixMilli(result.Millis), now
	if j.since.IsZero() || j.last.Sub(expected).Abs() > smallestJump {
		j.since = now
	}
	return now.Sub(j.since)
}

func totalSize(jumps []*metaapi.ClockJump) (millis int64) {
	for _, jump := range jumps {
		millis += jump.SizeMillis
	}
	return millis
}

// awaitsClock reports whether a bookie or metastore node is about to be heard from, or else found dead. Brokers are
// not waited for, since each one that restarts leaves a record behind that seems live.
func awaitsClock(v view) bool {
	return slices.ContainsFunc(v.AllNodes(), func(n *metaapi.Node) bool {
		return n.Live && n.Role != metaapi.Role_BROKER && !v.live.Recent(n.ID, v.now)
	})
}
