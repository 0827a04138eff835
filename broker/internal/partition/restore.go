package partition

// This file keeps a takeover safe after the metastore has been restored from a backup.
//
// A backup may show a ledger as open that was closed afterwards, short of an entry that had reached some bookie. The
// next ledger gave that entry's offset to another message, so recovery must not end the ledger at its longest copy.
// Each ledger's first entry therefore has an origin, which says where the ledger before it ended. A quorum has that
// entry before any reader sees a message that follows it.
//
// A backup may also have ledgers that were rewritten afterwards, and are gone. The owner finds the ledgers that
// replaced them by their seals, and adopts those.

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
)

// originFormat is the cluster format from which every broker can read an origin.
const originFormat = 2

// snapshotEntry wraps a snapshot, and adds the ledger's origin if this is its first entry.
func (a *appender) snapshotEntry(snapshot []byte) entry.Entry {
	if format := a.shared.Mirror.Format(); a.sentLength > 0 || format < originFormat {
		return entry.New(format, snapshot)
	}
	origin := entry.Origin{Topic: a.ledger.Topic, Partition: a.ledger.Partition}
	origin.Previous, origin.PreviousLength = a.log.lastLedger()
	return entry.NewFirst(origin, snapshot)
}

// lengthLimit returns the most entries that a recovering ledger may be closed with.
func (t *takeover) lengthLimit(ctx context.Context, l *metaapi.Ledger) (int64, error) {
	era := meta.Era(t.claim.Epoch)
	if meta.Era(l.ID) == era {
		return math.MaxInt64, nil
	}
	next, found, err := t.shared.origins.ofSuccessor(ctx, t.shared, era, l)
	switch {
	case err != nil || !found:
		return math.MaxInt64, err
	case next.Previous == l.ID:
		return next.PreviousLength, nil //mutant:restored-end
	case next.Previous > l.ID && t.shared.ledgerRecord(next.Previous) != nil:
		// The backup has a later ledger as closed. So the owner left l while it was open, which an owner does only
		// once every entry is acknowledged.
		return math.MaxInt64, nil
	}
	// Either l had no messages, or they have expired, or the ledger that knew its end is gone. Only its first entry is
	// kept, which is a snapshot.
	return 1, nil
}

// adoptRewritten puts in the chain the rewritten ledgers that a restore has left out, the latest first. It is done
// before the partition opens a ledger in the new era.
func (t *takeover) adoptRewritten(ctx context.Context, _ []*metaapi.Ledger) error {
	record, _, err := t.chain()
	era := meta.Era(t.claim.Epoch)
	if err != nil || meta.Era(max(record.LastLedger, record.Topic)) == era {
		return err
	}
	sealed, err := t.shared.origins.sealedOf(ctx, t.shared, era, t.key(), int(t.topic().Quorum))
	for _, seal := range sealed {
		if err == nil {
			err = t.propose(ctx, metaapi.Command{AdoptLedger: &metaapi.AdoptLedger{Claim: t.claim, Seal: seal}}) //mutant:adopt
		}
	}
	return err
}

// An originIndex holds the origins of the ledgers that are on bookies, and that the restored metadata does not have as
// closed. It is filled once for all of a broker's partitions, and only after a restore.
type originIndex struct {
	// mu is held while bookies are asked.
	mu  sync.Mutex
	era int64
	// scanned holds the bookies whose ledgers have all been looked at, and read the ledgers whose first entry was read.
	scanned map[string]bool
	read    map[int64]bool
	origins map[meta.PartitionKey]map[int64]entry.Origin
	// sealed holds the seals of those that are rewritten and complete, with the copies that have been found.
	sealed map[meta.PartitionKey]map[int64]*metaapi.Seal
}

// ofSuccessor returns the origin of the first ledger that was begun after l in its partition and era. A ledger of a
// later era does not count: it used none of l's offsets, and may come from a backup that did not know l. Nothing is
// found if a ledger of format 1, which has no origin, came between the two.
func (x *originIndex) ofSuccessor(
	ctx context.Context, s *shared, era int64, l *metaapi.Ledger,
) (next entry.Origin, found bool, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if err := x.prepare(ctx, s, era, int(l.Quorum)); err != nil {
		return next, false, err
	}
	first := int64(math.MaxInt64)
	for id, origin := range x.origins[meta.PartitionKey{Topic: l.Topic, Partition: l.Partition}] {
		if l.ID < id && id < first && meta.Era(id) == meta.Era(l.ID) {
			first, next, found = id, origin, true
		}
	}
	if next.Previous > l.ID && x.read[next.Previous] {
		return entry.Origin{}, false, nil
	}
	return next, found, nil
}

// sealedOf returns the seals of a partition's rewritten ledgers, the latest first.
func (x *originIndex) sealedOf(
	ctx context.Context, s *shared, era int64, key meta.PartitionKey, quorum int,
) (sealed []*metaapi.Seal, _ error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if err := x.prepare(ctx, s, era, quorum); err != nil {
		return nil, err
	}
	for _, id := range slices.Backward(slices.Sorted(maps.Keys(x.sealed[key]))) {
		sealed = append(sealed, x.sealed[key][id])
	}
	return sealed, nil
}

// prepare fills the index for an era, until it has every ledger that a quorum holds.
func (x *originIndex) prepare(ctx context.Context, s *shared, era int64, quorum int) error {
	if x.era != era {
		x.era = era
		x.scanned = make(map[string]bool)
		x.read = make(map[int64]bool)
		x.origins = make(map[meta.PartitionKey]map[int64]entry.Origin)
		x.sealed = make(map[meta.PartitionKey]map[int64]*metaapi.Seal)
	}
	if unscanned := x.fill(ctx, s, quorum); len(unscanned) >= quorum {
		return fmt.Errorf("waiting for bookie %s, which may hold ledgers that were opened after the backup",
			strings.Join(unscanned, " or "))
	}
	return nil
}

// fill scans bookies, and returns the addresses of those that remain. It tries each bookie once, and again only while
// those that remain are enough to be a quorum.
func (x *originIndex) fill(ctx context.Context, s *shared, quorum int) (unscanned []string) {
	var bookies []*metaapi.Node
	s.Mirror.View(func(state *meta.State) { bookies = state.Nodes(metaapi.Role_BOOKIE) })
	bookies = slices.DeleteFunc(bookies, func(n *metaapi.Node) bool { return x.scanned[n.ID] || n.Format < originFormat })
	try := len(x.scanned) == 0 || len(bookies) >= quorum
	for _, n := range bookies {
		if try && n.Live && x.scan(ctx, s, n.ID) == nil {
			x.scanned[n.ID] = true
		} else {
			unscanned = append(unscanned, n.Address)
		}
	}
	return unscanned
}

func (x *originIndex) scan(ctx context.Context, s *shared, bookie string) error {
	// FirstEntries calls back from several goroutines, while this one holds x.mu.
	var callbacks sync.Mutex
	wanted := func(id int64) bool {
		l := s.ledgerRecord(id)
		callbacks.Lock()
		defer callbacks.Unlock()
		return (l == nil || l.Extent == nil) && !x.read[id]
	}
	var rewritten []int64
	err := s.Ledgers.FirstEntries(ctx, bookie, x.era, wanted, func(id int64, data []byte) {
		header, err := entry.Entry(data).Decode()
		if err != nil {
			return
		}
		callbacks.Lock()
		defer callbacks.Unlock()
		if header.IsRewritten() {
			rewritten = append(rewritten, id)
			return
		}
		x.read[id] = true
		if origin, ok := entry.Entry(data).Origin(); ok {
			key := meta.PartitionKey{Topic: origin.Topic, Partition: origin.Partition}
			if x.origins[key] == nil {
				x.origins[key] = make(map[int64]entry.Origin)
			}
			x.origins[key][id] = origin
		}
	})
	for _, id := range rewritten {
		if err == nil {
			err = s.Ledgers.LastEntry(ctx, bookie, id, func(_ int64, data []byte) { x.addSeal(bookie, data) })
		}
	}
	return err
}

// addSeal notes a copy of a rewritten ledger, if its last entry shows it to be complete.
func (x *originIndex) addSeal(bookie string, last entry.Entry) {
	seal := new(metaapi.Seal)
	if h, err := last.Decode(); err != nil || h.Kind != entry.Seal || rpc.Unmarshal(last.Payload(), seal) != nil {
		return
	}
	l := seal.Ledger
	key := meta.PartitionKey{Topic: l.Topic, Partition: l.Partition}
	if x.sealed[key] == nil {
		x.sealed[key] = make(map[int64]*metaapi.Seal)
	}
	l.Copies = []*metaapi.Copy{{Bookie: bookie}}
	if known := x.sealed[key][l.ID]; known != nil {
		l.Copies = append(l.Copies, known.Ledger.Copies...)
	}
	x.sealed[key][l.ID] = seal
}
