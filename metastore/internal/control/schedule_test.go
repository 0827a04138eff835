package control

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
	"github.com/quire-mq/quire/metastore/internal/machine"
)

var schedules = flag.Int("schedules", 1000, "how many seeded schedules to run")

// A yard is a workshop whose bookies have disks, which do only what bookie.thrift
// promises. Every copy and tombstone may arrive again at any later time.
type yard struct {
	*workshop
	*rand.Rand
	seed  uint64
	ids   []string
	disks map[string]*yardDisk
	// echoes repeats an earlier message.
	echoes []func()
}

type yardDisk struct {
	stamps, graves map[int64]int64
	whole          map[int64]bool
}

func newYardDisk() *yardDisk {
	return &yardDisk{stamps: make(map[int64]int64), graves: make(map[int64]int64), whole: make(map[int64]bool)}
}

func newYard(t *testing.T, seed uint64) *yard {
	t.Helper()
	y := &yard{Rand: rand.New(rand.NewPCG(seed, 0)), seed: seed, ids: []string{"x1", "x2", "y1", "y2", "z1"}, disks: make(map[string]*yardDisk)}
	y.workshop = newWorkshop(t, 2, y.ids...)
	for _, id := range y.ids {
		y.disks[id] = newYardDisk()
	}
	y.outcome = y.copy
	return y
}

func (y *yard) up(id string) bool { return y.beating[id] != nil }

// revive starts a dead bookie again, on an empty disk if it had been drained.
func (y *yard) revive(i int) {
	if machine.Forgotten(y.state, y.ids[i]) {
		delete(y.disks, y.ids[i])
		y.ids[i] += "'"
		y.disks[y.ids[i]] = newYardDisk()
	}
	y.add(y.ids[i], diskBytes)
}

func (y *yard) copy(j *job) result {
	stamp, disk := machine.CopyOn(j.record, j.bookie).Stamp, y.disks[j.bookie]
	attempt := func() error {
		if !y.up(j.bookie) || stamp < disk.graves[j.ledger] {
			return errors.New("refused")
		}
		disk.stamps[j.ledger] = max(disk.stamps[j.ledger], stamp)
		if !disk.whole[j.ledger] && !slices.ContainsFunc(j.sources, func(n *metaapi.Node) bool { return y.up(n.ID) && y.disks[n.ID].whole[j.ledger] }) {
			return errors.New("no source")
		}
		disk.whole[j.ledger] = true
		return nil
	}
	y.echoes = append(y.echoes, func() { _ = attempt() })
	return result{err: attempt(), blameless: true}
}

func (y *yard) deliverTombstones(id string) {
	disk := y.disks[id]
	for _, t := range slices.SortedFunc(y.state.Tombstones(id), func(a, b *metaapi.Tombstone) int { return int(a.Ledger - b.Ledger) }) {
		bury := func() {
			if disk.stamps[t.Ledger] < t.Stamp {
				delete(disk.stamps, t.Ledger)
				delete(disk.whole, t.Ledger)
				disk.graves[t.Ledger] = max(disk.graves[t.Ledger], t.Stamp)
			}
		}
		bury()
		y.echoes = append(y.echoes, bury)
		y.apply(&metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: []*metaapi.Tombstone{t}}})
	}
}

// write closes a ledger on a write set that may be small, or have a short member.
func (y *yard) write() {
	topic := y.state.Topic(y.topic)
	var members []string
	for _, i := range y.Perm(len(y.ids)) {
		if id := y.ids[i]; y.up(id) && meta.TakesWrites(y.state.Node(id)) && len(members) < int(topic.Replicas) {
			members = append(members, id)
		}
	}
	if len(members) < int(topic.Quorum) {
		return
	}
	if len(members) > int(topic.Quorum) && y.IntN(2) == 0 {
		members[0] += "?"
	}
	ledger := y.ledger(members...)
	for _, member := range members {
		id, short := strings.CutSuffix(member, "?")
		y.disks[id].stamps[ledger], y.disks[id].whole[ledger] = ledger, !short
	}
}

func (y *yard) chain() []*metaapi.Ledger { return y.state.Chain(meta.PartitionKey{Topic: y.topic}) }

// try gives a command that the state machine is free to refuse.
func (y *yard) try(c *metaapi.Command) { y.machine.Apply([]*metaapi.Command{c}) }

func (y *yard) step() {
	i := y.IntN(len(y.ids))
	switch id, roll := y.ids[i], y.IntN(20); {
	case roll < 3:
		y.write()
	case roll < 5 && y.up(id):
		y.kill(id)
	case roll < 8 && !y.up(id):
		y.revive(i)
	case roll < 10:
		y.try(&metaapi.Command{Drain: &metaapi.Drain{Node: id, Cancel: roll == 9}})
	case roll < 11:
		y.try(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: y.topic, Replicas: new(1 + y.Int32N(3))}})
	case roll < 12 && len(y.chain()) > 2:
		y.apply(&metaapi.Command{Trim: &metaapi.Trim{Claim: y.claim(y.topic), Ledgers: []int64{y.chain()[0].ID}}})
	case roll < 13:
		y.backlog = newBacklog() // Another node leads.
	case roll < 16 && len(y.echoes) > 0:
		y.echoes[y.IntN(len(y.echoes))]()
	case y.up(id):
		y.deliverTombstones(id)
	}
	y.rounds(1 + y.IntN(3))
}

// rounds skips ahead between rounds, so that graces and retries pass quickly.
func (y *yard) rounds(n int) {
	for range n {
		y.live.looked = y.live.looked.Add(time.Second)
		y.now = y.now.Add(time.Second)
		y.run(tick)
		for _, l := range y.chain() {
			whole := 0
			for _, c := range l.Copies {
				if c.Whole && !y.disks[c.Bookie].whole[l.ID] {
					y.Fatalf("seed %d: ledger %d is recorded as whole on %s, which lacks it", y.seed, l.ID, c.Bookie)
				} else if c.Whole {
					whole++
				}
			}
			if whole == 0 {
				y.Fatalf("seed %d: the last copy of ledger %d was dropped", y.seed, l.ID)
			}
		}
	}
}

// misplaced describes a ledger that lacks its replicas, or a copy that nothing accounts for.
func (y *yard) misplaced() error {
	want := make(map[task]bool)
	for _, l := range y.chain() {
		for _, c := range l.Copies {
			want[task{l.ID, c.Bookie}] = c.Whole
		}
		if len(l.Copies) != int(y.state.Topic(y.topic).Replicas) {
			return fmt.Errorf("ledger %d has copies %v", l.ID, l.Copies)
		}
	}
	got := make(map[task]bool)
	for id, disk := range y.disks {
		for ledger := range disk.stamps {
			got[task{ledger, id}] = true
		}
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the disks hold %v, and the metadata has %v", got, want)
	}
	return nil
}

func TestNoScheduleDropsANeededCopyOrLeaksOne(t *testing.T) {
	for seed := range uint64(*schedules) {
		y := newYard(t, seed)
		for range 40 {
			y.step()
		}
		for i := range y.ids {
			if !y.up(y.ids[i]) {
				y.revive(i)
			}
			y.try(&metaapi.Command{Drain: &metaapi.Drain{Node: y.ids[i], Cancel: true}})
		}
		for round := 0; y.misplaced() != nil; round++ {
			if round == 200 {
				t.Fatalf("seed %d: long after the faults ended, %v", seed, y.misplaced())
			}
			y.rounds(1)
			for _, id := range y.ids {
				y.deliverTombstones(id)
			}
		}
	}
}
