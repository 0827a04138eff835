package ledger_test

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

// A recovery recovers the cluster's ledger.
type recovery struct {
	*ledger.Recovery
	*client
}

// newRecovery begins the partition's next epoch, as a takeover does.
func (cl *client) newRecovery() recovery {
	cl.t.Helper()
	cl.propose(metaapi.Command{Assign: &metaapi.Assign{Claim: cl.claim, Owner: brokerID}})
	cl.mirror.View(func(s *meta.State) {
		key := meta.PartitionKey{Topic: cl.claim.Topic}
		cl.claim = &metaapi.Claim{Topic: key.Topic, Epoch: s.Partition(key).Epoch}
		cl.ledger = s.Ledger(cl.ledger.ID)
	})
	return recovery{cl.NewRecovery(cl.claim), cl}
}

func (r recovery) wantRecovered(limit, length int64, last string) ledger.Recovered {
	r.t.Helper()
	got, err := r.Recover(r.ctx, r.ledger, limit)
	if err != nil || got.Doubtful || got.Length != length || string(got.Last) != last {
		r.t.Fatalf("recovered %+v, %v; want %d entries that end with %q", got, err, length, last)
	}
	return got
}

func (r recovery) wantDoubtful(length int64) {
	r.t.Helper()
	if got, err := r.Recover(r.ctx, r.ledger, noLimit); err != nil || !got.Doubtful || got.Length != length {
		r.t.Fatalf("recovered %+v, %v; want %d entries, in doubt", got, err, length)
	}
}

func (r recovery) wantWaiting(advice string, awaited ...*testBookie) {
	r.t.Helper()
	got, err := r.Recover(r.ctx, r.ledger, noLimit)
	for _, b := range awaited {
		if err == nil || !strings.Contains(err.Error(), b.Addr()) || !strings.Contains(err.Error(), advice) {
			r.t.Fatalf("recovered %+v, %v; want to wait for %s, with the advice %q", got, err, b.Addr(), advice)
		}
	}
}

func TestRecoveryKeepsAnAcknowledgedEntryThatOnlyOneAnswerHas(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter().appendToAll("a")
	w.inject(cut, c.bookies[2])
	w.append("b")
	w.awaitProgress(ledger.Progress{Acked: 2, Longest: 2, Remaining: 2})

	recovered := c.newClient().inject(cut, c.bookies[0]).newRecovery().wantRecovered(noLimit, 2, "b")
	c.wantHolders(recovered.Holders, c.bookies[1:]...)
	// Recovery has copied the entry to the bookie that missed it.
	c.newClient().inject(cut, c.bookies[:2]...).wantEntries("a", "b")
}

func TestRecoveryCopiesToASpareIfTheWriteSetIsShortOfAQuorum(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 2})
	c.newWriter().appendToAll("a", "b")
	spare := c.bookies[2]
	recovered := c.newClient().inject(cut, c.bookies[1]).newRecovery().wantRecovered(noLimit, 2, "b")
	c.wantHolders(recovered.Holders, c.bookies[0], spare)
	// A read finds only the copies that the metadata has.
	c.newClient().inject(cut, c.bookies[:2]...).wantEntries("a", "b")
}

func TestRecoveryFailsIfNoQuorumCanHoldTheLedger(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 2})
	c.newWriter().appendToAll("a")
	r := c.newClient().inject(cut, c.bookies[1:]...).newRecovery()
	if got, err := r.Recover(c.ctx, c.ledger, noLimit); err == nil || !strings.Contains(err.Error(), "1 more writable") {
		t.Errorf("recovered %+v, %v", got, err)
	}
}

func TestRecoveryEndsALedgerNoLaterThanItsLimit(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a", "b", "c")
	c.newClient().newRecovery().wantRecovered(2, 2, "b")
}

func TestRecoveryNeverGoesOnWithoutBookiesThatMayBeAQuorum(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	w := c.newWriter()
	w.inject(cut, c.bookies[2])
	w.appendToAll("a")
	r := c.newClient().inject(cut, c.bookies[:2]...).newRecovery()
	for range 2 {
		r.wantWaiting("bring it back", c.bookies[:2]...)
	}
}

func TestRecoveryIsDoubtfulIfAQuorumMayHaveLostBufferedEntries(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3, Buffered: true, SyncIntervalMs: 1000})
	c.newWriter().appendToAll("a", "b")
	for _, b := range c.bookies[:2] {
		b.CutPower()
	}
	c.restart(c.bookies[:2]...)
	c.newClient().newRecovery().wantDoubtful(2)
}

func TestRecoveryAfterACrashWaitsForABookieThatIsDownAndThenIsDoubtful(t *testing.T) {
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a")
	crashed, down := c.bookies[0], c.bookies[1]
	crashed.Kill()
	c.restart(crashed)
	down.Stop()
	c.await("the bookie to be marked dead", func(s *meta.State) bool { return !s.Node(down.id).Live })

	r := c.newClient().newRecovery()
	r.wantWaiting("--recovery-wait", down)
	r.wantDoubtful(1)
}
