package machine

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

type command = *metaapi.Command

// A script plays commands against a cluster that has the brokers r1 and r2, the
// bookies k1 to k4, and a topic of 3 replicas whose partition 0 is r1's.
type script struct {
	*testing.T
	*meta.State
	machine *Machine
	topic   int64
}

func newScript(t *testing.T) *script {
	t.Helper()
	m := New()
	s := &script{T: t, State: m.State(), machine: m}
	s.do(begin("cluster"))
	s.do(raise(node.Format))
	for _, n := range []*metaapi.Node{broker("r1"), broker("r2"), bookie("k1", 1), bookie("k2", 1), bookie("k3", 1), bookie("k4", 1)} {
		s.do(register(n))
	}
	s.topic = s.do(create("t", 3, 1))
	s.do(assign(s.claim(), "r1"))
	return s
}

func (s *script) partition() *metaapi.Partition {
	return s.Partition(meta.PartitionKey{Topic: s.topic})
}

func (s *script) claim() *metaapi.Claim {
	return &metaapi.Claim{Topic: s.topic, Epoch: s.partition().Epoch}
}

// open adds a ledger on k1 to k3, with an offset limit of 1000.
func (s *script) open() int64 {
	s.Helper()
	return s.do(open(s.claim(), s.partition().LastLedger, "k1", "k2", "k3"))
}

// apply returns a command's outcome, and whether it changed the metadata.
func (s *script) apply(c command) (*metaapi.Outcome, bool) {
	s.Helper()
	before := s.Export()
	outcome := s.machine.Apply([]command{c}).Outcomes[0]
	after := s.Export()
	bumped := after.Version != before.Version
	if after.Version = before.Version; bumped == after.Equals(before) {
		s.Fatalf("the version moved (%v) but the records did not, or the reverse", bumped)
	}
	return outcome, bumped
}

// do returns the result of a command that must change something.
func (s *script) do(c command) int64 {
	s.Helper()
	outcome, changed := s.apply(c)
	if outcome.Refusal != nil || !changed {
		s.Fatalf("the command changed nothing: %v", outcome)
	}
	return outcome.Value
}

// idle returns the result of a command that must succeed and change nothing.
func (s *script) idle(c command) int64 {
	s.Helper()
	outcome, changed := s.apply(c)
	if outcome.Refusal != nil || changed {
		s.Fatalf("got %v, and changed is %v", outcome, changed)
	}
	return outcome.Value
}

// twice does a command, and checks that a repeat has the same result and no effect.
func (s *script) twice(c command) int64 {
	s.Helper()
	result := s.do(c)
	equal(s, "the repeat's result", s.idle(c), result)
	return result
}

func (s *script) refused(c command, code metaapi.Code, words string) {
	s.Helper()
	outcome, changed := s.apply(c)
	if r := outcome.Refusal; r == nil || r.Code != code || !strings.Contains(r.Message, words) || changed {
		s.Errorf("got %v, and changed is %v; want %v with %q", r, changed, code, words)
	}
}

func equal[T comparable](s *script, what string, got, want T) {
	s.Helper()
	if got != want {
		s.Errorf("%s is %v, not %v", what, got, want)
	}
}

func broker(id string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BROKER, Address: id + ":1", Format: node.Format}
}

func bookie(id string, run int64) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BOOKIE, Address: id + ":1", Run: run, Format: node.Format}
}

func begin(id string) command {
	return &metaapi.Command{BeginCluster: &metaapi.BeginCluster{Cluster: id}}
}

func register(n *metaapi.Node) command {
	return &metaapi.Command{RegisterNode: &metaapi.Register{Node: n}}
}

func markDead(id string) command { return &metaapi.Command{MarkDead: &metaapi.MarkDead{Node: id}} }

func remove(id string) command { return &metaapi.Command{RemoveNode: &metaapi.RemoveNode{Node: id}} }

func create(name string, replicas int32, nonce int64) command {
	topic := &metaapi.Topic{Name: name, Partitions: 2, Replicas: replicas, Quorum: replicas/2 + 1, Nonce: nonce}
	return &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}}
}

func drop(topic int64) command {
	return &metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}}
}

func assign(claim *metaapi.Claim, owner string) command {
	return &metaapi.Command{Assign: &metaapi.Assign{Claim: claim, Owner: owner}}
}

func open(claim *metaapi.Claim, after int64, bookies ...string) command {
	c := &metaapi.OpenLedger{Claim: claim, After: after, OffsetLimit: 1000}
	for _, id := range bookies {
		c.WriteSet = append(c.WriteSet, &metaapi.Member{Bookie: id, Run: 1})
	}
	return &metaapi.Command{OpenLedger: c}
}

func addCopy(claim *metaapi.Claim, ledger int64, bookie string) command {
	return &metaapi.Command{AddCopy: &metaapi.AddCopy{Claim: claim, Ledger: ledger, Bookie: bookie}}
}

// closeAt closes a ledger that has an entry for each offset below end.
func closeAt(claim *metaapi.Claim, ledger, end int64, holders ...string) command {
	extent := &metaapi.Extent{Length: end, EndOffset: end}
	return &metaapi.Command{CloseLedger: &metaapi.CloseLedger{Claim: claim, Ledger: ledger, Extent: extent, Holders: holders}}
}

func trim(claim *metaapi.Claim, start int64, ledgers ...int64) command {
	return &metaapi.Command{Trim: &metaapi.Trim{Claim: claim, Ledgers: ledgers, StartOffset: start}}
}

func lease(count int32) command {
	return &metaapi.Command{LeaseProducers: &metaapi.LeaseProducers{Count: count}}
}

func removeTombstones(tombstones ...*metaapi.Tombstone) command {
	return &metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: tombstones}}
}

// unsure is a bookie that may have lost anything from before its run.
func unsure(id string, run int64) *metaapi.Node {
	n := bookie(id, run)
	n.SureSince = run
	return n
}

func alter(topic int64, replicas int32) command {
	return &metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: topic, Replicas: &replicas}}
}

func move(claim *metaapi.Claim, nextOwner string) command {
	return &metaapi.Command{Move: &metaapi.Move{Claim: claim, NextOwner: nextOwner}}
}

func drain(id string, cancel bool) command {
	return &metaapi.Command{Drain: &metaapi.Drain{Node: id, Cancel: cancel}}
}

func forget(id string) command { return &metaapi.Command{Forget: &metaapi.Forget{Node: id}} }

func endRebalance(id string) command {
	return &metaapi.Command{EndRebalance: &metaapi.EndRebalance{Node: id}}
}

func beginCopy(ledger int64, bookie string) command {
	return &metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: ledger, Bookie: bookie}}
}

func confirm(ledger int64, bookie string, stamp, run int64) command {
	return &metaapi.Command{ConfirmCopy: &metaapi.ConfirmCopy{Ledger: ledger, Bookie: bookie, Stamp: stamp, Run: run}}
}

func dropCopy(ledger int64, bookie string, stamp int64) command {
	return &metaapi.Command{DropCopy: &metaapi.DropCopy{Ledger: ledger, Bookie: bookie, Stamp: stamp}}
}

func damage(ledger int64, bookie string) command {
	return &metaapi.Command{MarkDamaged: &metaapi.MarkDamaged{Ledger: ledger, Bookie: bookie}}
}

func lose(ledger, first, limit int64, copies []*metaapi.Copy) command {
	entries := &metaapi.Range{First: first, Limit: limit}
	return &metaapi.Command{DeclareLost: &metaapi.DeclareLost{Ledger: ledger, Entries: entries, Copies: copies}}
}
