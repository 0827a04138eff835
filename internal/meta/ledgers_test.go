package meta

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
)

// fill sets every field, at any depth, so that a field that packing lacks cannot go unnoticed.
func fill(r *rand.Rand, v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(r, v.Elem())
	case reflect.Struct:
		for _, field := range v.Fields() {
			fill(r, field)
		}
	case reflect.Slice:
		length := r.IntN(4)
		v.Set(reflect.MakeSlice(v.Type(), length, length))
		for i := range length {
			fill(r, v.Index(i))
		}
	case reflect.String:
		v.SetString(fmt.Sprint("bookie", r.IntN(200)))
	case reflect.Bool:
		v.SetBool(r.IntN(2) == 0)
	default:
		v.SetInt(int64(r.Uint64()) >> r.IntN(64))
	}
}

func TestPackingKeepsEveryFieldOfALedger(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	var bookies bookieList
	for range 2000 {
		var l *metaapi.Ledger
		fill(r, reflect.ValueOf(&l).Elem())
		if r.IntN(4) == 0 {
			l.Extent = nil
		}
		if got := bookies.unpack(bookies.pack(l)); !got.Equals(l) {
			t.Fatalf("%v became %v", l, got)
		}
	}
}

func apply(s *State, changes ...*metaapi.Change) {
	s.Merge(&metaapi.Update{Version: s.Version() + 1, Changes: changes})
}

// randomLedgerChange keeps each ledger in one partition, and at offsets of its own, as the state machine does.
func randomLedgerChange(r *rand.Rand) *metaapi.Change {
	id := 1 + r.Int64N(12)
	switch r.IntN(6) {
	case 0:
		return &metaapi.Change{RemovedLedger: &id}
	case 1:
		p := &metaapi.Partition{Topic: 1, ID: r.Int32N(3), StartOffset: 5 * r.Int64N(4), NextOffset: 10 * r.Int64N(5)}
		p.Owner, p.NextOwner = fmt.Sprint("broker", r.IntN(2)), []string{"", "next"}[r.IntN(2)]
		return &metaapi.Change{Partition: p}
	}
	l := &metaapi.Ledger{ID: id, Topic: 1, Partition: int32(id % 3), State: metaapi.LedgerState(1 + min(r.IntN(8), 2))}
	for _, i := range r.Perm(4)[:r.IntN(4)] {
		l.WriteSet = append(l.WriteSet, &metaapi.Member{Bookie: fmt.Sprint("bookie", i), Run: r.Int64N(2)})
		l.Copies = append(l.Copies, &metaapi.Copy{Bookie: fmt.Sprint("bookie", i), Stamp: id + r.Int64N(2), Whole: r.IntN(2) == 0})
	}
	if l.State == metaapi.LedgerState_CLOSED {
		first := 10 * ((id - 1) / 3)
		l.Extent = &metaapi.Extent{Length: r.Int64N(3), Bytes: r.Int64N(100), FirstOffset: first, EndOffset: first + 5*min(r.Int64N(9), 2)}
		if r.IntN(10) == 0 {
			l.Lost = []*metaapi.Range{{Limit: 1}}
		}
	}
	return &metaapi.Change{Ledger: l}
}

// describePlacement puts into words what a Placement promises that its ledgers share.
func describePlacement(l *metaapi.Ledger, key PartitionKey) string {
	var parts []string
	for i, c := range l.Copies {
		parts = append(parts, fmt.Sprint(c.Bookie, c.Whole, c.Stamp == l.ID))
		if l.Extent == nil {
			parts = append(parts, fmt.Sprint(*l.WriteSet[i]))
		}
	}
	slices.Sort(parts)
	return fmt.Sprint(key, l.State, l.Extent != nil && HoldsNothing(l), parts)
}

func TestTotalsEqualWhatAPassOverTheRecordsFinds(t *testing.T) {
	gapless := 0
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 0))
		s := NewState()
		apply(s, &metaapi.Change{Cluster: &metaapi.Cluster{Format: 2}})
		for step := range 300 {
			apply(s, randomLedgerChange(r), randomLedgerChange(r))
			for l := range s.Snapshot().Ledgers() {
				// A close raises its partition's next offset.
				if p := s.Partition(PartitionKey{l.Topic, l.Partition}); p != nil && l.Extent != nil && p.NextOffset < l.Extent.EndOffset {
					raised := *p
					raised.NextOffset = l.Extent.EndOffset
					apply(s, &metaapi.Change{Partition: &raised})
				}
			}
			if r.IntN(30) == 0 {
				s = testkit.Must(DecodeBackup(testkit.Must(EncodeBackup(s.Snapshot()))(t)))(t)
			}
			equal := func(what string, got, want any) {
				t.Helper()
				if !reflect.DeepEqual(got, want) {
					t.Fatalf("seed %d, step %d: %s: got %v, want %v", seed, step, what, got, want)
				}
			}

			var want Totals
			var usage Usage
			chains, placed := make(map[PartitionKey][]*metaapi.Ledger), make(map[string]int32)
			for l := range s.Ledgers() {
				key := PartitionKey{l.Topic, l.Partition}
				chains[key] = append(chains[key], l)
				placed[describePlacement(l, key)]++
				want.Ledgers++
				if CopyOn(l, "bookie0") != nil {
					usage.Ledgers++
					if l.Extent != nil {
						usage.Bytes += l.Extent.Bytes
					}
				}
			}
			owned := 0
			for p := range s.Partitions() {
				chain := chains[KeyOf(p)]
				gaps := Gaps(p, chain)
				if len(gaps) == 0 && p.NextOffset > p.StartOffset {
					gapless++
				}
				equal("gaps", s.Gaps(KeyOf(p)), gaps)
				unclosed := slices.DeleteFunc(append([]*metaapi.Ledger{}, chain...), (*metaapi.Ledger).IsSetExtent)
				equal("unclosed ledgers", s.Unclosed(KeyOf(p)), unclosed)
				want.Partitions, want.Gaps = want.Partitions+1, want.Gaps+len(gaps)
				want.Moving += int(bit(p.NextOwner != ""))
				owned += int(bit(p.Owner == "broker0"))
			}
			equal("totals", s.Totals(), want)
			equal("usage", s.Usage("bookie0"), usage)
			equal("owned partitions", s.Owned("broker0"), owned)
			got := make(map[string]int32)
			for placement := range s.Placements() {
				for key, count := range maps.All(placement.Partitions) {
					got[describePlacement(placement.Example, key)] += count
				}
			}
			equal("placements", got, placed)
		}
	}
	if gapless < 100 {
		t.Errorf("only %d of the partitions with messages had no gap", gapless)
	}
}

// Every broker holds every ledger, which is affordable only while a ledger takes this little.
func TestLargeMetadataTakesFewBytesALedgerAndComesInSmallPages(t *testing.T) {
	const partitions, ledgers = 10_000, 100_000
	s := NewState()
	apply(s, &metaapi.Change{Cluster: &metaapi.Cluster{Format: 2}})
	for i := range int64(ledgers) {
		// These are full ledgers of 1 KiB messages, in a cluster that has issued a billion numbers.
		id, first := 1e9+i, 1e9+i/partitions*130_000
		l := &metaapi.Ledger{
			ID: id, Topic: 1e8, Partition: int32(i % partitions), State: metaapi.LedgerState_CLOSED, Quorum: 2, Layout: 1,
			OffsetLimit: first + 1<<32, Extent: &metaapi.Extent{
				Length: 9000, Bytes: 128 << 20, FirstOffset: first, EndOffset: first + 130_000,
				FirstTime: 1.8e12, LastTime: 1.8e12 + 3.6e6, MaxTimestamp: 1.8e12 + 3.6e6 - 5,
			},
		}
		for b := range int64(3) {
			bookie := fmt.Sprintf("%016x", (i+b)%30)
			l.WriteSet = append(l.WriteSet, &metaapi.Member{Bookie: bookie, Run: 20})
			l.Copies = append(l.Copies, &metaapi.Copy{Bookie: bookie, Stamp: id, Whole: true})
		}
		apply(s, &metaapi.Change{Ledger: l})
	}
	snapshot, want := s.Snapshot(), s.Export()
	for id := range int64(1000) {
		apply(s, &metaapi.Change{RemovedLedger: new(1e9 + 97*id)})
	}

	mirror, total := NewState(), 0
	for page := range snapshot.Pages() {
		size := len(testkit.Must(rpc.Marshal(page))(t))
		if total += size; size > 4<<20 {
			t.Errorf("a page has %d bytes", size)
		}
		mirror.Merge(page)
	}
	if total > 75*ledgers {
		t.Errorf("a ledger takes %d bytes", total/ledgers)
	}
	if !mirror.Export().Equals(want) {
		t.Error("the pages do not make the state as it was when the snapshot was taken")
	}
}
