package partition

// A backup may show a ledger as open that was closed afterwards, short of a write that had reached
// some bookie. The next ledger gave that write's offset to another message, so a restore must not
// end the ledger at its longest copy. Each ledger's first entry therefore says where the one before
// it ended. A quorum has that entry before any reader sees a message that follows it.

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// originFormat is the cluster format from which every broker can read an origin.
const originFormat = 2

// snapshotEntry wraps a snapshot, with the ledger's origin if it is the first entry.
func (o *owner) snapshotEntry(l *openLedger, snapshot []byte) entry.Entry {
	var format int32
	if l.length == 0 {
		o.host.Mirror.View(func(s *meta.State) { format = s.Format() })
	}
	if format < originFormat {
		return entry.New(snapshot)
	}
	origin := entry.Origin{Topic: l.Topic, Partition: l.Partition}
	origin.Previous, origin.PreviousLength = o.log.lastLedger()
	return entry.NewFirst(origin, snapshot)
}

// lastLedger returns the id and the length of the last ledger that has messages, or zeros.
func (g *log) lastLedger() (id, length int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.spans) == 0 {
		return 0, 0
	}
	last := g.spans[len(g.spans)-1]
	return last.ledger, last.Length
}

// lengthLimit returns the most entries that a recovering ledger may be closed with.
func (o *owner) lengthLimit(ctx context.Context, l *metaapi.Ledger) (int64, error) {
	era := meta.Era(o.claim.Epoch)
	if meta.Era(l.ID) == era {
		return math.MaxInt64, nil
	}
	next, found, err := o.host.origins.following(ctx, o.host, era, l)
	if err != nil || !found {
		return math.MaxInt64, err
	}
	var between bool
	o.host.Mirror.View(func(s *meta.State) { between = next.Previous > l.ID && s.Ledger(next.Previous) != nil })
	switch {
	case next.Previous == l.ID:
		return next.PreviousLength, nil //mutant:restored-end
	case between:
		// The backup has a later ledger closed. This one was left only once all of it was acknowledged.
		return math.MaxInt64, nil
	}
	// It had no messages, or they have expired, or the ledger that knew its end is gone.
	// Only its first entry is kept, which is a snapshot.
	return 1, nil
}

// An originIndex holds the origins of the ledgers on the bookies that restored metadata does not
// have as closed. It is filled once for all of a broker's partitions, and only after a restore.
type originIndex struct {
	// mu is held while bookies are asked.
	mu  sync.Mutex
	era int64
	// heard holds the bookies that have been read to the end, and read the ledgers.
	heard   map[string]bool
	read    map[int64]bool
	origins map[meta.PartitionKey]map[int64]entry.Origin
}

// following returns the origin of the first ledger that was begun after l in its partition and era.
// One of a later era used none of l's offsets, and may come from a backup that did not know l.
// Nothing is found if a ledger of format 1 came between them, since that has no origin.
func (x *originIndex) following(
	ctx context.Context, h *Config, era int64, l *metaapi.Ledger,
) (next entry.Origin, found bool, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.era != era {
		x.era, x.heard, x.read = era, make(map[string]bool), make(map[int64]bool)
		x.origins = make(map[meta.PartitionKey]map[int64]entry.Origin)
	}
	if unheard := x.fill(ctx, h, int(l.Quorum)); len(unheard) >= int(l.Quorum) {
		return next, false, fmt.Errorf("waiting for bookie %s, which may hold ledgers that were opened after the backup",
			strings.Join(unheard, " or "))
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

// fill returns the addresses of the bookies that it has not heard. It asks each once, and
// again only while they are enough to be a quorum.
func (x *originIndex) fill(ctx context.Context, h *Config, quorum int) (unheard []string) {
	var bookies []*metaapi.Node
	h.Mirror.View(func(s *meta.State) { bookies = s.Nodes(metaapi.Role_BOOKIE) })
	bookies = slices.DeleteFunc(bookies, func(n *metaapi.Node) bool { return x.heard[n.ID] || n.Format < originFormat })
	ask := len(x.heard) == 0 || len(bookies) >= quorum
	for _, n := range bookies {
		if ask && n.Live && x.readBookie(ctx, h, n.ID) == nil {
			x.heard[n.ID] = true
		} else {
			unheard = append(unheard, n.Address)
		}
	}
	return unheard
}

func (x *originIndex) readBookie(ctx context.Context, h *Config, bookie string) error {
	var visiting sync.Mutex
	wanted := func(id int64) bool {
		var closed bool
		h.Mirror.View(func(s *meta.State) { closed = s.Ledger(id) != nil && s.Ledger(id).Extent != nil })
		visiting.Lock()
		defer visiting.Unlock()
		return !closed && !x.read[id]
	}
	return h.Ledgers.FirstEntries(ctx, bookie, x.era, wanted, func(id int64, data []byte) {
		if _, err := entry.Entry(data).Open(); err != nil {
			return
		}
		visiting.Lock()
		defer visiting.Unlock()
		x.read[id] = true
		origin, ok := entry.Entry(data).Origin()
		if !ok {
			return
		}
		key := meta.PartitionKey{Topic: origin.Topic, Partition: origin.Partition}
		if x.origins[key] == nil {
			x.origins[key] = make(map[int64]entry.Origin)
		}
		x.origins[key][id] = origin
	})
}
