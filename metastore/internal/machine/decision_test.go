package machine

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
)

func raise(format int32) command {
	return &metaapi.Command{RaiseFormat: &metaapi.RaiseFormat{Format: format}}
}

func ofFormat1(n *metaapi.Node) *metaapi.Node {
	n.Format, n.Version = 1, "v1"
	return n
}

// upgrading returns a cluster of format 1 whose broker has been upgraded, and whose bookie has not.
func upgrading(t *testing.T) *script {
	t.Helper()
	m := New()
	s := &script{T: t, State: m.State(), machine: m}
	s.do(begin("cluster"))
	s.do(register(broker("r1")))
	s.do(register(ofFormat1(bookie("k1", 1))))
	return s
}

func TestTheFormatWaitsForEveryKnownNode(t *testing.T) {
	s := upgrading(t)
	s.do(markDead("k1"))
	s.refused(raise(2), metaapi.Code_INVALID, "k1:1 does not support format 2")
	want := "teleporting needs cluster format 2, and the format is 1; " +
		"it is raised once every node has been upgraded, and the bookie at k1:1 has not"
	if refusal := s.Require(2, "teleporting"); refusal == nil || refusal.Message != want {
		t.Errorf("the feature got %v", refusal)
	}

	s.do(register(bookie("k1", 2)))
	s.twice(raise(2))
	s.idle(raise(1))
	equal(s, "the format", s.Format(), 2)
	equal(s, "the feature's refusal", s.Require(2, "teleporting"), nil)
	for _, n := range []*metaapi.Node{bookie("k1", 3), broker("r2")} {
		s.refused(register(ofFormat1(n)), metaapi.Code_REJECTED, "the cluster has format 2, and this node's release, v1, supports up to 1")
	}
}

func TestEntriesAndSnapshotsCarryTheClustersFormat(t *testing.T) {
	s := upgrading(t)
	readByFormat1 := func() error {
		_, entryErr := entryFormat.At(1).Unwrap(must(EncodeEntry([]command{lease(1)}, s.Format())))
		_, snapshotErr := snapshotFormat.At(1).Unwrap(must(EncodeSnapshot(s.Snapshot())))
		if errors.Is(entryErr, versioned.ErrNewer) != errors.Is(snapshotErr, versioned.ErrNewer) {
			t.Errorf("the entry got %v, but the snapshot %v", entryErr, snapshotErr)
		}
		return errors.Join(entryErr, snapshotErr)
	}
	if err := readByFormat1(); err != nil {
		t.Errorf("before the raise: %v", err)
	}
	s.do(register(bookie("k1", 2)))
	s.do(raise(node.Format))
	if err := readByFormat1(); err == nil || !strings.Contains(err.Error(), "newer release") {
		t.Errorf("after the raise: %v", err)
	}
}

func TestRestrictClearsOnlyTheFieldsOfLaterFormats(t *testing.T) {
	update := func(format int32) *metaapi.Update {
		cluster := &metaapi.Cluster{ID: "c", Forgotten: []string{"k"}, Format: format}
		return &metaapi.Update{Version: 7, Changes: []*metaapi.Change{{Cluster: cluster}}}
	}
	for format, want := range map[int32]*metaapi.Update{1: update(0), 2: update(2)} {
		got := update(2)
		meta.Restrict(got, format)
		if !got.Equals(want) {
			t.Errorf("format %d: got %v", format, got)
		}
	}
}

func TestInFormat1AGroupBeginsAPartitionThatReturnsAtItsNextOffset(t *testing.T) {
	s := upgrading(t)
	s.topic = s.do(create("t", 1, 1))
	resizeTo := func(partitions int32) {
		layout := s.Topic(s.topic).Layout
		s.do(&metaapi.Command{Resize: &metaapi.Resize{Topic: s.topic, Layout: layout, Partitions: partitions}})
	}
	key := meta.PartitionKey{Topic: s.topic, Partition: 1}
	resizeTo(1)
	var claim *metaapi.Claim
	for id := range int32(2) {
		epoch := s.Partition(meta.PartitionKey{Topic: s.topic, Partition: id}).Epoch
		claim = &metaapi.Claim{Topic: s.topic, Partition: id, Epoch: epoch}
		s.do(&metaapi.Command{MakeCut: &metaapi.MakeCut{Claim: claim, Layout: s.Topic(s.topic).Layout}})
	}
	s.do(trim(claim, 5))
	group := s.do(&metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: "g"}})
	s.do(&metaapi.Command{Seek: &metaapi.Seek{Group: group, Topic: s.topic, Moves: []*metaapi.CursorMove{{}}}})
	resizeTo(2)
	equal(s, "the cursor", s.Cursor(group, key).Offset, 0)
}

func TestTheFirstClusterIDStays(t *testing.T) {
	s := newScript(t)
	s.idle(begin("another"))
	equal(s, "the id", s.Cluster().ID, "cluster")
}

func TestProducerLeasesNeverOverlap(t *testing.T) {
	s := newScript(t)
	equal(s, "the first lease", s.do(lease(10)), 1)
	equal(s, "its repeat", s.do(lease(10)), 11)
}

func TestMalformedCommandsAreRefused(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	topic := func(edit func(*metaapi.Topic)) command {
		c := create("u", 3, 1)
		edit(c.CreateTopic.Topic)
		return c
	}
	for words, c := range map[string]command{
		"empty":              {},
		"has no topic":       {CreateTopic: &metaapi.CreateTopic{}},
		"topic name":         create("a b", 1, 1),
		"partitions":         topic(func(t *metaapi.Topic) { t.Partitions = limits.Partitions + 1 }),
		"replicas":           create("u", 0, 1),
		"quorum":             topic(func(t *metaapi.Topic) { t.Quorum = 4 }),
		"largest message":    topic(func(t *metaapi.Topic) { t.MaxMessageBytes = limits.MessageBytes + limits.DeadLetterBytes + 1 }),
		"names no partition": assign(nil, "r1"),
		"offset limit":       {OpenLedger: &metaapi.OpenLedger{Claim: s.claim(), After: ledger}},
		"twice":              open(s.claim(), ledger, "k1", "k1"),
		"not a bookie":       addCopy(s.claim(), ledger, "r1"),
		"needs its extent":   {CloseLedger: &metaapi.CloseLedger{Claim: s.claim(), Ledger: ledger}},
		"cannot hold":        closeAt(s.claim(), ledger, -1),
		"past its limit":     closeAt(s.claim(), ledger, 1001),
		"no copy recorded":   closeAt(s.claim(), ledger, 1, "k4"),
		"cannot lease":       lease(0),
		"needs an id":        register(nil),
		"unknown role":       register(&metaapi.Node{ID: "x", Address: "x:1"}),
	} {
		s.refused(c, metaapi.Code_INVALID, words)
	}
}

// call encloses a command in a call that begins now.
func (s *script) call(id int64, subject string, c command) command {
	return meta.WrapInCall(&metaapi.Call{ID: id, Index: s.ChangeIndex(), Subject: subject}, c)
}

func TestACallIsAppliedOnce(t *testing.T) {
	s := newScript(t)
	first := s.call(1, "topic/u", create("u", 3, 1))
	id := s.twice(first)
	s.do(s.call(2, "topic/u", drop(id)))
	equal(s, "the late try's result", s.idle(first), id)
	equal(s, "the name in the receipt", s.Receipt(first.Call).Topic.Name, "u")

	// Callers choose their ids, so one may not be answered with another's result.
	s.do(s.call(1, "topic/v", create("v", 3, 1)))
}

func TestACallIsOvertakenOnlyByOneThatOverlapsIt(t *testing.T) {
	for subject, overtakes := range map[string]bool{
		"topic/t/settings": true, "topic/t": true, "topic/t/settings/more": true,
		"topic/t/partitions": false, "topic/t/set": false, "topic/tt": false, "queue/t": false,
	} {
		s := newScript(t)
		late := s.call(1, "topic/t/settings", alter(s.topic, 2))
		s.do(s.call(2, subject, nil))
		if overtakes {
			s.refused(late, metaapi.Code_CALL_OVERTAKEN, "topic/t/settings")
		} else {
			s.do(late)
			equal(s, "the replicas after a change of "+subject, s.Topic(s.topic).Replicas, 2)
		}
	}
}

func TestRivalsGetTheAnswersThatTheyWouldInTurn(t *testing.T) {
	s := newScript(t)
	rival := s.call(1, "topic/u", create("u", 3, 2))
	twin := s.call(2, "topic/t", alter(s.topic, 2))
	s.do(s.call(3, "topic/u", create("u", 3, 1)))
	s.do(s.call(4, "topic/t", alter(s.topic, 2)))

	outcome, _ := s.apply(rival)
	equal(s, "the rival's refusal", outcome.Refusal.Code, metaapi.Code_TOPIC_EXISTS)
	s.do(twin)
}

func TestARefusedCallStaysRefusedAndOvertakesNothing(t *testing.T) {
	s := newScript(t)
	earlier, tooMany := s.call(1, "topic/t", alter(s.topic, 2)), s.call(2, "topic/t", alter(s.topic, 5))
	outcome, _ := s.apply(tooMany)
	equal(s, "the refusal", outcome.Refusal.Code, metaapi.Code_NOT_ENOUGH_BOOKIES)
	s.do(register(bookie("k5", 1)))
	s.refused(tooMany, metaapi.Code_NOT_ENOUGH_BOOKIES, "has 4")
	s.do(earlier)
}

func TestACallIsTriedAgainAfterAStaleEpoch(t *testing.T) {
	s := newScript(t)
	try := s.call(1, "topic/t", move(s.claim(), "r2"))
	s.do(assign(s.claim(), "r1"))
	s.refused(try, metaapi.Code_STALE_EPOCH, "epoch")
	s.do(meta.WrapInCall(try.Call, move(s.claim(), "r2")))
}

func TestACallOlderThanTheReceiptsIsRefused(t *testing.T) {
	s := newScript(t)
	applied := s.call(1, "topic/t", alter(s.topic, 2))
	s.do(applied)
	s.do(alter(s.topic, 3))
	recent := s.call(2, "topic/t", alter(s.topic, 1))
	for i := range keptReceipts {
		s.machine.Apply([]command{s.call(3, strconv.Itoa(i), nil)})
	}
	s.machine.Restore(must(DecodeSnapshot(must(EncodeSnapshot(s.Snapshot())))))
	s.State = s.machine.State()

	equal(s, "the number of receipts", len(s.Receipts()), keptReceipts)
	s.refused(applied, metaapi.Code_CALL_FORGOTTEN, "too many changes ago")
	s.do(recent)
}

func TestACallFromBeforeARestoreIsNotAppliedAfterIt(t *testing.T) {
	s := newScript(t)
	kept := s.call(1, "topic/u", create("u", 3, 1))
	id := s.do(kept)
	early := s.call(2, "topic/t", alter(s.topic, 1))
	restored := Restored(s.State, "lineage")
	s.do(s.call(3, "topic/t", alter(s.topic, 3)))
	late := s.call(4, "topic/t", alter(s.topic, 2))

	s.machine.Restore(restored)
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	equal(s, "the result of a call in the backup", s.idle(kept), id)
	s.refused(early, metaapi.Code_CALL_OVERTAKEN, "topic/t")
	s.refused(late, metaapi.Code_CALL_OVERTAKEN, "topic/t")
	s.do(s.call(5, "topic/t", alter(s.topic, 2)))
}

func TestACallHidesNoCommandFromTheLeadersChecks(t *testing.T) {
	call := &metaapi.Call{ID: 1}
	if !IsReserved(meta.WrapInCall(call, forget("k1"))) || IsReserved(meta.WrapInCall(call, drop(1))) {
		t.Error("a call is not reserved as its command is")
	}
	if IsKnown(meta.WrapInCall(call, &metaapi.Command{})) || IsKnown(meta.WrapInCall(call, meta.WrapInCall(call, drop(1)))) {
		t.Error("a call may hold an unknown command, or another call")
	}
}
