package guarantees_test

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// The helpers in this file fill, inspect and damage the ledgers of partition 0, for the tests of several subjects.

// smallLedgers makes a load roll several times a second.
var smallLedgers = broker.Config{LedgerSize: 16 << 10}

// storeOnEveryReplica stores so many padded messages on every replica, and returns their values.
func (f fixture) storeOnEveryReplica(count int) (values []string) {
	f.t.Helper()
	f.AwaitHealthy()
	owner := f.owner()
	for i := range count {
		values = append(values, fmt.Sprint(i))
		f.wantOffset(<-f.submit(owner, brokerapi.Acks_ALL, batch(0, 0, padded(values[i]))), int64(i))
	}
	return values
}

// storeClosedLedgers is storeOnEveryReplica for small ledgers, and gives each message one of its own.
func (f fixture) storeClosedLedgers(count int) (values []string) {
	f.t.Helper()
	f.AwaitHealthy()
	for i := range count {
		values = append(values, fmt.Sprint(i))
		f.store(f.owner(), batch(0, 0, padded(values[i])))
		f.Until("its ledger is closed", func() bool { return len(f.closedLedgers()) > i })
	}
	f.awaitWhole(count, f.Bookies...)
	return values
}

// closedLedgers returns the closed ledgers that hold messages.
func (f fixture) closedLedgers() []*metaapi.Ledger {
	f.t.Helper()
	return slices.DeleteFunc(f.Chain(f.topic, 0), func(l *metaapi.Ledger) bool {
		return l.Extent == nil || l.Extent.EndOffset == l.Extent.FirstOffset
	})
}

// awaitWhole waits until the first so many messages are in closed ledgers that
// are recorded as whole on the given bookies, and those supply every entry.
func (f fixture) awaitWhole(messages int, bookies ...*node) {
	f.t.Helper()
	for _, b := range bookies {
		id := b.Record().ID
		f.Await(b.Name+" holds everything", func() error {
			var end int64
			for _, l := range f.closedLedgers() {
				if !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool { return c.Bookie == id && c.Whole }) {
					return fmt.Errorf("ledger %d has the copies %v", l.ID, l.Copies)
				}
				for entry := range l.Extent.Length {
					request := &bookieapi.ReadRequest{Bookie: id, Ledger: l.ID, First: entry, Limit: entry + 1}
					if _, err := b.BookieAPI().Read(f.t.Context(), request); err != nil {
						return err
					}
				}
				end = l.Extent.EndOffset
			}
			if end < int64(messages) {
				return fmt.Errorf("the closed ledgers end at offset %d", end)
			}
			return nil
		})
	}
}

func (f fixture) awaitCopies(count int) {
	f.t.Helper()
	f.Until(fmt.Sprint("every ledger has ", count, " copies"), func() bool {
		return !slices.ContainsFunc(f.closedLedgers(), func(l *metaapi.Ledger) bool { return len(l.Copies) != count || wholeCopies(l) != count })
	})
}

// wholeCopies counts the bookies recorded as holding all of a ledger.
func wholeCopies(l *metaapi.Ledger) (n int) {
	for _, c := range l.Copies {
		if c.Whole {
			n++
		}
	}
	return n
}

// awaitLength waits until bookies have synced so many entries of the last
// ledger, whose first is its snapshot.
func (f fixture) awaitLength(length int64, bookies ...*node) {
	f.t.Helper()
	chain := f.Chain(f.topic, 0)
	for _, b := range bookies {
		request := readRequest(b, chain[len(chain)-1].ID, length-1)
		f.Await(b.Name+" has the entry", func() error {
			_, err := b.BookieAPI().Read(f.t.Context(), request)
			return err
		})
	}
}

func readRequest(b *node, ledger, entry int64) *bookieapi.ReadRequest {
	return &bookieapi.ReadRequest{Bookie: b.Record().ID, Ledger: ledger, First: entry, Limit: entry + 1}
}

// cutReplies holds back what the bookies say to a broker. Like cutRequests, it first waits
// for the broker to have reached them, since no connection crosses a cut.
func (f fixture) cutReplies(broker *node, bookies ...*node) {
	f.t.Helper()
	f.awaitLength(1, bookies...)
	for _, b := range bookies {
		f.Net.Cut(b.Host, broker.Host)
	}
}

// cutRequests holds back what a broker says to the bookies.
func (f fixture) cutRequests(broker *node, bookies ...*node) {
	f.t.Helper()
	f.awaitLength(1, bookies...)
	for _, b := range bookies {
		f.Net.Cut(broker.Host, b.Host)
	}
}

// depose gives the partition to a broker at once, as the controller would after
// its owner's silence. It waits until that broker knows, and so forwards nothing to the old.
func (f fixture) depose(next *node) {
	f.t.Helper()
	id := next.Record().ID
	f.Await("the partition is reassigned", func() error {
		for p := range f.State().Partitions() {
			claim := &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch}
			if refusal := f.Propose(&metaapi.Command{Assign: &metaapi.Assign{Claim: claim, Owner: id}}).Refusal; refusal != nil {
				return refusal
			}
		}
		return nil
	})
	f.Until(next.Name+" knows that it is the owner", func() bool {
		return testkit.Must(next.BrokerAPI().Route(f.t.Context(), f.topic.Name, f.topic.ID))(f.t).Owners[0].Address == next.Addr()
	})
}

func (f fixture) segments(bookie *node) (paths []string) {
	f.t.Helper()
	for _, name := range testkit.Must(bookie.Disk.Mount().List(bookie.Dir))(f.t) {
		if strings.HasSuffix(name, ".segment") {
			paths = append(paths, bookie.Dir+"/"+name)
		}
	}
	if len(paths) == 0 {
		f.t.Fatal("the bookie has no segments")
	}
	return paths
}

// shortenSegments cuts each of a stopped bookie's segments down to a size.
func (f fixture) shortenSegments(bookie *node, size int64) {
	f.t.Helper()
	for _, path := range f.segments(bookie) {
		if err := bookie.Disk.Shorten(path, size); err != nil {
			f.t.Fatal(err)
		}
	}
}

// corrupt flips a bit in the middle of one of the messages that storeOnEveryReplica stored.
func (f fixture) corrupt(b *node, message int64) {
	f.t.Helper()
	if err := b.Disk.FlipBit(f.segments(b)[0], 8*(message*paddedSize+paddedSize/2)); err != nil {
		f.t.Fatal(err)
	}
}
