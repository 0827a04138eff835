package control

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// A Report says how the cluster is. It is healthy if it could lose one more node.
type Report struct {
	metaapi.Health
	// Unserved counts the partitions that are without a live owner, being handed
	// over or being recovered.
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
	members := c.raft.Members()
	c.view(func(s *meta.State) {
		report = examine(s, members, c.self, c.liveness)
		drained := func(n *metaapi.Node) bool { return drainProgress(s, members, n, c.liveness).Done }
		report.annotate(c.liveness, drained, c.repairs, c.grace, time.Now())
		report.examineClocks(s, c.liveness, time.Now())
	})
	return report
}

func examine(s *meta.State, members []consensus.Member, leader string, live *liveness) *Report {
	r := &Report{}
	if _, silent := nextEra(s, live); s.Cluster().Restoring && len(silent) > 0 {
		r.problem("the restore is waiting for bookies %s to report or be forgotten", strings.Join(silent, ", "))
	} else if s.Cluster().Restoring {
		r.problem("the restore is about to finish")
	}
	r.examineWrites(s, live)
	up := r.examineNodes(s, leader, live)
	r.examineGroup(s, members, up, live)
	r.examineData(s, up)
	return r
}

// annotate says what is being done about the nodes, and about ledgers that are short.
func (r *Report) annotate(live *liveness, drained func(*metaapi.Node) bool, repairs repairStatus, grace time.Duration, now time.Time) {
	incoming := make(map[string]int)
	for t := range repairs.copying {
		incoming[t.bookie]++
	}
	for _, n := range r.Nodes {
		notes := []string{n.Note}
		if !n.Node.Live && n.Note == "" {
			notes[0] = obituary(n.Node, live, grace, now)
		}
		if n.Node.Format < node.Format {
			notes = append(notes, fmt.Sprintf("cluster format %d waits for its upgrade", node.Format))
		}
		switch {
		case n.Node.Draining && drained(n.Node):
			notes = append(notes, "drained, and safe to stop")
		case n.Node.Draining:
			notes = append(notes, "draining")
		case n.Node.Rebalancing && n.Node.Live:
			notes = append(notes, "taking its share")
		}
		if count := incoming[n.Node.ID]; count > 0 {
			notes = append(notes, fmt.Sprintf("copies being made on it: %d", count))
		}
		n.Note = strings.Join(slices.DeleteFunc(notes, func(note string) bool { return note == "" }), "; ")
	}
	r.Copying, r.Waiting = len(repairs.copying), repairs.waiting
	switch {
	case r.UnderReplicated == 0:
	case repairs.trouble != "":
		r.problem("repair is held up: %s", repairs.trouble)
	case r.Copying+r.Waiting > 0:
		r.problem("repair is under way (copies to make: %d)", r.Copying+r.Waiting)
	}
}

// obituary says how long a dead node has been gone, and what becomes of a bookie's copies.
func obituary(n *metaapi.Node, live *liveness, grace time.Duration, now time.Time) string {
	absence := live.absence(n.ID, now)
	note := fmt.Sprintf("gone for %v", absence.Round(time.Second))
	if live.pulses[n.ID] == nil {
		note += " or more"
	}
	switch {
	case n.Role != metaapi.Role_BOOKIE || n.Draining:
	case live.succeeded(n):
		note += "; another bookie is at its address, so forget this one unless its disk may come back"
	case absence < grace:
		note += fmt.Sprintf("; its copies will be made again in %v", (grace - absence).Round(time.Second))
	default:
		note += "; forget it unless its disk may come back"
	}
	return note
}

func (r *Report) problem(format string, args ...any) {
	r.Problems = append(r.Problems, fmt.Sprintf(format, args...))
}

// examineNodes lists the nodes and returns the live ones, by id. It is stricter
// than the verdicts, since an operator may stop a node on the strength of it.
func (r *Report) examineNodes(s *meta.State, leader string, live *liveness) map[string]*metaapi.Node {
	up := make(map[string]*metaapi.Node)
	roles := make(map[metaapi.Role]bool)
	for _, record := range allNodes(s) {
		n := &metaapi.NodeHealth{Node: new(*record), Leader: record.ID == leader}
		n.Node.Live = record.Live && live.present(record.ID)
		switch {
		case record.Offline != "":
			n.Note = "offline: " + record.Offline + "; mend the disk and restart it, or forget it"
		case !record.Live:
		case live.hungUp(record.ID):
			n.Note = "its connection has closed"
		case !n.Node.Live:
			n.Note = "not heard from since the metastore's leader changed"
		case record.Leaving:
			n.Note = "shutting down"
		case record.ReadOnly != "":
			n.Note = "read-only: " + record.ReadOnly
		case record.Role == metaapi.Role_METASTORE && !live.caughtUp(record.ID):
			n.Note = "catching up"
		}
		if n.Node.Live {
			up[record.ID], roles[record.Role] = record, true
		}
		r.Nodes = append(r.Nodes, n)
	}
	if !roles[metaapi.Role_BROKER] {
		r.problem("no broker is live")
	}
	if !roles[metaapi.Role_BOOKIE] {
		r.problem("no bookie is live")
	}
	return up
}

func (r *Report) examineGroup(s *meta.State, members []consensus.Member, up map[string]*metaapi.Node, live *liveness) {
	for _, m := range members {
		if s.Node(m.ID) == nil {
			r.problem("the metastore node with id %s has not been heard from", m.ID)
		}
	}
	for _, n := range s.Nodes(metaapi.Role_METASTORE) {
		voter := slices.Contains(members, consensus.Member{ID: n.ID, Voter: true})
		switch {
		case up[n.ID] == nil && isMember(members, n.ID):
			r.problem("metastore node %s at %s is not live", n.Name, n.Address)
		case !n.Live, n.Draining && !voter:
		case !voter:
			r.problem("metastore node %s at %s is joining, and has no vote yet", n.Name, n.Address)
		case !live.caughtUp(n.ID) || !live.knowsGroup(n.ID):
			r.problem("metastore node %s at %s is catching up", n.Name, n.Address)
		}
	}
}

func (r *Report) examineData(s *meta.State, up map[string]*metaapi.Node) {
	var short, unreadable, ownerless, moving, recovering tally
	inRecovery := make(map[meta.PartitionKey]bool)
	for l := range s.Ledgers() {
		key := meta.PartitionKey{Topic: l.Topic, Partition: l.Partition}
		if l.State == metaapi.LedgerState_RECOVERING {
			inRecovery[key] = true
		}
		if underReplicated(l, s.Topic(l.Topic).Replicas, up) {
			short.add(key)
			if awaitsBookie(l, up) {
				unreadable.add(key)
			}
		}
	}
	for p := range s.Partitions() {
		switch key := meta.KeyOf(p); {
		case up[p.Owner] == nil:
			ownerless.add(key)
		case p.NextOwner != "":
			moving.add(key)
		case inRecovery[key]:
			recovering.add(key)
		}
	}
	r.UnderReplicated, r.Unserved = int64(short.count), ownerless.count+moving.count+recovering.count
	r.Unreadable = unreadable.count
	r.summarise(s, ownerless, "partition", "without a live owner")
	r.summarise(s, moving, "partition", "being handed over")
	r.summarise(s, recovering, "partition", "being recovered")
	r.summarise(s, short, "ledger", "short of replicas on live bookies")
	r.summarise(s, unreadable, "ledger", "unreadable until a bookie returns or is forgotten")
}

// awaitsBookie reports whether a ledger cannot be read until a bookie returns. An unfinished copy counts only if the
// ledger was written to it, since repair orders copies on live bookies even when it has nothing to copy from.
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
	case machine.HoldsNothing(l):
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

// A tally counts the cases of a problem, and keeps the first as an example.
type tally struct {
	count int
	first meta.PartitionKey
}

func (t *tally) add(key meta.PartitionKey) {
	if t.count++; t.count == 1 || key.Compare(t.first) < 0 {
		t.first = key
	}
}

func (r *Report) summarise(s *meta.State, t tally, noun, trouble string) {
	if t.count == 0 {
		return
	}
	where := fmt.Sprintf("topic %s, partition %d", s.Topic(t.first.Topic).Name, t.first.Partition)
	if t.count == 1 {
		r.problem("1 %s is %s (%s)", noun, trouble, where)
	} else {
		r.problem("%d %ss are %s (first: %s)", t.count, noun, trouble, where)
	}
}
