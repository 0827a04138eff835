package control

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// A Report says how the cluster is. It is healthy if it could lose one more node.
type Report struct {
	metaapi.Health
	// Unserved counts the partitions that are without a live owner, being handed over or being recovered.
	Unserved int
	// Unreadable counts the ledgers of which no live bookie has a copy.
	Unreadable int
	// Copying and Waiting count the copies that repair is making, and has yet to.
	Copying, Waiting int
	// WrongClocks counts the live nodes whose clocks are off from the cluster time.
	WrongClocks int
}

// Report describes the cluster as this node has it. After a barrier, that is current.
func (c *Controller) Report() (report *Report) {
	c.view(func(v view) {
		in := inspection{view: v, grace: c.cfg.RepairGrace, maxLedgers: c.cfg.MaxLedgers}
		in.groupVersion, in.exchanges = c.membership.version, c.revocations.exchanges
		report = in.run()
	})
	return report
}

// An inspection makes one report.
type inspection struct {
	view
	grace      time.Duration
	maxLedgers int
	// groupVersion is the version that a metastore node must have applied to know the Raft group's members.
	groupVersion int64
	exchanges    exchanges

	// up holds the nodes that are both recorded as live and connected, by id.
	up     map[string]*metaapi.Node
	report Report
}

func (in *inspection) run() *Report {
	if _, silent := nextEra(in.view, in.exchanges); in.Cluster().Restoring && len(silent) > 0 {
		in.problem("the restore is waiting for bookies %s to report or be forgotten", strings.Join(silent, ", "))
	} else if in.Cluster().Restoring {
		in.problem("the restore is about to finish")
	}
	in.checkWrites()
	in.checkNodes()
	in.checkRaftGroup()
	in.checkData()
	in.checkRepair()
	in.checkClocks()
	if in.Totals().Ledgers >= in.maxLedgers {
		in.problem("the cluster has its limit of %d ledgers, so it takes no new partitions and its ledgers grow larger; "+
			"delete a topic, or shorten a retention", in.maxLedgers)
	}
	return new(in.report)
}

func (in *inspection) problem(format string, args ...any) {
	in.report.Problems = append(in.report.Problems, fmt.Sprintf(format, args...))
}

// namedTopics is how many topics one problem names.
const namedTopics = 10

// checkWrites says which topics cannot be written, and why. The metadata shows a lack of bookies at once. Any other
// cause is known from the owners that refuse the writes.
func (in *inspection) checkWrites() {
	stalls := in.reportedStalls()
	shortages := make(map[int32]string)
	short := make(map[int32][]string)
	var stalled []*metaapi.Topic
	for _, t := range in.Topics() {
		if _, known := shortages[t.Quorum]; !known {
			shortages[t.Quorum] = in.Shortage(t.Quorum)
		}
		if shortages[t.Quorum] != "" {
			short[t.Quorum] = append(short[t.Quorum], t.Name)
		} else if stalls[t.ID].Partitions > 0 {
			stalled = append(stalled, t)
		}
	}
	for _, quorum := range slices.Sorted(maps.Keys(short)) {
		in.problem("%s cannot take writes: %s", nameTopics(short[quorum]), shortages[quorum])
	}
	for _, t := range stalled[:min(len(stalled), namedTopics)] {
		in.problem("topic %s cannot take writes in %d of its %d partitions: %s",
			t.Name, stalls[t.ID].Partitions, t.Partitions, stalls[t.ID].Reason)
	}
	if more := len(stalled) - namedTopics; more > 0 {
		in.problem("%d more topics cannot take writes in some of their partitions", more)
	}
}

// reportedStalls adds up the live brokers' stalls, by topic.
func (in *inspection) reportedStalls() map[int64]metaapi.Stall {
	stalls := make(map[int64]metaapi.Stall)
	for _, broker := range in.Nodes(metaapi.Role_BROKER) {
		if !broker.Live || !in.live.Connected(broker.ID) {
			continue
		}
		for _, stall := range in.live.Last(broker.ID).Stalls {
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

// checkNodes lists the nodes. It counts a node as down before it is found dead, since an operator may stop another on
// the strength of the report.
func (in *inspection) checkNodes() {
	in.up = make(map[string]*metaapi.Node)
	roles := make(map[metaapi.Role]bool)
	for _, record := range in.AllNodes() {
		n := new(*record)
		if n.Live = record.Live && in.live.Connected(n.ID); n.Live {
			in.up[n.ID] = record
			roles[n.Role] = true
		}
		health := &metaapi.NodeHealth{Node: n, Leader: n.ID == in.self, Note: in.note(record)}
		in.report.Nodes = append(in.report.Nodes, health)
	}
	if !roles[metaapi.Role_BROKER] {
		in.problem("no broker is live")
	}
	if !roles[metaapi.Role_BOOKIE] {
		in.problem("no bookie is live")
	}
}

// note says what is wrong with a node, and what is being done about it.
func (in *inspection) note(n *metaapi.Node) string {
	var notes []string
	if condition := in.condition(n); condition != "" {
		notes = append(notes, condition)
	}
	if n.Format < node.Format {
		notes = append(notes, fmt.Sprintf("cluster format %d waits for its upgrade", node.Format))
	}
	switch {
	case n.Draining && drainProgress(in.view, n).Done:
		notes = append(notes, "drained, and safe to stop")
	case n.Draining:
		notes = append(notes, "draining")
	case n.Rebalancing && in.up[n.ID] != nil:
		notes = append(notes, "taking its share")
	}
	incoming := 0
	for t := range in.repairs.Copying {
		if t.Bookie == n.ID {
			incoming++
		}
	}
	if incoming > 0 {
		notes = append(notes, fmt.Sprintf("copies being made on it: %d", incoming))
	}
	return strings.Join(notes, "; ")
}

// condition says what is wrong with a node, or returns "".
func (in *inspection) condition(n *metaapi.Node) string {
	switch {
	case n.Offline != "":
		return "offline: " + n.Offline + "; mend the disk and restart it, or forget it"
	case !n.Live:
		return in.describeDead(n)
	case in.live.Disconnected(n.ID):
		return "its connection has closed"
	case !in.live.Connected(n.ID):
		return "not heard from since the metastore's leader changed"
	case n.Leaving:
		return "shutting down"
	case n.ReadOnly != "":
		return "read-only: " + n.ReadOnly
	case n.Role == metaapi.Role_METASTORE && !in.live.CaughtUp(n.ID):
		return "catching up"
	}
	return ""
}

// describeDead says how long a dead node has been gone, and what becomes of a bookie's copies.
func (in *inspection) describeDead(n *metaapi.Node) string {
	absence := in.live.Absence(n.ID, in.now)
	note := fmt.Sprintf("gone for %v", absence.Round(time.Second))
	if in.live.Last(n.ID) == nil {
		note += " or more"
	}
	switch {
	case n.Role != metaapi.Role_BOOKIE || n.Draining:
	case in.live.Replaced(n):
		note += "; another bookie is at its address, so forget this one unless its disk may come back"
	case absence < in.grace:
		note += fmt.Sprintf("; its copies will be made again in %v", (in.grace - absence).Round(time.Second))
	default:
		note += "; forget it unless its disk may come back"
	}
	return note
}

func (in *inspection) checkRaftGroup() {
	for _, m := range in.members {
		if in.Node(m.ID) == nil {
			in.problem("the metastore node with id %s has not been heard from", m.ID)
		}
	}
	for _, n := range in.Nodes(metaapi.Role_METASTORE) {
		voter := in.isVoter(n.ID)
		switch {
		case in.up[n.ID] == nil && in.isMember(n.ID):
			in.problem("metastore node %s at %s is not live", n.Name, n.Address)
		case !n.Live, n.Draining && !voter:
		case !voter:
			in.problem("metastore node %s at %s is joining, and has no vote yet", n.Name, n.Address)
		case !in.live.CaughtUp(n.ID) || in.live.Last(n.ID).Applied < in.groupVersion:
			// A node without the last change to the group would refuse its vote to a new voter.
			in.problem("metastore node %s at %s is catching up", n.Name, n.Address)
		}
	}
}

func (in *inspection) checkData() {
	var short, unreadable, ownerless, moving, recovering problemCount
	mostReplicas := in.mostReplicas()
	inRecovery := make(map[meta.PartitionKey]int32)
	for placement := range in.Placements() {
		l := placement.Example
		if l.State == metaapi.LedgerState_RECOVERING {
			maps.Copy(inRecovery, placement.Partitions)
		}
		if !underReplicated(l, mostReplicas, in.up) {
			continue
		}
		for key, ledgers := range placement.Partitions {
			if underReplicated(l, in.Topic(key.Topic).Replicas, in.up) {
				short.add(key, int(ledgers))
				if awaitsBookie(l, in.up) {
					unreadable.add(key, int(ledgers))
				}
			}
		}
	}
	if len(inRecovery) > 0 || !in.allOwned() {
		for p := range in.Partitions() {
			switch key := meta.KeyOf(p); {
			case in.up[p.Owner] == nil:
				ownerless.add(key, 1)
			case p.NextOwner != "":
				moving.add(key, 1)
			case inRecovery[key] > 0:
				recovering.add(key, 1)
			}
		}
	}
	in.report.UnderReplicated, in.report.Unreadable = int64(short.count), unreadable.count
	in.report.Unserved = ownerless.count + moving.count + recovering.count
	in.summarise(ownerless, "partition", "without a live owner")
	in.summarise(moving, "partition", "being handed over")
	in.summarise(recovering, "partition", "being recovered")
	in.summarise(short, "ledger", "short of replicas on live bookies")
	in.summarise(unreadable, "ledger", "unreadable until a bookie returns or is forgotten")
}

func (in *inspection) mostReplicas() (most int32) {
	for t := range in.TopicsFrom("") {
		most = max(most, t.Replicas)
	}
	return most
}

// allOwned reports whether every partition has an owner that is up, and is staying with it.
func (in *inspection) allOwned() bool {
	owned, totals := 0, in.Totals()
	for id := range in.up {
		owned += in.Owned(id)
	}
	return owned == totals.Partitions && totals.Moving == 0
}

// awaitsBookie reports whether a ledger cannot be read until a bookie returns. An unfinished copy counts only if the
// ledger was written to it, since repair begins copies on live bookies even when it has nothing to copy from.
func awaitsBookie(l *metaapi.Ledger, up map[string]*metaapi.Node) bool {
	away := len(l.Copies) == 0
	for _, c := range l.Copies {
		switch {
		case up[c.Bookie] == nil:
			away = true
		case c.Whole || c.Stamp == l.ID:
			return false
		}
	}
	return away
}

func underReplicated(l *metaapi.Ledger, replicas int32, up map[string]*metaapi.Node) bool {
	var held int32
	switch {
	case l.State != metaapi.LedgerState_CLOSED:
		for _, m := range l.WriteSet {
			if bookie := up[m.Bookie]; bookie != nil && bookie.Run == m.Run {
				held++
			}
		}
	case meta.HoldsNothing(l):
		return false
	default:
		for _, c := range l.Copies {
			if c.Whole && up[c.Bookie] != nil {
				held++
			}
		}
	}
	return held < replicas
}

// A problemCount counts the cases of a problem, and keeps the first as an example.
type problemCount struct {
	count int
	first meta.PartitionKey
}

func (t *problemCount) add(key meta.PartitionKey, cases int) {
	if t.count == 0 || key.Compare(t.first) < 0 {
		t.first = key
	}
	t.count += cases
}

func (in *inspection) summarise(t problemCount, noun, trouble string) {
	if t.count == 0 {
		return
	}
	where := fmt.Sprintf("topic %s, partition %d", in.Topic(t.first.Topic).Name, t.first.Partition)
	if t.count == 1 {
		in.problem("1 %s is %s (%s)", noun, trouble, where)
	} else {
		in.problem("%d %ss are %s (first: %s)", t.count, noun, trouble, where)
	}
}

// checkRepair says what is being done about the ledgers that are short of replicas.
func (in *inspection) checkRepair() {
	r := &in.report
	r.Copying, r.Waiting = len(in.repairs.Copying), in.repairs.Waiting
	switch {
	case r.UnderReplicated == 0:
	case in.repairs.Stuck != "":
		in.problem("repair is held up: %s", in.repairs.Stuck)
	case r.Copying+r.Waiting > 0:
		in.problem("repair is under way (copies to make: %d)", r.Copying+r.Waiting)
	}
}

// checkClocks names the live nodes whose clocks are off from the cluster time.
func (in *inspection) checkClocks() {
	agreed := clusterTime(in.view)
	if agreed.Agreement == metaapi.Agreement_PENDING {
		return
	}
	median := time.UnixMilli(agreed.Millis)
	for _, n := range in.report.Nodes {
		beat := in.live.Last(n.Node.ID)
		if !n.Node.Live || !in.live.Recent(n.Node.ID, in.now) || beat.Clock == nil {
			continue
		}
		name := strings.ToLower(n.Node.Role.String()) + " " + n.Node.Address
		wall, kept := readingAt(beat, beat.Clock.WallMillis, in.now), median
		if beat.Clock.ClusterMillis != nil {
			kept = readingAt(beat, *beat.Clock.ClusterMillis, in.now)
		}
		switch wrong := wall.Sub(median).Abs() > ClockTolerance; {
		case wrong && agreed.Agreement == metaapi.Agreement_AGREED:
			in.problem("the clock of %s is %s the other machines'", name, describeSkew(wall, median))
		case wrong:
			in.problem("the clock of %s is %s another machine's, and there is no majority to say which is right",
				name, describeSkew(wall, median))
		case kept.Sub(median).Abs() > ClockTolerance:
			in.problem("the clock of %s has jumped, and is %s the time that the broker keeps to for now",
				name, describeSkew(wall, kept))
		default:
			continue
		}
		in.report.WrongClocks++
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
