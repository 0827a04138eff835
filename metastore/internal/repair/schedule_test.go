package repair

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/machine"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

var schedules = flag.Int("schedules", 1000, "how many seeded schedules to run")

// A diskWorld is a plannerWorld whose bookies have disks, which do only what bookie.thrift promises. Every copy and
// tombstone may arrive again at any later time.
type diskWorld struct {
	*plannerWorld
	*rand.Rand
	seed  uint64
	ids   []string
	disks map[string]*fakeDisk
	// replays holds a function to deliver each earlier message again.
	replays []func()
}

type fakeDisk struct {
	stamps, tombstones map[int64]int64
	whole              map[int64]bool
}

func newFakeDisk() *fakeDisk {
	return &fakeDisk{stamps: make(map[int64]int64), tombstones: make(map[int64]int64), whole: make(map[int64]bool)}
}

func newDiskWorld(t *testing.T, seed uint64) *diskWorld {
	t.Helper()
	w := &diskWorld{Rand: rand.New(rand.NewPCG(seed, 0)), seed: seed, ids: []string{"x1", "x2", "y1", "y2", "z1"}, disks: make(map[string]*fakeDisk)}
	w.plannerWorld = newPlannerWorld(t, 2, w.ids...)
	for _, id := range w.ids {
		w.disks[id] = newFakeDisk()
	}
	w.outcome = w.copy
	return w
}

func (w *diskWorld) up(id string) bool { return w.Beating[id] != nil }

// restart starts a dead bookie again, on an empty disk if it had been drained.
func (w *diskWorld) restart(i int) {
	if machine.Forgotten(w.State, w.ids[i]) {
		delete(w.disks, w.ids[i])
		w.ids[i] += "'"
		w.disks[w.ids[i]] = newFakeDisk()
	}
	w.AddBookie(w.ids[i], simtest.DiskBytes)
}

func (w *diskWorld) copy(j *job) result {
	stamp, disk := meta.CopyOn(j.record, j.Bookie).Stamp, w.disks[j.Bookie]
	attempt := func() error {
		if !w.up(j.Bookie) || stamp < disk.tombstones[j.Ledger] {
			return errors.New("refused")
		}
		disk.stamps[j.Ledger] = max(disk.stamps[j.Ledger], stamp)
		if !disk.whole[j.Ledger] && !slices.ContainsFunc(j.sources, func(n *metaapi.Node) bool { return w.up(n.ID) && w.disks[n.ID].whole[j.Ledger] }) {
			return errors.New("no source")
		}
		disk.whole[j.Ledger] = true
		return nil
	}
	w.replays = append(w.replays, func() { _ = attempt() })
	return result{err: attempt(), sourceFault: true}
}

func (w *diskWorld) deliverTombstones(id string) {
	disk := w.disks[id]
	for _, t := range slices.SortedFunc(w.State.Tombstones(id), func(a, b *metaapi.Tombstone) int { return int(a.Ledger - b.Ledger) }) {
		deleteCopy := func() {
			if disk.stamps[t.Ledger] < t.Stamp {
				delete(disk.stamps, t.Ledger)
				delete(disk.whole, t.Ledger)
				disk.tombstones[t.Ledger] = max(disk.tombstones[t.Ledger], t.Stamp)
			}
		}
		deleteCopy()
		w.replays = append(w.replays, deleteCopy)
		w.Apply(&metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: []*metaapi.Tombstone{t}}})
	}
}

// write closes a ledger on a write set that may be small, or have a short member.
func (w *diskWorld) write() {
	topic := w.State.Topic(w.Topic)
	var members []string
	for _, i := range w.Perm(len(w.ids)) {
		if id := w.ids[i]; w.up(id) && meta.TakesWrites(w.State.Node(id)) && len(members) < int(topic.Replicas) {
			members = append(members, id)
		}
	}
	if len(members) < int(topic.Quorum) {
		return
	}
	if len(members) > int(topic.Quorum) && w.IntN(2) == 0 {
		members[0] += "?"
	}
	ledger := w.Ledger(members...)
	for _, member := range members {
		id, short := strings.CutSuffix(member, "?")
		w.disks[id].stamps[ledger], w.disks[id].whole[ledger] = ledger, !short
	}
}

func (w *diskWorld) chain() []*metaapi.Ledger {
	return w.State.Chain(meta.PartitionKey{Topic: w.Topic})
}

// try gives a command that the state machine is free to refuse.
func (w *diskWorld) try(c *metaapi.Command) { w.Machine.Apply([]*metaapi.Command{c}) }

func (w *diskWorld) step() {
	i := w.IntN(len(w.ids))
	switch id, roll := w.ids[i], w.IntN(20); {
	case roll < 3:
		w.write()
	case roll < 5 && w.up(id):
		w.Kill(id)
	case roll < 8 && !w.up(id):
		w.restart(i)
	case roll < 10:
		w.try(&metaapi.Command{Drain: &metaapi.Drain{Node: id, Cancel: roll == 9}})
	case roll < 11:
		w.try(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: w.Topic, Replicas: new(1 + w.Int32N(3))}})
	case roll < 12 && len(w.chain()) > 2:
		w.Apply(&metaapi.Command{Trim: &metaapi.Trim{Claim: w.Claim(), Ledgers: []int64{w.chain()[0].ID}}})
	case roll < 13:
		w.planner = newPlanner() // Another node leads.
	case roll < 16 && len(w.replays) > 0:
		w.replays[w.IntN(len(w.replays))]()
	case w.up(id):
		w.deliverTombstones(id)
	}
	w.rounds(1 + w.IntN(3))
}

// rounds skips ahead between rounds, so that graces and retries pass quickly.
func (w *diskWorld) rounds(n int) {
	for range n {
		for range time.Second / liveness.PauseLimit {
			w.Now = w.Now.Add(liveness.PauseLimit)
			w.Live.Tick(w.Now)
		}
		w.run(simtest.Tick)
		for _, l := range w.chain() {
			whole := 0
			for _, c := range l.Copies {
				if c.Whole && !w.disks[c.Bookie].whole[l.ID] {
					w.Fatalf("seed %d: ledger %d is recorded as whole on %s, which lacks it", w.seed, l.ID, c.Bookie)
				} else if c.Whole {
					whole++
				}
			}
			if whole == 0 {
				w.Fatalf("seed %d: the last copy of ledger %d was dropped", w.seed, l.ID)
			}
		}
	}
}

// misplaced describes a ledger that lacks its replicas, or a copy that nothing accounts for.
func (w *diskWorld) misplaced() error {
	want := make(map[Task]bool)
	for _, l := range w.chain() {
		for _, c := range l.Copies {
			want[Task{l.ID, c.Bookie}] = c.Whole
		}
		if len(l.Copies) != int(w.State.Topic(w.Topic).Replicas) {
			return fmt.Errorf("ledger %d has copies %v", l.ID, l.Copies)
		}
	}
	got := make(map[Task]bool)
	for id, disk := range w.disks {
		for ledger := range disk.stamps {
			got[Task{ledger, id}] = true
		}
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the disks hold %v, and the metadata has %v", got, want)
	}
	return nil
}

func TestNoScheduleDropsANeededCopyOrLeaksOne(t *testing.T) {
	for seed := range uint64(*schedules) {
		w := newDiskWorld(t, seed)
		for range 40 {
			w.step()
		}
		for i := range w.ids {
			if !w.up(w.ids[i]) {
				w.restart(i)
			}
			w.try(&metaapi.Command{Drain: &metaapi.Drain{Node: w.ids[i], Cancel: true}})
		}
		for round := 0; w.misplaced() != nil; round++ {
			if round == 200 {
				t.Fatalf("seed %d: long after the faults ended, %v", seed, w.misplaced())
			}
			w.rounds(1)
			for _, id := range w.ids {
				w.deliverTombstones(id)
			}
		}
	}
}
