package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger/internal/quorum"
)

const (
	// A bookie is dropped if its unconfirmed bytes from this broker would pass maxUnconfirmedBytes, or if it takes over
	// confirmTimeout to answer a request. The broker's own limit on unacknowledged bytes is lower, so only a bookie
	// that lags behind its quorum reaches maxUnconfirmedBytes.
	maxUnconfirmedBytes = 56 << 20
	confirmTimeout      = 5 * time.Second
	// A request ends at requestBytes, so that the bookie can begin on it while the next one arrives.
	requestBytes = 1 << 20
	// entryOverhead is the memory that an entry is counted as taking beside its data.
	entryOverhead = 128
	// closeSyncTimeout is how long a bookie has to sync a buffered ledger that is closing. If it takes longer, repair
	// checks its copy.
	closeSyncTimeout = time.Second
	probeTimeout     = time.Second
)

var errTooSlow = errors.New("it has fallen too far behind")

// A Writer appends to an open ledger. One goroutine calls Append and Stop; the other methods are safe from any.
//
// A Writer never retries. It drops a member that fails, refuses or falls too far behind, and the caller replaces that
// member by rolling to a new ledger.
type Writer struct {
	client *Client
	ledger *metaapi.Ledger
	// links has one link for each member, in the order of the write set.
	links  []*link
	notify func()

	mu     sync.Mutex
	length int64
	tally  *quorum.Tally
	fenced bool
	// changed is made when AwaitMembers has to wait, and closed at the next answer from a bookie.
	changed chan struct{}
}

// NewWriter returns the writer of a ledger that the caller has just opened. The writer calls notify, which must not
// block, whenever its Progress may have changed.
func (c *Client) NewWriter(ledger *metaapi.Ledger, notify func()) *Writer {
	tally := quorum.NewTally(len(ledger.WriteSet), int(ledger.Quorum))
	w := &Writer{client: c, ledger: ledger, notify: notify, tally: tally}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writers[w] = struct{}{}
	for _, member := range ledger.WriteSet {
		// A bookie that has restarted gets a new link. Older writers keep the link to its earlier run.
		if l := c.links[member.Bookie]; l == nil || l.member != *member {
			c.links[member.Bookie] = &link{client: c, member: *member}
		}
		w.links = append(w.links, c.links[member.Bookie])
	}
	return w
}

// Append sends the next entry to every remaining member, without waiting. The caller must not modify data afterwards.
// If the ledger is buffered and syncWithin is not 0, a bookie confirms the entry first and syncs it within that time.
func (w *Writer) Append(data []byte, syncWithin time.Duration) {
	w.mu.Lock()
	entry := &bookieapi.Entry{Ledger: w.ledger.ID, ID: w.length, Data: data}
	w.length++
	if w.ledger.Buffered {
		entry.SyncWithinMs = int32(syncWithin.Milliseconds())
	}
	var tooSlow []int
	for i, link := range w.links {
		if w.tally.Dropped(i) {
			continue
		}
		if queued := link.enqueue(pendingEntry{entry, w, i}); !queued {
			tooSlow = append(tooSlow, i)
		}
	}
	w.mu.Unlock()
	for _, i := range tooSlow {
		w.drop(i, errTooSlow)
	}
}

// A link carries the appends of all this broker's ledgers to one run of one bookie. They share requests, so many quiet
// ledgers cost as little as one busy one.
type link struct {
	client *Client
	member metaapi.Member

	mu               sync.Mutex
	queue            []pendingEntry
	unconfirmedBytes int
	// flushing is true while a goroutine runs flush.
	flushing bool
}

// A pendingEntry is an entry on its way to one member of its write set.
type pendingEntry struct {
	entry  *bookieapi.Entry
	writer *Writer
	member int // The index in the write set.
}

func (p pendingEntry) size() int { return len(p.entry.Data) + entryOverhead }

// enqueue reports false if the bookie has too much to confirm already.
func (l *link) enqueue(p pendingEntry) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unconfirmedBytes+p.size() > maxUnconfirmedBytes {
		return false
	}
	l.unconfirmedBytes += p.size()
	l.queue = append(l.queue, p)
	if !l.flushing {
		l.flushing = true
		l.client.flushers.Go(l.flush)
	}
	return true
}

// flush sends the queue until it is empty.
func (l *link) flush() {
	for {
		l.mu.Lock()
		queue := l.queue
		l.queue = nil
		l.flushing = len(queue) > 0
		l.mu.Unlock()
		if len(queue) == 0 {
			return
		}
		for len(queue) > 0 {
			n, size := 0, 0
			for n < len(queue) && size < requestBytes {
				size += queue[n].size()
				n++
			}
			l.send(queue[:n], size)
			queue = queue[n:]
		}
	}
}

// send starts one request, and does not wait for its answer.
func (l *link) send(pending []pendingEntry, size int) {
	n := l.client.node(l.member.Bookie)
	if n == nil {
		l.complete(pending, size, nil, errForgotten)
		return
	}
	entries := make([]*bookieapi.Entry, len(pending))
	for i, p := range pending {
		entries[i] = p.entry
	}
	request := &bookieapi.AppendRequest{Bookie: l.member.Bookie, Run: l.member.Run, Entries: entries}
	conn := l.client.appendConns.Conn(n.Address)
	// The timeout closes the connection, because nothing else frees the requests that are queued on it.
	limit := l.client.speedup.ShortenInTests(confirmTimeout)
	timeout := time.AfterFunc(limit, func() { conn.Abort(fmt.Errorf("%s: %w", n.Address, errTooSlow)) })
	var result bookieapi.BookieAppendResult
	conn.Go("append", &bookieapi.BookieAppendArgs{Request: request}, &result, func(err error) {
		timeout.Stop()
		if err == nil && result.Error != nil {
			err = result.Error
		}
		l.complete(pending, size, result.Success, err)
	})
}

// complete gives the outcome of a request to the writer of each of its entries.
func (l *link) complete(pending []pendingEntry, size int, refusals []*bookieapi.Refusal, err error) {
	l.mu.Lock()
	l.unconfirmedBytes -= size
	l.mu.Unlock()
	refused := make(map[int]error, len(refusals))
	for _, r := range refusals {
		refused[int(r.Index)] = r.Error
	}
	for i, p := range pending {
		switch {
		case err != nil:
			p.writer.drop(p.member, err)
		case refused[i] != nil:
			p.writer.drop(p.member, refused[i])
		default:
			p.writer.confirm(p.member, p.entry.ID+1)
		}
	}
}

func (w *Writer) confirm(member int, length int64) {
	w.update(func() { w.tally.Confirm(member, length) })
}

func (w *Writer) drop(member int, cause error) {
	// These refusals are about the ledger: it is fenced, its id is too old for the bookie, or an entry was skipped. Any
	// other failure counts against the bookie.
	if !refusedWith(cause, bookieapi.Code_FENCED, bookieapi.Code_BELOW_FLOOR, bookieapi.Code_OUT_OF_ORDER) {
		w.client.suspect(*w.ledger.WriteSet[member])
	}
	w.update(func() {
		w.tally.Drop(member)
		w.fenced = w.fenced || refusedWith(cause, bookieapi.Code_FENCED)
	})
}

// update makes a change under the lock, and wakes whoever waits for one.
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

// Progress is how far a ledger has got. Lengths count entries.
type Progress struct {
	// Acked is the length that a quorum has confirmed, and Longest the length that at least one member has.
	Acked, Longest int64
	// Remaining is how many members have not been dropped.
	Remaining int
	// Fenced means that another owner has taken the ledger over.
	Fenced bool
}

// Progress returns how far the ledger has got.
func (w *Writer) Progress() Progress {
	w.mu.Lock()
	defer w.mu.Unlock()
	t := w.tally
	return Progress{Acked: t.Acked(), Longest: t.Longest(), Remaining: t.Remaining(), Fenced: w.fenced}
}

// AwaitMembers waits until every member has either confirmed a length or been dropped.
func (w *Writer) AwaitMembers(ctx context.Context, length int64) error {
	for {
		w.mu.Lock()
		if w.tally.AllRemainingHold(length) {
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

// Improvable reports whether a new ledger would have a better write set than this one: a member has failed, restarted
// or stopped taking writes, or the write set is smaller than replicas and more bookies are now available.
func (w *Writer) Improvable(replicas int) bool {
	var remaining []*metaapi.Member
	w.mu.Lock()
	for i, member := range w.ledger.WriteSet {
		if !w.tally.Dropped(i) {
			remaining = append(remaining, member)
		}
	}
	w.mu.Unlock()

	suspects := w.client.Suspects()
	healthy, available := 0, 0
	for _, n := range w.client.bookies() {
		if meta.TakesWrites(n) && containsRun(remaining, n) {
			healthy++
		}
		if meta.TakesWrites(n) && !containsRun(suspects, n) {
			available++
		}
	}
	return healthy < len(w.ledger.WriteSet) || healthy < min(replicas, available)
}

// Stop fixes Progress.Acked for good. Entries that have been sent may still reach their bookies.
func (w *Writer) Stop() {
	w.mu.Lock()
	w.tally.Stop()
	w.mu.Unlock()
	w.client.mu.Lock()
	delete(w.client.writers, w)
	w.client.mu.Unlock()
}

// Holders returns the bookies that have synced every entry that a stopped writer acknowledged. It fences the members
// of a buffered ledger first, which makes them sync.
func (w *Writer) Holders(ctx context.Context) (holders []string) {
	fences := newFanOut[*bookieapi.FenceAnswer](ctx, closeSyncTimeout)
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
			fences.start(member.Bookie, func(ctx context.Context) (*bookieapi.FenceAnswer, error) {
				return w.client.api(member.Bookie).Fence(ctx, fenceRequest(w.ledger, *member))
			})
		}
	}
	w.mu.Unlock()
	for range asked {
		if r, ok := fences.next(nil); ok && r.err == nil && r.value.Length >= length {
			holders = append(holders, r.bookie)
		}
	}
	return holders
}

// Probe asks the bookies whether any ledger being written has been fenced, and tells its writer. An owner that neither
// writes nor hears from the metastore has no other way to learn that it has been deposed.
func (c *Client) Probe(ctx context.Context) {
	byBookie := make(map[string]map[int64]*Writer)
	c.mu.Lock()
	for w := range c.writers {
		for _, member := range w.ledger.WriteSet {
			if byBookie[member.Bookie] == nil {
				byBookie[member.Bookie] = make(map[int64]*Writer)
			}
			byBookie[member.Bookie][w.ledger.ID] = w
		}
	}
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var probes sync.WaitGroup
	for bookie, writers := range byBookie {
		probes.Go(func() {
			// The error is dropped, since a bookie that does not answer is no evidence of a fence.
			fenced, _ := c.api(bookie).Probe(ctx, bookie, slices.Collect(maps.Keys(writers)))
			for _, id := range fenced {
				writers[id].update(func() { writers[id].fenced = true })
			}
		})
	}
	probes.Wait()
}

// UnconfirmedBytes returns the size of the entries that bookies have yet to confirm, counted once for each bookie.
func (c *Client) UnconfirmedBytes() (bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.links {
		l.mu.Lock()
		bytes += l.unconfirmedBytes
		l.mu.Unlock()
	}
	return bytes
}
