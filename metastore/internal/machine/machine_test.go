package machine

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
)

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// randomCommand returns a command that the state is likely, but not sure, to accept.
func randomCommand(r *rand.Rand, s *meta.State) command {
	topics := s.Topics()
	if len(topics) == 0 {
		return create("t", 3, 1)
	}
	key := meta.PartitionKey{Topic: pick(r, topics...).ID, Partition: r.Int32N(2)}
	p := s.Partition(key)
	claim := &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch - pick[int64](r, 0, 0, 0, 0, 1)}
	ledger := p.LastLedger
	if chain := s.Chain(key); len(chain) > 0 {
		ledger = pick(r, chain...).ID
	}
	k, b := pick(r, "k1", "k2", "k3", "k4"), pick(r, "r1", "r2")
	tombstones := slices.SortedFunc(s.Tombstones(k), func(a, b *metaapi.Tombstone) int { return int(a.Ledger - b.Ledger) })
	digit := pick(r, "1", "2", "3", "4")
	var stamp int64
	var copies []*metaapi.Copy
	if l := s.Ledger(ledger); l != nil && meta.CopyOn(l, k) != nil {
		stamp, copies = meta.CopyOn(l, k).Stamp, l.Copies
	}
	return pick(r,
		pick(r, alter(p.Topic, 1+r.Int32N(3)), move(claim, b), drain(pick(r, b, k), r.IntN(3) > 0), endRebalance(b), forget("k4")),
		pick(r, beginCopy(ledger, k), confirm(ledger, k, stamp, r.Int64N(9)), dropCopy(ledger, k, stamp), damage(ledger, k),
			lose(ledger, r.Int64N(9), r.Int64N(20), copies), register(unsure(k, r.Int64N(9)))),
		pick(r, create(pick(r, "t", "u", "v"), 3, r.Int64N(2)), drop(p.Topic), lease(r.Int32N(5)),
			createToken(pick(r, "a", "b"), digit, "t"), revoke(digit), seedAdmin(digit)),
		pick(r, register(broker(b)), register(bookie(k, r.Int64N(9))), markDead(pick(r, b, k)), remove(b)),
		randomQueueCommand(r, s),
		randomQueueCommand(r, s),
		assign(claim, b),
		open(claim, p.LastLedger, "k1", "k2", k),
		addCopy(claim, ledger, k),
		closeAt(claim, ledger, r.Int64N(50), "k1", k),
		trim(claim, r.Int64N(50), ledger),
		removeTombstones(tombstones[:r.IntN(len(tombstones)+1)]...),
	)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A follower sees only encoded entries, and is now and then restored from a
// snapshot. A mirror sees only updates, at odd times.
func TestEveryCopyOfTheMetadataAgrees(t *testing.T) {
	for seed := range uint64(10) {
		r := rand.New(rand.NewPCG(seed, 0))
		leader, follower, mirror := newScript(t).machine, newScript(t).machine, meta.NewState()
		for step := range 300 {
			published := leader.State().Snapshot()
			encoded := must(EncodeSnapshot(published))
			if r.IntN(20) == 0 {
				follower.Restore(must(DecodeSnapshot(encoded)))
			}

			commands := make([]command, 1+r.IntN(3))
			for i := range commands {
				commands[i] = randomCommand(r, leader.State())
			}
			decoded := must(DecodeEntry(must(EncodeEntry(commands, node.Format))))
			if !slices.EqualFunc(commands, decoded, command.Equals) {
				t.Fatalf("seed %d, step %d: %v was decoded as %v", seed, step, commands, decoded)
			}
			outcomes := leader.Apply(commands)
			now := leader.State().Export()
			if !follower.Apply(decoded).Equals(outcomes) || !follower.State().Export().Equals(now) {
				t.Fatalf("seed %d, step %d: the follower differs after %v", seed, step, commands)
			}
			if !bytes.Equal(must(EncodeSnapshot(published)), encoded) {
				t.Fatalf("seed %d, step %d: %v modified a published record", seed, step, commands)
			}
			if r.IntN(5) == 0 {
				for update := range pick(r, leader, follower).Updates(mirror.Version()) {
					mirror.Merge(update)
				}
				if !mirror.Export().Equals(now) {
					t.Fatalf("seed %d, step %d: the mirror differs", seed, step)
				}
			}
		}
	}
}

func TestAnEntrysCommandsSeeEachOtherAndShareAVersion(t *testing.T) {
	s := newScript(t)
	before := s.Version()
	outcomes := s.machine.Apply([]command{lease(1), lease(0), lease(1)})
	equal(s, "the version", outcomes.Version, before+1)
	equal(s, "the last result", outcomes.Outcomes[2].Value, 2)
	equal(s, "the changes for watchers", len(s.machine.Since(before).Changes), 1)
}

func TestAWatcherTooFarBehindGetsAFullUpdate(t *testing.T) {
	s := newScript(t)
	start := s.Version()
	for name := range strings.SplitSeq("abcdefg", "") {
		big := create(name, 1, 1)
		big.CreateTopic.Topic.Partitions = limits.Partitions
		s.machine.Apply([]command{big})
	}
	for version, full := range map[int64]bool{0: true, start: true, start + 1: false, s.Version(): false, s.Version() + 1: true} {
		equal(s, "the update being full", slices.Collect(s.machine.Updates(version))[0].Full, full)
	}
}

func TestWhatANewerReleaseWroteIsRefused(t *testing.T) {
	// A list whose one element has only an empty struct, as its field 99.
	unknown := func(field byte) []byte { return []byte{15, 0, field, 12, 0, 0, 0, 1, 12, 0, 99, 0, 0, 0} }
	newer := func(f versioned.Format) []byte {
		f.Version++
		return f.Wrap([]byte{0})
	}
	for _, data := range [][]byte{newer(entryFormat), entryFormat.Wrap(unknown(1))} {
		if _, err := DecodeEntry(data); !errors.Is(err, versioned.ErrNewer) {
			t.Errorf("entry %x: got %v", data, err)
		}
	}
	for _, data := range [][]byte{newer(snapshotFormat), snapshotFormat.Wrap(unknown(3))} {
		if _, err := DecodeSnapshot(data); !errors.Is(err, versioned.ErrNewer) {
			t.Errorf("snapshot %x: got %v", data, err)
		}
	}
}

func FuzzNoEntryPanics(f *testing.F) {
	claim := &metaapi.Claim{Topic: 1, Epoch: 2}
	f.Add(must(entryFormat.Unwrap(must(EncodeEntry([]command{
		open(claim, 0, "k1", "k2"), addCopy(claim, 3, "k3"), closeAt(claim, 3, 5, "k1"), trim(claim, 5, 3),
		removeTombstones(&metaapi.Tombstone{Bookie: "k1", Ledger: 3, Stamp: 5}), assign(claim, "r2"), markDead("r2"), remove("r2"),
		alter(1, 2), move(claim, "r1"), drain("k4", false), forget("k9"), endRebalance("r1"), beginCopy(3, "k4"),
		confirm(3, "k4", 5, 1), dropCopy(3, "k1", 3), damage(3, "k1"), lose(3, 0, 1, nil),
		createQueue("q", 1, "dead", 1), advance(&metaapi.Claim{Topic: 1}, 9, 1, 0, acked(0, 1)), redrive(9, 1), dropQueue(9),
		register(bookie("k5", 1)), create("u", 1, 1), drop(1), lease(1), createToken("a", "1", "t"), revoke("1"), seedAdmin("2"),
	}, node.Format)))))
	f.Fuzz(func(t *testing.T, payload []byte) {
		if commands, err := DecodeEntry(entryFormat.Wrap(payload)); err == nil {
			newScript(t).machine.Apply(commands)
		}
	})
}

func FuzzNoSnapshotPanics(f *testing.F) {
	m := New()
	m.Apply([]command{register(bookie("k1", 1)), create("t", 1, 1), open(&metaapi.Claim{Topic: 1}, 0, "k1")})
	f.Add(must(snapshotFormat.Unwrap(must(EncodeSnapshot(m.State().Snapshot())))))
	f.Fuzz(func(_ *testing.T, payload []byte) {
		if snapshot, err := DecodeSnapshot(snapshotFormat.Wrap(payload)); err == nil {
			New().Restore(snapshot)
		}
	})
}
