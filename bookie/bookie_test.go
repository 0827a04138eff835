package bookie

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

func TestRestartKeepsWhatWasConfirmedAndFencesEverything(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	must(t, b.append(1, 1, 0, 50))
	b.wantFence(1, 2, 0, true)
	b.cutPower()

	again := c.start(b.disk)
	if record := c.record(b); record.Run != 2 || record.Address != again.Addr() || record.Rack == "" || record.SureSince != 0 {
		t.Errorf("the metastore has %v", record)
	}
	wantCode(t, again.append(1, 1, 50, 51), bookieapi.Code_WRONG_RUN)
	wantCode(t, again.append(1, 2, 0, 1), bookieapi.Code_WRONG_RUN)
	wantCode(t, again.append(2, 1, 50, 51), bookieapi.Code_FENCED)
	again.wantFence(1, 1, 50, true)
	again.wantEntries(1, 50)
}

func TestEmptyBookieAtAnOldAddressVouchesForNothing(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	old := c.add()
	must(t, old.append(1, 1, 0, 1))
	must(t, old.Close())
	wiped := disktest.New(2)
	cfg := c.config(wiped)
	// Only the advertised address is the same, since the port may be taken by now.
	cfg.Advertise = old.Addr()
	s := service{c.launch(wiped, cfg).Server}
	eventually(t, "the bookie has joined", s.known.Load)

	_, appendErr := s.Append(t.Context(), old.appendRequest(1, 1, 0, 1))
	_, fenceErr := s.Fence(t.Context(), &bookieapi.FenceRequest{Bookie: old.id, Run: 1, Ledger: 1})
	_, readErr := s.Read(t.Context(), &bookieapi.ReadRequest{Bookie: old.id, Ledger: 1, Limit: 1})
	_, probeErr := s.Probe(t.Context(), old.id, []int64{1})
	for _, err := range []error{appendErr, fenceErr, readErr, probeErr, s.Copy(t.Context(), &bookieapi.CopyRequest{Bookie: old.id})} {
		wantCode(t, err, bookieapi.Code_WRONG_BOOKIE)
	}
}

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
	d, reachable := disktest.New(1), make(chan struct{})
	cfg := c.config(d)
	cfg.Env.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		select {
		case <-reachable:
			return new(net.Dialer).DialContext(ctx, network, addr)
		default:
			return nil, errors.New("the link is cut")
		}
	}
	b := c.launch(d, cfg)
	wantCode(t, b.append(1, 1, 0, 1), bookieapi.Code_UNAVAILABLE)
	if b.Ready() == nil {
		t.Error("ready without a run")
	}
	close(reachable)
	b.ready()

	must(t, c.metastore.Close())
	must(t, b.append(1, 1, 0, 1))
	must(t, b.Ready())
	must(t, b.Close())
}

func TestCloseTellsTheMetastore(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	must(t, errors.Join(b.Close(), b.Close()))
	eventually(t, "the bookie is recorded as leaving", func() bool { return c.record(b).Leaving })
}

func TestAnotherClustersDirectoryIsFatal(t *testing.T) {
	t.Parallel()
	b := newCluster(t).add()
	must(t, b.Close())
	other := newCluster(t)
	b = other.launch(b.disk, other.config(b.disk))
	<-b.Done()
	if err := b.Close(); err == nil || !strings.Contains(err.Error(), testDir+": belongs to another cluster") {
		t.Errorf("got %v", err)
	}
}

func TestBadConfigIsRefusedInOneLine(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	running := c.add()
	for want, spoil := range map[string]func(*Config){
		"needs a data directory":         func(cfg *Config) { cfg.Dir = "" },
		"address of a metastore node":    func(cfg *Config) { cfg.Metastore = nil },
		`"nowhere" is not HOST:PORT`:     func(cfg *Config) { cfg.Metastore = []string{"nowhere"} },
		"must be from 1.0 MiB to 1.0 Gi": func(cfg *Config) { cfg.SegmentSize = 4096 },
		"must be at least 8.0 MiB":       func(cfg *Config) { cfg.MaxDisk = 8<<20 - 1 },
		"repair rate is -1":              func(cfg *Config) { cfg.RepairRate = -1 },
		"scrub interval is -1ns":         func(cfg *Config) { cfg.ScrubInterval = -1 },
		"address already in use":         func(cfg *Config) { cfg.Listen = running.Addr() },
		"in use by another Quire server": func(cfg *Config) { cfg.Env.FS = running.disk.Mount() },
	} {
		d := disktest.New(1)
		cfg := c.config(d)
		spoil(&cfg)
		if _, err := Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want %q", err, want)
		}
		// A start that fails leaves the directory unlocked.
		c.launch(d, c.config(d))
	}
}

func TestMetricsFollowTheBookieAndLeaveWithIt(t *testing.T) {
	t.Parallel()
	c, d, registry := newCluster(t), disktest.New(1), prometheus.NewPedanticRegistry()
	for run := int64(1); run <= 2; run++ {
		cfg := c.config(d)
		cfg.Metrics = registry
		b := c.launch(d, cfg).ready()
		must(t, b.append(run, run, 0, 3))
		families, err := registry.Gather()
		must(t, err)
		got := make(map[string]float64)
		for _, f := range families {
			m := f.Metric[0]
			got[f.GetName()] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
		if got["quire_bookie_appended_entries_total"] != 3 || got["quire_bookie_ledgers"] != float64(run) ||
			got["quire_bookie_sync_duration_seconds"] == 0 || got["quire_bookie_disk_used_bytes"] < minSegmentSize {
			t.Errorf("metrics are %v", got)
		}
		must(t, b.Close())
	}
}

// propose applies a command, and returns its result or its refusal.
func (c *cluster) propose(command metaapi.Command) (int64, error) {
	outcomes, err := meta.Call(c.t.Context(), c.meta, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
		return api.Propose(c.t.Context(), cluster, []*metaapi.Command{&command})
	})
	must(c.t, err)
	if refusal := outcomes.Outcomes[0].Refusal; refusal != nil {
		return 0, refusal
	}
	return outcomes.Outcomes[0].Value, nil
}

func (c *cluster) state() *meta.State {
	update, err := meta.Call(c.t.Context(), c.meta, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
		return api.Watch(c.t.Context(), cluster, 0, 0)
	})
	must(c.t, err)
	state := meta.NewState()
	state.Merge(update)
	return state
}

// openLedger plays a broker, for long enough to open a ledger of a new topic.
func (c *cluster) openLedger() (topic, ledger int64) {
	topic, err := c.propose(metaapi.Command{CreateTopic: &metaapi.CreateTopic{
		Topic: &metaapi.Topic{Name: "t", Partitions: 1, Replicas: 1, Quorum: 1, MaxMessageBytes: 1 << 20},
	}})
	must(c.t, err)
	broker := &metaapi.Node{ID: "broker", Role: metaapi.Role_BROKER, Address: c.metastore.Addr(), Format: node.Format}
	eventually(c.t, "a ledger is open", func() bool {
		_, err := c.meta.Heartbeat(c.t.Context(), func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: broker} })
		must(c.t, err)
		claim := &metaapi.Claim{Topic: topic, Epoch: c.state().Partition(meta.PartitionKey{Topic: topic}).Epoch}
		ledger, err = c.propose(metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: claim, OffsetLimit: 100}})
		return err == nil
	})
	return topic, ledger
}

func TestTombstoneIsReportedOnlyOnceDurableAndHeartbeatsDoNotWaitForIt(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	topic, ledger := c.openLedger()
	must(t, b.append(1, ledger, 0, 3))
	b.wantEntries(ledger, 3)

	hold := b.disk.HoldSyncs(firstSegment)
	defer hold.Release()
	_, err := c.propose(metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
	must(t, err)
	eventually(t, "the tombstone has arrived", func() bool { return len(b.journal.Fenced([]int64{ledger})) > 0 })
	for range 2 {
		b.known.Store(false)
		eventually(t, "another heartbeat is answered", b.known.Load)
	}
	if c.state().Tombstone(b.id, ledger) == nil {
		t.Fatal("reported buried before it was synced")
	}
	hold.Release()
	eventually(t, "the tombstone is reported buried", func() bool { return c.state().Tombstone(b.id, ledger) == nil })

	wantCode(t, b.append(1, ledger, 0, 1), bookieapi.Code_BELOW_FLOOR)
	b.cutPower()
	_, err = c.start(b.disk).read(ledger, 0, 1)
	wantCode(t, err, bookieapi.Code_NO_ENTRY)
}

// A pod's own name leads to it at once, while DNS still gives its old address to others.
func TestProbeOfItsOwnAddressAfterACrashDoesNotMakeABookieReady(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	record := c.record(b)
	b.cutPower()
	stale, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = stale.Close() }()
	own, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	// The last run is recorded at the stale address, and not as leaving.
	record.Run, record.Address = record.Run+1, stale.Addr().String()
	_, err = c.meta.Heartbeat(t.Context(), func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: record} })
	must(t, err)

	cfg := c.config(b.disk)
	cfg.Advertise = record.Address
	cfg.Env.Listen = func(context.Context, string, string) (net.Listener, error) { return own, nil }
	cfg.Env.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr == cfg.Advertise {
			addr = own.Addr().String()
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	b = c.launch(b.disk, cfg)
	eventually(t, "the bookie has joined", func() bool { return !errors.Is(b.Ready(), errJoining) })
	if err := b.Ready(); err == nil || !strings.Contains(err.Error(), "has not yet reached") {
		t.Fatalf("no other node can reach the bookie, and it says %v", err)
	}
}
