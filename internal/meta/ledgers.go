package meta

import (
	"cmp"
	"encoding/binary"
	"iter"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// Ledger returns a ledger, or nil. Ledgers are stored packed, so each call makes a new record.
func (s *State) Ledger(id int64) *metaapi.Ledger { return s.bookies.unpack(s.ledgers.get(id)) }

// Ledgers yields every ledger, in order of id. That takes seconds in a large cluster, so prefer Placements.
func (r *records) Ledgers() iter.Seq[*metaapi.Ledger] {
	return func(yield func(*metaapi.Ledger) bool) {
		for packed := range r.ledgers.values() {
			if !yield(r.bookies.unpack(packed)) {
				return
			}
		}
	}
}

// A chain indexes one partition's ledgers.
type chain struct {
	// ids and unclosed are in the chain's order. The first of the ids are those of the rewritten ledgers.
	ids, unclosed []int64
	rewritten     int32
	// offsets counts those in the closed ledgers, and lossy counts the ledgers that have lost entries.
	offsets int64
	lossy   int32
	// gaps counts the partition's gaps, unless stale is set. The end of a merge recounts them.
	gaps  int32
	stale bool
}

// Chain returns a partition's ledgers, oldest first.
func (s *State) Chain(key PartitionKey) []*metaapi.Ledger { return s.ledgersOf(s.chains[key].ids) }

// LedgersOf returns a partition's chain, and then its output if it has one.
func (s *State) LedgersOf(key PartitionKey) []*metaapi.Ledger {
	if output := s.Output(key); output != nil {
		return append(s.Chain(key), output)
	}
	return s.Chain(key)
}

// Output returns the ledger that is being written to replace some of a partition's, or nil.
func (s *State) Output(key PartitionKey) *metaapi.Ledger {
	if l := s.Ledger(CleaningOf(s.Partition(key)).LastOutput); l != nil && isOutput(l) {
		return l
	}
	return nil
}

func isOutput(l *metaapi.Ledger) bool { return l.Rewritten && l.State != metaapi.LedgerState_CLOSED }

// ChainLength returns how many ledgers a partition has.
func (s *State) ChainLength(key PartitionKey) int { return len(s.chains[key].ids) }

// LedgerAt returns the ledger at an index of a partition's chain, which must be below its length.
func (s *State) LedgerAt(key PartitionKey, index int) *metaapi.Ledger {
	return s.Ledger(s.chains[key].ids[index])
}

// Unclosed returns a partition's open and recovering ledgers, oldest first.
func (s *State) Unclosed(key PartitionKey) []*metaapi.Ledger {
	return s.ledgersOf(s.chains[key].unclosed)
}

func (s *State) ledgersOf(ids []int64) []*metaapi.Ledger {
	ledgers := make([]*metaapi.Ledger, len(ids))
	for i, id := range ids {
		ledgers[i] = s.Ledger(id)
	}
	return ledgers
}

// ClosedPrefix yields the closed ledgers that begin a partition's chain, oldest first. It unpacks each only when it is
// asked for.
func (s *State) ClosedPrefix(key PartitionKey) iter.Seq[*metaapi.Ledger] {
	return func(yield func(*metaapi.Ledger) bool) {
		for _, id := range s.chains[key].ids {
			if l := s.Ledger(id); l.Extent == nil || !yield(l) {
				return
			}
		}
	}
}

// Gaps returns the gaps above a partition's start, in order, as far as its chain is closed.
func (s *State) Gaps(key PartitionKey) []Gap {
	p, c := s.Partition(key), s.chains[key]
	if p == nil {
		return nil
	}
	// Most partitions have no gap, and that shows without reading the whole chain: the closed ledgers hold as many
	// offsets above the start as there are.
	held := c.offsets
	for l := range s.ClosedPrefix(key) {
		if e := l.Extent; e.FirstOffset < p.StartOffset {
			held -= min(e.EndOffset, p.StartOffset) - e.FirstOffset
		} else if e.FirstOffset < e.EndOffset {
			break
		}
	}
	if c.lossy == 0 && held == p.NextOffset-p.StartOffset {
		return nil
	}
	return Gaps(p, s.Chain(key))
}

// editChain changes a partition's chain, and has its gaps counted again.
func (s *State) editChain(key PartitionKey, edit func(*chain)) {
	c := s.chains[key]
	edit(&c)
	if !c.stale {
		c.stale, s.staleChains = true, append(s.staleChains, key)
	}
	s.chains[key] = c
}

func (s *State) recountGaps() {
	for _, key := range s.staleChains {
		c, gaps := s.chains[key], len(s.Gaps(key))
		s.totals.Gaps += gaps - int(c.gaps)
		c.gaps, c.stale = int32(gaps), false
		if s.chains[key] = c; gaps == 0 && len(c.ids) == 0 {
			delete(s.chains, key)
		}
	}
	s.staleChains = nil
}

// putLedger takes a ledger in both of its forms, and keeps only the packed one.
func (s *State) putLedger(l *metaapi.Ledger, packed packedLedger) {
	s.indexLedger(s.bookies.unpack(s.ledgers.put(l.ID, packed)), l)
}

func (s *State) putPackedLedgers(page *metaapi.PackedLedgers) {
	s.bookies = slices.Clip(page.Bookies)
	var l metaapi.Ledger
	for _, packed := range page.Ledgers {
		s.bookies.unpackInto(&l, packed)
		// The copy lets the page be freed.
		s.putLedger(&l, append(packedLedger{}, packed...))
	}
}

func (s *State) removeLedger(id int64) { s.indexLedger(s.bookies.unpack(s.ledgers.remove(id)), nil) }

// indexLedger updates the indexes and totals for a ledger that has been added, replaced or removed.
func (s *State) indexLedger(old, current *metaapi.Ledger) {
	l := cmp.Or(current, old)
	if l == nil {
		return
	}
	s.editChain(PartitionKey{l.Topic, l.Partition}, func(c *chain) {
		if l.Rewritten {
			s.indexRewritten(c, old, current)
		} else {
			c.setOriginal(l.ID, current != nil)
			c.unclosed = setMember(c.unclosed, l.ID, current != nil && current.State != metaapi.LedgerState_CLOSED)
		}
		s.countLedger(c, current, 1)
		s.countLedger(c, old, -1)
	})
}

// setOriginal adds a ledger that is not rewritten to a chain, or removes it.
func (c *chain) setOriginal(id int64, member bool) {
	if c.rewritten == 0 {
		c.ids = setMember(c.ids, id, member)
		return
	}
	c.ids = append(c.ids[:c.rewritten], setMember(c.ids[c.rewritten:], id, member)...)
}

// indexRewritten puts a rewritten ledger in its chain once it is closed, and takes it out once it is removed.
func (s *State) indexRewritten(c *chain, old, current *metaapi.Ledger) {
	switch was, is := old != nil && !isOutput(old), current != nil && !isOutput(current); {
	case is && !was:
		i, _ := slices.BinarySearchFunc(c.ids[:c.rewritten], current.Extent.FirstOffset, func(id, offset int64) int {
			return cmp.Compare(s.Ledger(id).Extent.FirstOffset, offset)
		})
		c.ids, c.rewritten = slices.Insert(c.ids, i, current.ID), c.rewritten+1
	case was && !is:
		i := slices.Index(c.ids, old.ID)
		c.ids, c.rewritten = slices.Delete(c.ids, i, i+1), c.rewritten-1
	}
}

// setMember adds an id to some that are in order, or removes it.
func setMember(ids []int64, id int64, member bool) []int64 {
	switch i, found := slices.BinarySearch(ids, id); {
	case member && !found:
		return slices.Insert(ids, i, id)
	case !member && found && i == 0:
		return ids[1:]
	case !member && found:
		return slices.Delete(ids, i, i+1)
	}
	return ids
}

// countLedger adds a ledger, which may be nil, to the totals. With a sign of -1 it takes the ledger off.
func (s *State) countLedger(c *chain, l *metaapi.Ledger, sign int32) {
	if l == nil {
		return
	}
	var bytes int64
	if e := l.Extent; e != nil {
		bytes = e.Bytes
		c.offsets += int64(sign) * (e.EndOffset - e.FirstOffset)
	}
	if len(l.Lost) > 0 {
		c.lossy += sign
	}
	for _, held := range l.Copies {
		usage := s.usage[held.Bookie]
		s.usage[held.Bookie] = Usage{usage.Ledgers + int64(sign), usage.Bytes + int64(sign)*bytes}
	}

	key := s.appendPlacementKey(make([]byte, 0, 128), l)
	placement := s.placements[string(key)]
	if placement == nil {
		placement = &Placement{Example: s.bookies.unpack(s.bookies.pack(l)), Partitions: make(map[PartitionKey]int32)}
		s.placements[string(key)] = placement
	}
	addCount(placement.Partitions, PartitionKey{l.Topic, l.Partition}, sign)
	if len(placement.Partitions) == 0 {
		delete(s.placements, string(key))
	}
}

// addCount changes a count in a map that holds no zeros.
func addCount[K comparable](counts map[K]int32, key K, change int32) {
	if count := counts[key] + change; count != 0 {
		counts[key] = count
	} else {
		delete(counts, key)
	}
}

// Usage sums up the copies that are recorded on one bookie. Only closed ledgers have a size.
type Usage struct{ Ledgers, Bytes int64 }

// Usage returns what a bookie is recorded as holding.
func (s *State) Usage(bookie string) Usage { return s.usage[bookie] }

// A Placement stands for all the ledgers that are in the same state on the same bookies. Whether a ledger is safe
// depends on nothing else but its topic's replicas, so health and repair look at placements, of which there are few.
type Placement struct {
	// Example is a ledger that has, or once had, this placement. The others match it in their state, in whether they hold
	// nothing, in their write set while they are not closed, and in each copy's bookie, wholeness and being original.
	Example *metaapi.Ledger
	// Partitions counts the ledgers in each partition. It must not be kept or modified.
	Partitions map[PartitionKey]int32
}

// Placements yields the placements of all ledgers, in no order.
func (s *State) Placements() iter.Seq[*Placement] { return maps.Values(s.placements) }

// appendPlacementKey appends what the ledgers of one placement have in common.
func (s *State) appendPlacementKey(key []byte, l *metaapi.Ledger) []byte {
	key = append(key, byte(l.State), byte(bit(l.Extent != nil && HoldsNothing(l))), byte(len(l.Copies)))
	// Each list is sorted, since the order of bookies is random.
	numbers := make([]int64, 0, 16)
	for _, c := range l.Copies {
		numbers = append(numbers, s.bookies.indexOf(c.Bookie)<<2|bit(c.Whole)<<1|bit(c.Stamp == l.ID))
	}
	slices.Sort(numbers)
	if l.State != metaapi.LedgerState_CLOSED {
		for _, m := range l.WriteSet {
			numbers = append(numbers, m.Run<<24|s.bookies.indexOf(m.Bookie))
		}
		slices.Sort(numbers[len(l.Copies):])
	}
	for _, n := range numbers {
		key = binary.AppendVarint(key, n)
	}
	return key
}

// CopyOn returns a ledger's copy on a bookie, or nil.
func CopyOn(l *metaapi.Ledger, bookie string) *metaapi.Copy {
	for _, c := range l.Copies {
		if c.Bookie == bookie {
			return c
		}
	}
	return nil
}

// HoldsNothing reports whether a closed ledger is empty, or wholly lost.
func HoldsNothing(l *metaapi.Ledger) bool {
	return l.Extent.Length == 0 || len(l.Lost) == 1 && l.Lost[0].First == 0 && l.Lost[0].Limit == l.Extent.Length
}

// LedgersPlaced returns the ledgers that a test selects, in order of id. The test must depend only on a ledger's
// placement.
func (s *State) LedgersPlaced(selects func(*metaapi.Ledger) bool) (ledgers []*metaapi.Ledger) {
	partitions := make(map[PartitionKey]int32)
	for _, placement := range s.placements {
		if selects(placement.Example) {
			maps.Copy(partitions, placement.Partitions)
		}
	}
	unselected := func(l *metaapi.Ledger) bool { return !selects(l) }
	for key := range partitions {
		ledgers = append(ledgers, slices.DeleteFunc(s.LedgersOf(key), unselected)...)
	}
	slices.SortFunc(ledgers, func(a, b *metaapi.Ledger) int { return cmp.Compare(a.ID, b.ID) })
	return ledgers
}

type tombstoneKey struct {
	bookie string
	ledger int64
}

func (k tombstoneKey) compare(other tombstoneKey) int {
	return cmp.Or(cmp.Compare(k.bookie, other.bookie), cmp.Compare(k.ledger, other.ledger))
}

// Tombstone returns a bookie's tombstone for a ledger, or nil.
func (s *State) Tombstone(bookie string, ledger int64) *metaapi.Tombstone {
	return s.tombstones.get(tombstoneKey{bookie, ledger})
}

// Tombstones yields a bookie's tombstones, in order of ledger.
func (s *State) Tombstones(bookie string) iter.Seq[*metaapi.Tombstone] {
	return func(yield func(*metaapi.Tombstone) bool) {
		for t := range s.tombstones.valuesFrom(tombstoneKey{bookie: bookie}) {
			if t.Bookie != bookie || !yield(t) {
				return
			}
		}
	}
}

// TombstoneCount returns how many tombstones a bookie has.
func (s *State) TombstoneCount(bookie string) int { return int(s.tombstoneCounts[bookie]) }

func (s *State) putTombstone(t *metaapi.Tombstone) {
	if s.tombstones.put(tombstoneKey{t.Bookie, t.Ledger}, t) == nil {
		addCount(s.tombstoneCounts, t.Bookie, 1)
	}
}

func (s *State) removeTombstone(t *metaapi.Tombstone) {
	if s.tombstones.remove(tombstoneKey{t.Bookie, t.Ledger}) != nil {
		addCount(s.tombstoneCounts, t.Bookie, -1)
	}
}
