package ledger

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/ledger/internal/quorum"
)

// closingSyncTime is how long a bookie has to sync a buffered ledger that is closing.
// If that is not enough, repair checks its copy.
const closingSyncTime = time.Second

// A Writer appends to an open ledger. One goroutine calls Append and Stop; the
// other methods are safe from any.
//
// It never retries. A member that fails, refuses or falls too far behind is
// dropped, and the remedy for that is a new ledger.
type Writer struct {
	client *Client
	ledger *metaapi.Ledger
	links  []*link
	notify func()

	mu     sync.Mutex
	length int64
	tally  *quorum.Tally
	fenced bool
	// changed is made when somebody waits, and closed at the next answer.
	changed chan struct{}
}

// Progress is how far a ledger has got. Lengths count entries.
type Progress struct {
	// Acked is the length that a quorum has confirmed.
	Acked int64
	// Longest is the length that at least one bookie has.
	Longest int64
	// Remaining is how many members are still written to.
	Remaining int
	// Fenced means that somebody else has taken the ledger over.
	Fenced bool
}

// Write returns the writer of a ledger that the caller has just opened. It calls
// notify, which must not block, whenever the progress may have changed.
func (c *Client) Write(ledger *metaapi.Ledger, notify func()) *Writer {
	w := &Writer{
		client: c,
		ledger: ledger,
		notify: notify,
		tally:  quorum.NewTally(len(ledger.WriteSet), int(ledger.Quorum)),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writers[w] = struct{}{}
	for _, member := range ledger.WriteSet {
		w.links = append(w.links, c.linkTo(*member))
	}
	return w
}

// Append sends the next entry to every remaining member, without waiting. The
// caller must not modify data afterwards. If the ledger is buffered, its bookies
// may put the sync off by up to leeway.
func (w *Writer) Append(data []byte, leeway time.Duration) {
	w.mu.Lock()
	entry := &bookieapi.Entry{Ledger: w.ledger.ID, ID: w.length, Data: data}
	if w.length++; w.ledger.Buffered {
		entry.SyncWithinMs = int32(leeway.Milliseconds())
	}
	var behind []int
	for i, link := range w.links {
		if !w.tally.Dropped(i) && !link.offer(parcel{entry, w, i}) {
			behind = append(behind, i)
		}
	}
	w.mu.Unlock()
	for _, i := range behind {
		w.drop(i, errBacklog)
	}
}

// Progress returns how far the ledger has got.
func (w *Writer) Progress() Progress {
	w.mu.Lock()
	defer w.mu.Unlock()
	return Progress{Acked: w.tally.Acked(), Longest: w.tally.Longest(), Remaining: w.tally.Remaining(), Fenced: w.fenced}
}

// Stop ends the writer's work: from now on Progress.Acked does not change.
// Entries already sent may still reach their bookies.
func (w *Writer) Stop() {
	w.mu.Lock()
	w.tally.Stop()
	w.mu.Unlock()
	w.client.mu.Lock()
	delete(w.client.writers, w)
	w.client.mu.Unlock()
}

// Settle waits until every member has confirmed a length or been dropped.
func (w *Writer) Settle(ctx context.Context, length int64) error {
	for {
		w.mu.Lock()
		if w.tally.Settled(length) {
			w.mu.Unlock()
			return nil
		}
		if w.changed == nil {
			w.changed = make(chan struct{})
		}
		changed := w.changed
		w.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Holders returns the bookies that have synced every entry that a stopped writer
// acknowledged. Those of a buffered ledger are first made to, by a fence.
func (w *Writer) Holders(ctx context.Context) (holders []string) {
	fences := newFanOut[string](ctx, closingSyncTime)
	defer fences.close()
	asked := 0
	w.mu.Lock()
	length := w.tally.Acked()
	for i, member := range w.ledger.WriteSet {
		switch {
		case !w.tally.Holds(i, length):
		case !w.ledger.Buffered:
			holders = append(holders, member.Bookie)
		case !w.tally.Dropped(i):
			asked++
			fences.start(func(ctx context.Context) string {
				if answer, err := w.client.fenceOne(ctx, w.ledger, *member); err != nil || answer.Length < length {
					return ""
				}
				return member.Bookie
			})
		}
	}
	w.mu.Unlock()
	for range asked {
		if bookie, _ := fences.next(nil); bookie != "" {
			holders = append(holders, bookie)
		}
	}
	return holders
}

func (w *Writer) confirm(member int, length int64) {
	w.update(func() { w.tally.Confirm(member, length) })
}

func (w *Writer) drop(member int, cause error) {
	fenced := refused(cause, bookieapi.Code_FENCED)
	// These refusals concern the ledger; the others count against the bookie.
	if !fenced && !refused(cause, bookieapi.Code_BELOW_FLOOR) && !refused(cause, bookieapi.Code_OUT_OF_ORDER) {
		w.client.suspect(*w.ledger.WriteSet[member])
	}
	w.update(func() {
		w.tally.Drop(member)
		w.fenced = w.fenced || fenced
	})
}

func (w *Writer) update(change func()) {
	w.mu.Lock()
	change()
	if w.changed != nil {
		close(w.changed)
		w.changed = nil
	}
	w.mu.Unlock()
	w.notify()
}
