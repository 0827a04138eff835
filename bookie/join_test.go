package bookie_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestDiskPutBackToAnEarlierStateIsUnsure(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	must(t, b.Close())
	backup := disktest.New(2)
	names, err := b.disk.Mount().List(testDir)
	must(t, errors.Join(err, backup.Mount().MkdirAll(testDir)))
	for _, name := range names {
		data, err := disk.ReadFile(b.disk.Mount(), testDir+"/"+name)
		must(t, errors.Join(err, disk.Replace(backup.Mount(), testDir+"/"+name, data)))
	}
	b = c.start(b.disk)
	must(t, b.append(2, 1, 0, 1))
	must(t, b.Close())

	b = c.start(backup)
	b.wantFence(2, 1, 0, false)
	must(t, b.append(3, 2, 0, 1))
	b.wantFence(3, 2, 1, true)
	if since := c.record(b).SureSince; since != 3 {
		t.Errorf("sure since run %d", since)
	}
}

func TestBookieWaitsForTheMetastoreOnlyUntilItHasARun(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	n := c.NewBookie()
	c.Net.Cut(n.Host, c.relay)
	b := c.launchOn(n, disktest.New(1), nil)
	wantCode(t, b.append(1, 1, 0, 1), bookieapi.Code_UNAVAILABLE)
	if b.Ready() == nil {
		t.Error("ready without a run")
	}
	c.Net.Heal()
	b.ready()

	c.Metastores[0].Stop()
	must(t, b.append(1, 1, 0, 1))
	must(t, b.Ready())
	must(t, b.Close())
}

func TestAnotherClustersDirectoryIsFatal(t *testing.T) {
	t.Parallel()
	b := newCluster(t).add()
	must(t, b.Close())
	other := newCluster(t)
	b = other.launch(b.disk, nil)
	<-b.Done()
	if err := b.Close(); err == nil || !strings.Contains(err.Error(), testDir+": belongs to another cluster") {
		t.Errorf("got %v", err)
	}
}

// A pod's own name leads to it at once, while DNS still gives its old address to others.
func TestProbeOfItsOwnAddressAfterACrashDoesNotMakeABookieReady(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	record := c.record(b)
	b.cutPower()
	// The stale address takes connections, and never answers.
	stale, err := c.NewHost().NewProcess().Listen(t.Context(), "", "")
	must(t, err)
	defer func() { _ = stale.Close() }()
	// The last run is recorded at the stale address, and not as leaving.
	record.Run, record.Address = record.Run+1, stale.Addr().String()
	_, err = c.meta.Heartbeat(t.Context(), func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: record} })
	must(t, err)

	n := c.NewBookie()
	b = c.launchOn(n, b.disk, func(cfg *assembly.Config) {
		cfg.Bookie.Advertise = record.Address
		redirect(cfg, record.Address, n.Addr())
	})
	testkit.Until(t, "the bookie has joined", func() bool { return !errors.Is(b.Ready(), bookie.ErrJoining) })
	if err := b.Ready(); err == nil || !strings.Contains(err.Error(), "has not yet reached") {
		t.Fatalf("no other node can reach the bookie, and it says %v", err)
	}
}
