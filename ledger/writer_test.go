package ledger_test

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/ledger"
)

func TestEntriesAreAcknowledgedInOrderOnceAQuorumHasSyncedThem(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	second := c.holdSyncs(c.bookies[1])
	c.holdSyncs(c.bookies[2])
	w := c.newWriter()
	w.append("a", "b")
	w.awaitProgress(ledger.Progress{Acked: 0, Longest: 2, Remaining: 3})
	second.Release()
	w.awaitProgress(ledger.Progress{Acked: 2, Longest: 2, Remaining: 3})

	// The acknowledged length follows the second fastest bookie, not the fastest.
	second = c.holdSyncs(c.bookies[1])
	w.append("c")
	w.awaitProgress(ledger.Progress{Acked: 2, Longest: 3, Remaining: 3})
	second.Release()
	w.awaitProgress(ledger.Progress{Acked: 3, Longest: 3, Remaining: 3})
	w.wantEntries("a", "b", "c")
	w.Stop()
	c.wantHolders(w.Holders(c.ctx), c.bookies[:2]...)
}

func TestAStoppedWriterAcknowledgesNothingMore(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 2})
	w := c.newWriter().appendToAll("a")
	hold := c.holdSyncs(c.bookies[1])
	w.append("b")
	w.Stop()
	hold.Release()
	w.awaitMembers(2)
	w.wantProgress(ledger.Progress{Acked: 1, Longest: 2, Remaining: 2})
}

func TestABookieThatFailsIsDroppedAndAvoided(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter().appendToAll("a")
	if w.Improvable(3) {
		t.Error("a whole write set can be improved")
	}
	w.inject(cut, c.bookies[0])
	w.append("b")
	w.awaitMembers(2)
	w.wantProgress(ledger.Progress{Acked: 2, Longest: 2, Remaining: 2})
	if suspects := w.Suspects(); len(suspects) != 1 || suspects[0].Bookie != c.bookies[0].id || !w.Improvable(3) {
		t.Errorf("the suspects are %v; the write set can be improved: %v", suspects, w.Improvable(3))
	}

	w.inject(cut, c.bookies[1])
	w.append("c")
	w.awaitMembers(3)
	w.wantProgress(ledger.Progress{Acked: 2, Longest: 3, Remaining: 1})
	w.Stop()
	// The second bookie was dropped only after it had confirmed all that is acknowledged.
	c.wantHolders(w.Holders(c.ctx), c.bookies[1:]...)
	if bytes := w.UnconfirmedBytes(); bytes != 0 {
		t.Errorf("%d bytes are still counted as unconfirmed", bytes)
	}
}

func TestAFencedWriterAcknowledgesNothingMoreAndSuspectsNoBookie(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter().appendToAll("a")
	// One bookie misses the fence, and still takes entries.
	c.newClient().inject(cut, c.bookies[2]).newRecovery().wantRecovered(noLimit, 1, "a")
	w.append("b")
	w.awaitMembers(2)
	w.wantProgress(ledger.Progress{Acked: 1, Longest: 2, Remaining: 1, Fenced: true})
	if suspects := w.Suspects(); len(suspects) > 0 {
		t.Errorf("the suspects are %v", suspects)
	}
}

func TestAProbeTellsAnIdleWriterOfAFence(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter().appendToAll("a")
	w.Probe(c.ctx)
	w.wantProgress(ledger.Progress{Acked: 1, Longest: 1, Remaining: 3})
	c.newClient().newRecovery().wantRecovered(noLimit, 1, "a")
	// A probe gives up after a second, which a busy machine may take.
	for !w.Progress().Fenced && c.ctx.Err() == nil {
		w.Probe(c.ctx)
	}
	w.wantProgress(ledger.Progress{Acked: 1, Longest: 1, Remaining: 3, Fenced: true})
}

func TestABookieHoldsABufferedLedgerOnlyOnceItHasSyncedIt(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3, Buffered: true, SyncIntervalMs: 1000})
	w := c.newWriter().appendToAll("a")
	// This bookie has confirmed the entry, but never gets the fence that would make it sync.
	w.inject(cut, c.bookies[2])
	w.Stop()
	c.wantHolders(w.Holders(c.ctx), c.bookies[:2]...)
}
