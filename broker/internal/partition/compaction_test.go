package partition

import (
	"hash/maphash"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
)

// A pass may be cut short after any group. The ledgers that it has rewritten must then be the start of the chain.
func TestAPassRewritesTheOldestLedgersFirst(t *testing.T) {
	c := &cleaner{Partition: &Partition{shared: &shared{Config: &Config{LedgerSize: 200}}}}
	p := &pass{cleanableChain: &cleanableChain{topic: &metaapi.Topic{}}, to: 50}
	for id := range int64(6) {
		extent := &metaapi.Extent{FirstOffset: 10 * id, EndOffset: 10 * (id + 1), Bytes: 100}
		p.ledgers = append(p.ledgers, &metaapi.Ledger{ID: id, Extent: extent})
	}
	var got [][]int64
	for _, group := range c.groupInputs(p) {
		var ids []int64
		for _, l := range group {
			ids = append(ids, l.ID)
		}
		got = append(got, ids)
	}
	if want := [][]int64{{0}, {1, 2}, {3, 4}}; !slices.EqualFunc(got, want, slices.Equal) {
		t.Errorf("the groups are %v, not %v", got, want)
	}
}

func TestAReplacedTombstoneStaysUntilTheOlderLedgersAreRewritten(t *testing.T) {
	key := []byte("k")
	p := &pass{from: 10, to: 20, base: 10, seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}}
	p.latest = map[keyDigest]uint32{p.digest(key): 5}
	value, tombstone := &record.Record{Offset: 11, Key: key, Value: key}, &record.Record{Offset: 12, Key: key}
	if keep := p.keepsAtFirst(20); keep(value) || !keep(tombstone) {
		t.Errorf("at first the value is kept: %t, and the tombstone: %t", keep(value), keep(tombstone))
	}
	if p.keepsBelow(20)(tombstone) {
		t.Error("the tombstone is kept in the end")
	}
}
