package control

import (
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// ClockTolerance is how far apart two clocks may be and still agree. It is well above the delay of a heartbeat.
const ClockTolerance = 10 * time.Second

// reading advances a time that came with the heartbeat to the present.
func (p *pulse) reading(millis int64, now time.Time) time.Time {
	return time.UnixMilli(millis).Add(now.Sub(p.at))
}

// recent reports whether a node has been heard from lately.
func (l *liveness) recent(id string, now time.Time) bool {
	return l.pulses[id] != nil && l.absence(id, now) < silenceLimit+l.slack
}

// clusterTime returns the median of the machines' wall clocks, or the earlier of the middle two. A machine counts
// once however many nodes it runs, so one wrong clock among three is never chosen.
func clusterTime(s *meta.State, live *liveness, now time.Time) *metaapi.ClusterTime {
	machines := make(map[string][]time.Time)
	var hasBookie, hasMetastore, hasClockless bool
	var jumps []*metaapi.ClockJump
	for id, p := range live.pulses {
		if !live.recent(id, now) {
			continue
		}
		hasBookie = hasBookie || p.node.Role == metaapi.Role_BOOKIE
		hasMetastore = hasMetastore || p.node.Role == metaapi.Role_METASTORE
		if p.clock == nil {
			hasClockless = true
			continue
		}
		if totalSize(p.clock.Jumps) > totalSize(jumps) {
			jumps = p.clock.Jumps
		}
		machines[p.clock.Machine] = append(machines[p.clock.Machine], p.reading(p.clock.WallMillis, now))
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
	told := &metaapi.ClusterTime{Millis: earlier.UnixMilli(), Agreement: metaapi.Agreement_UNCONFIRMED}
	switch {
	case hasMetastore && len(clocks) > 1 && clocks[len(clocks)-1].Sub(clocks[0]) <= ClockTolerance:
		// A new leader need not wait for the other clocks unless one differs, which may be its own.
		told.Agreement = metaapi.Agreement_AGREED
	case !hasBookie || awaitsClock(s, live, now):
		// Nothing can be written without a bookie, so it costs nothing to wait for one's clock.
		told.Agreement = metaapi.Agreement_PENDING
	case later.Sub(earlier) > ClockTolerance:
		// Either may be wrong, and the time serves only for stamps. A message that is stamped too late still expires
		// by its ledger's age. One that is stamped too early would be deleted once the clocks agree.
		told.Millis = later.UnixMilli()
	case len(clocks) > 1:
		told.Agreement = metaapi.Agreement_AGREED
	case !hasClockless:
		// The whole cluster is on one machine, so only that clock's own past can be held against it.
		told.Agreement, told.Jumps = metaapi.Agreement_AGREED, jumps
	}
	return told
}

// A jumpTimer measures, by the leader's monotonic clock, how long the cluster time has run without a jump.
// A broker whose machine has been suspended sees a jump where there was none, and learns that from this.
type jumpTimer struct {
	// The last agreed time was told at at, and has been steady from since.
	told, at, since time.Time
}

// smallestJump is well above the differences in the delays of heartbeats.
const smallestJump = time.Second

// note takes in a time that a broker is told, and returns how long it has been steady.
func (j *jumpTimer) note(told *metaapi.ClusterTime, now time.Time) time.Duration {
	if told.Agreement != metaapi.Agreement_AGREED {
		return 0
	}
	expected := j.told.Add(now.Sub(j.at))
	j.told, j.at = time.UnixMilli(told.Millis), now
	if j.since.IsZero() || j.told.Sub(expected).Abs() > smallestJump {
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
func awaitsClock(s *meta.State, live *liveness, now time.Time) bool {
	return slices.ContainsFunc(allNodes(s), func(n *metaapi.Node) bool {
		return n.Live && n.Role != metaapi.Role_BROKER && !live.recent(n.ID, now)
	})
}

// examineClocks names the live nodes whose clocks are off from the cluster time.
func (r *Report) examineClocks(s *meta.State, live *liveness, now time.Time) {
	told := clusterTime(s, live, now)
	if told.Agreement == metaapi.Agreement_PENDING {
		return
	}
	median := time.UnixMilli(told.Millis)
	for _, n := range r.Nodes {
		p := live.pulses[n.Node.ID]
		if !n.Node.Live || !live.recent(n.Node.ID, now) || p.clock == nil {
			continue
		}
		name := strings.ToLower(n.Node.Role.String()) + " " + n.Node.Address
		wall, kept := p.reading(p.clock.WallMillis, now), median
		if p.clock.ClusterMillis != nil {
			kept = p.reading(*p.clock.ClusterMillis, now)
		}
		switch wrong := wall.Sub(median).Abs() > ClockTolerance; {
		case wrong && told.Agreement == metaapi.Agreement_AGREED:
			r.problem("the clock of %s is %s the other machines'", name, describeSkew(wall, median))
		case wrong:
			r.problem("the clock of %s is %s another machine's, and there is no majority to say which is right",
				name, describeSkew(wall, median))
		case kept.Sub(median).Abs() > ClockTolerance:
			r.problem("the clock of %s has jumped, and is %s the time that the broker keeps to for now",
				name, describeSkew(wall, kept))
		default:
			continue
		}
		r.WrongClocks++
	}
}

// describeSkew says how one clock stands to another, as in "192h0m0s ahead of".
func describeSkew(clock, other time.Time) string {
	skew := clock.Sub(other).Round(time.Second)
	if skew < 0 {
		return skew.Abs().String() + " behind"
	}
	return skew.String() + " ahead of"
}
