package guarantees_test

import (
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestDrainedNodeDoesNotComeBackToWorkAfterAnOutage(t *testing.T) {
	f := start(t, config{Metastores: 3, Bookies: 4}, client.TopicSettings{})
	f.AwaitHealthy()
	for _, n := range []*node{f.Bookies[0], f.Metastores[2]} {
		id := n.Record().ID
		f.succeed(f.Client().Drain(t.Context(), n.Addr(), nil))
		f.Cut(n, f.Metastores...)
		f.Until("its record has gone", func() bool { return f.State().Node(id) == nil })
		f.Net.Heal()
		wantErrorText(t, n.AwaitExit(), "drained or forgotten")
	}
}

func TestBookieWhoseDiskHasFailedCanBeDrained(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.stockLedgers(2)
	failed := f.Bookies[0]
	failed.Disk.Inject(disktest.Nth(1, syscall.EIO))
	f.store(f.owner(), batch(0, 0, "2"))
	f.Until("it is read-only", func() bool { return failed.Record().ReadOnly != "" })
	f.AddBookie()
	f.retire(failed)
	f.wantValues("0", "1", "2")
}

func TestRepairPassesOverABookieWhoseDiskHangs(t *testing.T) {
	f := start(t, config{Metastore: shortGrace, Broker: smallLedgers}, client.TopicSettings{})
	f.stockLedgers(4)
	hold := f.AddBookie().Disk.HoldSyncs("")
	defer hold.Release()
	f.Bookies[0].Kill()
	<-hold.Reached()
	f.AddBookie()
	f.AwaitHealthy()
}

func TestForgettingDoesNotCountOnAnotherDeadBookiesCopy(t *testing.T) {
	f := start(t, config{Bookies: 2, Broker: smallLedgers}, client.TopicSettings{Replicas: 2})
	f.stockLedgers(1)
	id := f.Bookies[0].Record().ID
	f.Bookies[0].Kill()
	f.replaceDisk(f.Bookies[1])
	if dead := f.deadNode(id); len(dead.Losses) == 0 || dead.Losses[0].First != 0 {
		t.Fatalf("for the only disk that has the messages, the losses are %v", dead.Losses)
	}
}
