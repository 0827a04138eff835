package group

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A fixture has a topic that went from two partitions to one and back, and a group
// whose one member holds both.
type fixture struct {
	topic      metaapi.Topic
	partitions [2]metaapi.Partition
	group      metaapi.Group
	cursors    [2]metaapi.Cursor
}

func newFixture() *fixture {
	f := &fixture{
		topic: metaapi.Topic{ID: 1, Name: "t", Partitions: 2, Width: 2, Layout: 3},
		group: metaapi.Group{ID: 2, Name: "g", Members: []*metaapi.GroupMember{{ID: "m", Topics: []int64{1}, SessionMs: 10_000}}},
	}
	for i := range int32(2) {
		f.partitions[i] = metaapi.Partition{Topic: 1, ID: i, Layout: 3, NextOffset: 30}
		f.cursors[i] = metaapi.Cursor{Group: 2, Topic: 1, Partition: i, PlannedMember: "m", Holder: "m", Grant: int64(10 + i)}
	}
	f.partitions[0].Cuts = []*metaapi.Cut{{Layout: 2, Offset: 10}, {Layout: 3, Offset: 20}}
	f.partitions[1].Cuts = []*metaapi.Cut{{Layout: 2, Offset: 5}}
	return f
}

func (f *fixture) snapshot() *Snapshot { return newSnapshot(f.state(), &f.group) }

func (f *fixture) state() *meta.State {
	s := meta.NewState()
	s.Merge(&metaapi.Update{Changes: []*metaapi.Change{
		{Topic: &f.topic}, {Partition: &f.partitions[0]}, {Partition: &f.partitions[1]},
		{Group: &f.group}, {Cursor: &f.cursors[0]}, {Cursor: &f.cursors[1]},
	}})
	return s
}

func TestGroupPassesACutOnlyOnceEveryPartitionIsCommittedUpToIt(t *testing.T) {
	for _, c := range []struct {
		offsets [2]int64
		layout  int32
	}{
		{[2]int64{-1, -1}, 1}, {[2]int64{10, 4}, 1}, {[2]int64{9, 5}, 1}, {[2]int64{25, 4}, 1},
		{[2]int64{10, 5}, 2}, {[2]int64{19, 5}, 2}, {[2]int64{20, 5}, 3},
	} {
		f := newFixture()
		f.cursors[0].Offset, f.cursors[1].Offset = c.offsets[0], c.offsets[1]
		for _, g := range f.snapshot().assignments(nil, "")["m"].Grants {
			if g.Layout != c.layout {
				t.Errorf("at %v, partition %d may be read to layout %d, not %d", c.offsets, g.Partition, g.Layout, c.layout)
			}
		}
	}
}

func TestPartitionThatHasNotBeenCutHoldsTheGroupBack(t *testing.T) {
	f := newFixture()
	f.cursors[0].Offset, f.cursors[1].Offset, f.partitions[1].Layout = 30, 30, 2
	if layout := f.snapshot().Partitions[0].layout; layout != 2 {
		t.Fatalf("the group may read layout %d", layout)
	}
}

func TestGonePartitionLeavesThePlanOnceTheGroupHasSeenItsEnd(t *testing.T) {
	f := newFixture()
	f.topic.Partitions, f.partitions[1].StartOffset, f.partitions[1].Cuts = 1, 30, nil
	if request := f.snapshot().planRequest(); request != nil {
		t.Fatalf("before the group is told of the gap, the plan is to be %v", request)
	}
	f.cursors[1].Offset = 30
	if request := f.snapshot().planRequest(); request == nil || len(request.Shares) != 1 {
		t.Fatalf("afterwards, the plan is to be %v", request)
	}
}

func TestACommitOutdatesASnapshotOnlyIfItChangesWhatMembersAreTold(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*fixture)
		want   bool
	}{
		"a commit":            {func(f *fixture) { f.cursors[0].Offset = 9 }, false},
		"a new ledger":        {func(f *fixture) { f.partitions[0].NextOffset++ }, false},
		"a commit to the cut": {func(f *fixture) { f.cursors[0].Offset = 10 }, true},
		"a trim of the cut":   {func(f *fixture) { f.partitions[0].Cuts = nil }, true},
		"a new grant":         {func(f *fixture) { f.cursors[0].Grant++ }, true},
		"a new plan":          {func(f *fixture) { f.cursors[0].PlannedMember = "n" }, true},
	} {
		later := newFixture()
		c.change(later)
		if got := newFixture().snapshot().outdatedAt(later.state(), meta.PartitionKey{Topic: 1}); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
