package machine

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A groupScript adds a group whose members are a and b, of which a holds partition 0.
type groupScript struct {
	*script
	id int64
}

func newGroupScript(t *testing.T) groupScript {
	t.Helper()
	s := groupScript{script: newScript(t)}
	s.id = s.twice(&metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: "g"}})
	s.do(s.coordinate("r1"))
	s.twice(s.join("a", 1))
	s.twice(s.join("b", 1))
	s.do(s.plan("a"))
	return s
}

func (s groupScript) cursor() *metaapi.Cursor {
	return s.Cursor(s.id, meta.PartitionKey{Topic: s.topic})
}

func (s groupScript) coordinate(broker string) command {
	return &metaapi.Command{AssignGroup: &metaapi.AssignGroup{Group: s.id, Epoch: s.Group(s.id).Epoch, Coordinator: broker}}
}

func (s groupScript) join(member string, incarnation int64) command {
	return &metaapi.Command{Join: &metaapi.Join{Group: s.id, Member: &metaapi.GroupMember{ID: member, Incarnation: incarnation, Topics: []int64{s.topic}}}}
}

func (s groupScript) expire(member string) command {
	incarnation := meta.MemberOf(s.Group(s.id), member).Incarnation
	return &metaapi.Command{Leave: &metaapi.Leave{Group: s.id, Member: member, Incarnation: incarnation, Epoch: new(s.Group(s.id).Epoch)}}
}

func (s groupScript) plan(member string) command {
	g := s.Group(s.id)
	shares := []*metaapi.Share{{Topic: s.topic, Member: member}}
	return &metaapi.Command{Plan: &metaapi.Plan{Group: s.id, Epoch: g.Epoch, Generation: g.Generation, Shares: shares}}
}

// commit is under the grant that holds when it is made, not when it is applied.
func (s groupScript) commit(offset int64, release bool) command {
	return &metaapi.Command{Commit: &metaapi.Commit{Group: s.id, Topic: s.topic, Grant: s.cursor().Grant, Offset: offset, Release: release}}
}

func (s groupScript) seek(offset int64) command {
	moves := []*metaapi.CursorMove{{Offset: offset}}
	return &metaapi.Command{Seek: &metaapi.Seek{Group: s.id, Topic: s.topic, Moves: moves, After: s.Cluster().Sequence}}
}

func (s groupScript) want(holder string, offset int64) {
	s.Helper()
	equal(s.script, "the cursor", fmt.Sprint(s.cursor().Holder, "@", s.cursor().Offset), fmt.Sprint(holder, "@", offset))
}

func (s groupScript) stale(c command) {
	s.Helper()
	s.refused(c, metaapi.Code_STALE_GRANT, "no longer holds")
}

func TestLateCommitDoesNotTakeTheCursorBack(t *testing.T) {
	s := newGroupScript(t)
	timedOut := s.commit(5, false)
	s.twice(s.commit(9, false))
	s.idle(timedOut)
	s.want("a", 9)
}

func TestPartitionChangesHandsOnlyOnceReleased(t *testing.T) {
	s := newGroupScript(t)
	s.do(s.plan("b"))
	s.want("a", -1)
	s.do(s.commit(3, false))
	late := s.commit(8, false)
	s.twice(s.commit(4, true))
	s.want("b", 4)
	s.stale(late)
}

func TestExpiryEndsAMembersGrantsButOnlyByItsCoordinator(t *testing.T) {
	s := newGroupScript(t)
	s.do(s.plan("b"))
	deposed, late := s.expire("a"), s.commit(8, false)
	s.do(s.coordinate("r2"))
	s.refused(deposed, metaapi.Code_STALE_EPOCH, "another coordinator")
	s.want("a", -1)
	s.twice(s.expire("a"))
	s.want("b", -1)
	s.stale(late)
}

func TestRestartedMemberKeepsThePlanAndFencesItsFormerSelf(t *testing.T) {
	s := newGroupScript(t)
	late, expiry := s.commit(8, false), s.expire("a")
	s.twice(s.join("a", 2))
	s.want("a", -1)
	equal(s.script, "the plan being current", s.Group(s.id).Planned, s.Group(s.id).Generation)
	s.stale(late)
	s.idle(expiry)
}

func TestPlanThatHasBeenOvertakenIsRefused(t *testing.T) {
	s := newGroupScript(t)
	plan := s.plan("b")
	s.refused(s.plan("stranger"), metaapi.Code_INVALID, "not a member")
	s.do(s.expire("b"))
	s.refused(plan, metaapi.Code_STALE_EPOCH, "has changed")
}

func TestSeekEndsEarlierCommitsAndIsNotRepeated(t *testing.T) {
	s := newGroupScript(t)
	s.do(s.commit(9, false))
	late, seek := s.commit(10, false), s.seek(2)
	s.do(seek)
	s.stale(late)
	s.do(s.commit(3, false))
	s.idle(seek)
	s.want("a", 3)
}

func TestCursorsGoWithTheirTopicOrGroup(t *testing.T) {
	s := newGroupScript(t)
	late := s.commit(9, false)
	s.do(drop(s.topic))
	s.stale(late)
	equal(s.script, "the cursors left", len(s.Cursors(s.id)), 0)

	remove := &metaapi.Command{DeleteGroup: &metaapi.DeleteGroup{Group: s.id}}
	s.refused(remove, metaapi.Code_GROUP_IN_USE, "has members")
	s.do(s.expire("a"))
	s.do(s.expire("b"))
	s.twice(remove)
	equal(s.script, "the group", s.GroupNamed("g"), nil)
}

func (s *script) resize(partitions int32) command {
	return &metaapi.Command{Resize: &metaapi.Resize{Topic: s.topic, Layout: s.Topic(s.topic).Layout, Partitions: partitions}}
}

func (s *script) cut(partition int32) command {
	p := s.Partition(meta.PartitionKey{Topic: s.topic, Partition: partition})
	claim := &metaapi.Claim{Topic: s.topic, Partition: partition, Epoch: p.Epoch}
	return &metaapi.Command{MakeCut: &metaapi.MakeCut{Claim: claim, Layout: s.Topic(s.topic).Layout}}
}

func TestCutIsTheCloseOfTheOldLayoutAndResizesGoOneAtATime(t *testing.T) {
	s := newGroupScript(t)
	s.twice(s.resize(3))
	equal(s.script, "the added partition's cursor", s.Cursor(s.id, meta.PartitionKey{Topic: s.topic, Partition: 2}).Offset, 0)
	old := s.open()
	equal(s.script, "the layout of a ledger opened before the cut", s.Ledger(old).Layout, 1)
	s.refused(s.cut(0), metaapi.Code_INVALID, "old layout")
	s.do(closeAt(s.claim(), old, 10, "k1", "k2"))
	s.twice(s.cut(0))
	equal(s.script, "the cut", *s.partition().Cuts[0], metaapi.Cut{Layout: 2, Offset: 10})
	equal(s.script, "the layout of a ledger opened after it", s.Ledger(s.open()).Layout, 2)

	s.refused(s.resize(1), metaapi.Code_STALE_EPOCH, "partition 1")
	s.do(s.cut(1))
	s.do(s.resize(1))
	equal(s.script, "the width", s.Topic(s.topic).Width, 3)
	s.do(trim(s.claim(), 10, old))
	equal(s.script, "the cuts with something below them", len(s.partition().Cuts), 0)
}

func TestRestoreKeepsCursorsAndForgetsMembers(t *testing.T) {
	s := newGroupScript(t)
	s.do(s.commit(9, false))
	late := s.commit(10, false)
	s.machine.Restore(Restored(s.State, "lineage"))
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	s.want("", 9)
	s.stale(late)
	// The topic may have been resized after the backup, and this partition written to.
	s.do(s.resize(3))
	equal(s.script, "an added partition's first offset", s.Partition(meta.PartitionKey{Topic: s.topic, Partition: 2}).NextOffset, 1<<meta.EraShift)
}

func TestAJoinOrALeaveDoesNotRepeatTheOtherMembersToWatchers(t *testing.T) {
	s := newGroupScript(t)
	mirror := meta.NewState()
	mirror.Merge(s.Export())
	s.twice(s.join("c", 1))
	s.twice(s.expire("a"))
	update := s.machine.Since(mirror.Version())
	for _, c := range update.Changes {
		if c.Group != nil {
			t.Errorf("watchers are sent %v", c.Group)
		}
	}
	mirror.Merge(update)
	if g := mirror.Group(s.id); !g.Equals(s.Group(s.id)) || len(g.Members) != 2 || g.Members[1].ID != "c" {
		t.Errorf("a mirror has %v", g)
	}
}
