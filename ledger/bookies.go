package ledger

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// suspicion is how long a bookie is avoided after it fails this broker. The
	// controller may never agree, if only the link between the two is at fault.
	suspicion = 5 * time.Second
	probeTime = time.Second
)

func (c *Client) suspect(member metaapi.Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failed[member] = time.Now()
}

// Suspects returns the bookies that have lately failed this broker, which a new
// write set should avoid.
func (c *Client) Suspects() []*metaapi.Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	limit := c.speedup.Shorten(suspicion)
	maps.DeleteFunc(c.failed, func(_ metaapi.Member, at time.Time) bool { return time.Since(at) > limit })
	var suspects []*metaapi.Member
	for member := range c.failed {
		suspects = append(suspects, &member)
	}
	return suspects
}

func among(members []*metaapi.Member, n *metaapi.Node) bool {
	return slices.ContainsFunc(members, func(m *metaapi.Member) bool { return m.Bookie == n.ID && m.Run == n.Run })
}

func (c *Client) bookies() (bookies []*metaapi.Node) {
	c.mirror.View(func(s *meta.State) { bookies = s.Nodes(metaapi.Role_BOOKIE) })
	return bookies
}

// Shortage says why no write set with this quorum can be had, or returns nil.
func (c *Client) Shortage(quorum int) error {
	writable, why := 0, ""
	for _, n := range c.bookies() {
		if meta.TakesWrites(n) {
			writable++
		} else if n.Live && n.ReadOnly != "" {
			why = meta.ReadOnlyCause(n)
		}
	}
	if writable >= quorum {
		return nil
	}
	return fmt.Errorf("the quorum needs %s, and the cluster has %d%s", meta.WritableBookies(quorum), writable, why)
}

// Improvable reports whether a new ledger would have a better write set than
// this one: a member has failed, restarted or stopped taking writes, or more
// of the replicas can now be had.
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
	fit, available := 0, 0
	for _, n := range w.client.bookies() {
		if meta.TakesWrites(n) && among(remaining, n) {
			fit++
		}
		if meta.TakesWrites(n) && !among(suspects, n) {
			available++
		}
	}
	return fit < len(w.ledger.WriteSet) || fit < min(replicas, available)
}

// Probe asks the bookies whether any ledger being written has been fenced, and
// tells its writer. An owner that neither writes nor hears from the metastore
// has no other way to learn that it has been deposed.
func (c *Client) Probe(ctx context.Context) {
	c.mu.Lock()
	writers := make(map[string]map[int64]*Writer)
	for w := range c.writers {
		for _, member := range w.ledger.WriteSet {
			if writers[member.Bookie] == nil {
				writers[member.Bookie] = make(map[int64]*Writer)
			}
			writers[member.Bookie][w.ledger.ID] = w
		}
	}
	c.mu.Unlock()

	probes := newFanOut[[]*Writer](ctx, probeTime)
	defer probes.close()
	for bookie, ledgers := range writers {
		probes.start(func(ctx context.Context) (fenced []*Writer) {
			// A bookie that does not answer has nothing to tell.
			ids, _ := call(c, bookie, func(api *bookieapi.BookieClient) ([]int64, error) {
				return api.Probe(ctx, bookie, slices.Collect(maps.Keys(ledgers)))
			})
			for _, id := range ids {
				fenced = append(fenced, ledgers[id])
			}
			return fenced
		})
	}
	for range writers {
		fenced, _ := probes.next(nil)
		for _, w := range fenced {
			w.update(func() { w.fenced = true })
		}
	}
}
