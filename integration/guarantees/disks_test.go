package guarantees_test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func failing(kind disktest.Kind) disktest.Fault {
	return func(op disktest.Op) error {
		if op.Kind == kind {
			return syscall.EIO
		}
		return nil
	}
}

// awaitNote waits until the cluster's status has a bookie as live or not, taking no
// writes, and with a note that has the given words.
func (f fixture) awaitNote(b *node, live bool, words ...string) {
	f.t.Helper()
	cl := f.Client()
	f.Await("the status gives the reason", func() error {
		bookies := must(cl.ClusterStatus(f.t.Context()))(f.t).Bookies
		s := bookies[slices.IndexFunc(bookies, func(s client.NodeStatus) bool { return s.Address == b.Addr() })]
		if s.Live != live || s.Writable || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(s.Note, w) }) {
			return fmt.Errorf("it has %+v", s)
		}
		return nil
	})
}

func TestBookieThatFailsASyncTurnsReadOnlyAndItsBufferedCopyMoves(t *testing.T) {
	settings := cheap
	settings.SyncInterval = 50 * time.Millisecond
	f := start(t, config{Bookies: 2}, settings)
	b, owner := f.holder(), f.owner()
	f.quiesce(b)
	b.Disk.Inject(failing(disktest.Sync))
	f.store(owner, batch(0, 0, "a"))
	f.awaitNote(b, true, "read-only", syscall.EIO.Error())
	f.store(owner, batch(0, 0, "b"))

	other := f.Bookies[1-slices.Index(f.Bookies, b)]
	f.awaitWhole(1, other)
	b.CutPower()
	owner.Stop()
	owner.Start().AwaitReady()
	f.wantReading("0:a", "1:b")
}

func TestBookieThatFailedASyncVouchesForNoBufferedLedger(t *testing.T) {
	f := start(t, config{Bookies: 1}, cheap)
	b := f.Bookies[0]
	f.quiesce(b)
	// These writes stand for pages that the cache lets go of after the failed sync.
	b.LoseWrites().Release()
	f.store(f.Brokers[0], batch(0, 0, "lost"))
	b.Disk.Inject(failing(disktest.Sync))
	f.Brokers[0].Kill()
	f.Brokers[0].Start().AwaitReady()
	f.awaitNote(b, true, "read-only")
	if l := f.Chain(f.topic, 0)[0]; l.State != metaapi.LedgerState_RECOVERING {
		t.Fatalf("the ledger is %v", l)
	}

	b.Kill()
	b.Disk.Inject(nil)
	b.Start().AwaitReady()
	after := f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading(fmt.Sprint("lost 0-", after), fmt.Sprint(after, ":after"))
}

func TestBookieWhoseReadsKeepFailingGoesOfflineAndIsReplaced(t *testing.T) {
	f := start(t, config{Broker: smallLedgers, Bookie: bookie.Config{ScrubInterval: time.Millisecond}}, client.TopicSettings{})
	values := f.stockLedgers(3)
	b, others := f.Bookies[0], []*node{f.Bookies[1], f.Bookies[2], f.AddBookie()}
	b.Disk.Inject(failing(disktest.Read))
	f.awaitNote(b, false, "offline", syscall.EIO.Error())
	if err := b.Ready(); err == nil || b.Metric("quire_bookie_offline") != 1 {
		t.Fatalf("its readiness is %v, and its metric %v", err, b.Metric("quire_bookie_offline"))
	}
	f.awaitWhole(3, others...)
	f.wantValues(values...)

	b.Stop()
	b.Disk.Inject(nil)
	b.Start().AwaitReady().Record()
	f.AwaitHealthy()
}
