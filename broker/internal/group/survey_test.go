package group

import (
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A world has a topic that went from two partitions to one and back, and a group
// whose one member holds both.
type world struct {
	topic      metaapi.Topic
	partitions [2]metaapi.Partition
	group      metaapi.Group
	cursors    [2]metaapi.Cursor
}

func newWorld() *world {
	w := &world{
		topic: metaapi.Topic{ID: 1, Name: "t", Partitions: 2, Width: 2, Layout: 3},
		group: metaapi.Group{ID: 2, Name: "g", Members: []*metaapi.GroupMember{{ID: "m", Topics: []int64{1}, SessionMs: 10_000}}},
	}
	for i := range int32(2) {
		w.partitions[i] = metaapi.Partition{Topic: 1, ID: i, Layout: 3, NextOffset: 30}
		w.cursors[i] = metaapi.Cursor{Group: 2, Topic: 1, Partition: i, Planned: "m", Holder: "m", Grant: int64(10 + i)}
	}
	w.partitions[0].Cuts = []*metaapi.Cut{{Layout: 2, Offset: 10}, {Layout: 3, Offset: 20}}
	w.partitions[1].Cuts = []*metaapi.Cut{{Layout: 2, Offset: 5}}
	return w
}

func (w *world) survey() *Survey {
	s := meta.NewState()
	s.Merge(&metaapi.Update{Changes: []*metaapi.Change{
		{Topic: &w.topic}, {Partition: &w.partitions[0]}, {Partition: &w.partitions[1]},
		{Group: &w.group}, {Cursor: &w.cursors[0]}, {Cursor: &w.cursors[1]},
	}})
	return SurveyOf(s, &w.group)
}

func TestGroupPassesACutOnlyOnceEveryPartitionIsCommittedUpToIt(t *testing.T) {
	for _, c := range []struct {
		offsets [2]int64
		layout  int32
	}{
		{[2]int64{-1, -1}, 1}, {[2]int64{10, 4}, 1}, {[2]int64{9, 5}, 1}, {[2]int64{25, 4}, 1},
		{[2]int64{10, 5}, 2}, {[2]int64{19, 5}, 2}, {[2]int64{20, 5}, 3},
	} {
		w := newWorld()
		w.cursors[0].Offset, w.cursors[1].Offset = c.offsets[0], c.offsets[1]
		for _, g := range w.survey().assignments(nil, "")["m"].Grants {
			if g.Layout != c.layout {
				t.Errorf("at %v, partition %d may be read to layout %d, not %d", c.offsets, g.Partition, g.Layout, c.layout)
			}
		}
	}
}

func TestPartitionThatHasNotBeenCutHoldsTheGroupBack(t *testing.T) {
	w := newWorld()
	w.cursors[0].Offset, w.cursors[1].Offset, w.partitions[1].Layout = 30, 30, 2
	if layout := w.survey().Places[0].layout; layout != 2 {
		t.Fatalf("the group may read layout %d", layout)
	}
}

func TestGonePartitionLeavesThePlanOnceTheGroupHasSeenItsEnd(t *testing.T) {
	w := newWorld()
	w.topic.Partitions, w.partitions[1].StartOffset, w.partitions[1].Cuts = 1, 30, nil
	if request := w.survey().planRequest(); request != nil {
		t.Fatalf("before the group is told of the gap, the plan is to be %v", request)
	}
	w.cursors[1].Offset = 30
	if request := w.survey().planRequest(); request == nil || len(request.Shares) != 1 {
		t.Fatalf("afterwards, the plan is to be %v", request)
	}
}

func TestStandstillIsExplained(t *testing.T) {
	now := time.Now()
	for text, arrange := range map[string]func(*world, *Pulse){
		"no members":                          func(w *world, _ *Pulse) { w.group.Members = nil },
		"plan from the coordinator":           func(w *world, _ *Pulse) { w.cursors[0].Holder = "" },
		"m has been silent for 6s":            func(_ *world, p *Pulse) { p.At = now.Add(-6 * time.Second) },
		"hand the partition over":             func(w *world, _ *Pulse) { w.cursors[0].Planned = "other" },
		"m has paused it":                     func(_ *world, p *Pulse) { p.Paused = []int64{10} },
		"partition 1 must first be committed": func(w *world, _ *Pulse) { w.cursors[0].Offset = 10 },
		"m has committed nothing for 1m0s":    func(w *world, _ *Pulse) { w.cursors[0].Time = 0 },
		"":                                    func(*world, *Pulse) {},
	} {
		w, pulse := newWorld(), Pulse{At: now}
		w.cursors[0].Time = now.UnixMilli()
		arrange(w, &pulse)
		v := w.survey()
		if got := v.Explain(v.Places[0], now.Add(-time.Minute), map[string]Pulse{"m": pulse}, now); !strings.Contains(got, text) || text == "" && got != "" {
			t.Errorf("got %q, want %q", got, text)
		}
	}
}
