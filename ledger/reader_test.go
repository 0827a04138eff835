package ledger_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// others returns the bookies but one.
func (c *cluster) others(i int) []*testBookie { return slices.Concat(c.bookies[:i], c.bookies[i+1:]) }

func TestAReadFallsBackToWhicheverCopyCanBeReached(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a", "b")
	for i := range c.bookies {
		c.newClient().inject(cut, c.others(i)...).wantEntries("a", "b")
	}
}

func TestAReadDoesNotWaitForACopyThatHangs(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a")
	for i := range c.bookies {
		// A connection is given up after 3 s of silence, so only a read that asks a second copy sooner succeeds.
		cl := c.newClient().inject(mute, c.others(i)...)
		ctx, cancel := context.WithTimeout(c.ctx, 2500*time.Millisecond)
		entries, err := cl.Read(ctx, c.ledger.ID, 0, 1, 0)
		cancel()
		if err != nil || string(entries[0]) != "a" {
			t.Fatalf("with only copy %d answering, read %q, %v", i, entries, err)
		}
	}
}

func TestAReadFallsBackFromACopyThatIsShort(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter().appendToAll("a")
	// A new client prefers the copy that the ledger's id picks.
	first := c.ledger.Copies[c.ledger.ID%3].Bookie
	w.inject(cut, c.bookies[slices.IndexFunc(c.bookies, func(b *testBookie) bool { return b.id == first })])
	w.append("b")
	w.awaitMembers(2)
	c.newClient().wantEntries("a", "b")
}

func TestAReadThatFailsNamesEveryCopy(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a")
	_, err := c.newClient().inject(cut, c.bookies...).Read(c.ctx, c.ledger.ID, 0, 1, 0)
	for _, b := range c.bookies {
		if err == nil || !strings.Contains(err.Error(), b.id) {
			t.Errorf("the error does not name bookie %s: %v", b.id, err)
		}
	}
}
