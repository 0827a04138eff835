package journal

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// Whatever the mix of appends, damage, repairs, deletes, compaction, erasure and restarts, the journal
// finds the newest record of each entry and frees no segment that has one.
func TestJournalFollowsItsModel(t *testing.T) {
	type copyOf struct {
		length, run int64
		fenced      bool
		damaged     map[int64]bool
	}
	for seed := range uint64(30) {
		bubble(t, func(r *fixture) {
			r.t.Logf("seed %d", seed)
			random := rand.New(rand.NewPCG(seed, 2))
			var ids [4]int64
			var sequence int64
			next := func() int64 { sequence++; return sequence }
			model := make(map[int64]*copyOf)
			for range 80 {
				slot := &ids[random.IntN(len(ids))]
				if *slot == 0 {
					*slot = next()
					model[*slot] = &copyOf{length: 1, run: r.run, damaged: make(map[int64]bool)}
					r.fill(*slot, 0, 1)
				}
				id, c, more := *slot, model[*slot], random.Int64N(25)
				switch choice := random.IntN(12); {
				case choice < 4 && !c.fenced && c.run == r.run:
					r.must(r.tryAppend(entries(id, c.length, c.length+more)...))
					c.length += more
				case choice < 6:
					length := random.Int64N(c.length+1) + more
					r.must(r.tryCopy(id, next(), length))
					maps.DeleteFunc(c.damaged, func(entry int64, _ bool) bool { return entry < length })
					c.length, c.fenced = max(c.length, length), true
				case choice < 9 && c.length > 0:
					if entry := random.Int64N(c.length); !c.damaged[entry] {
						idle()
						r.flipBit(id, entry, inData)
						r.wantErr(r.readErr(id, entry), ErrDamaged)
						c.damaged[entry] = true
					}
				case choice < 11:
					r.delete(id, next())
					*c = copyOf{fenced: true, damaged: make(map[int64]bool)}
					if choice == 10 {
						*slot = 0
						elapse(firstEraseDelay)
					}
				default:
					idle()
					r.cutPower()
					r.start()
				}
			}
			idle()
			r.scrub()
			reported := r.Damage.Next(len(model))
			for id, c := range model {
				if slices.Contains(reported, id) != (len(c.damaged) > 0) {
					r.t.Errorf("reports %v, and ledger %d has damage at %v", reported, id, c.damaged)
				}
				for first, entry := int64(0), int64(0); entry <= c.length; entry++ {
					if c.damaged[entry] {
						r.wantErr(r.readErr(id, entry), ErrDamaged)
					} else if entry < c.length {
						continue
					}
					r.wantEntries(id, first, entry)
					first = entry + 1
				}
				r.wantErr(r.readErr(id, c.length), ErrNoEntry)
			}
		})
	}
}
