package bookie_test

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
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

func TestEmptyBookieAtAnOldAddressRefusesTheOldOnesCalls(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	old := c.add()
	must(t, old.append(1, 1, 0, 1))
	must(t, old.Close())
	wiped := c.NewBookie()
	wiped.Host = c.Bookies[0].Host
	b := c.launchOn(wiped, disktest.New(2), nil)
	testkit.Until(t, "the bookie has joined", b.Recorded().Load)
	s := b.Service()

	_, appendErr := s.Append(t.Context(), old.appendRequest(1, 1, 0, 1))
	_, fenceErr := s.Fence(t.Context(), &bookieapi.FenceRequest{Bookie: old.id, Run: 1, Ledger: 1})
	_, readErr := s.Read(t.Context(), &bookieapi.ReadRequest{Bookie: old.id, Ledger: 1, Limit: 1})
	_, probeErr := s.Probe(t.Context(), old.id, []int64{1})
	for _, err := range []error{appendErr, fenceErr, readErr, probeErr, s.Copy(t.Context(), &bookieapi.CopyRequest{Bookie: old.id})} {
		wantCode(t, err, bookieapi.Code_WRONG_BOOKIE)
	}
}

func TestBadConfigIsRefusedInOneLine(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	running := c.add()
	for want, spoil := range map[string]func(*bookie.Config){
		"needs a data directory":         func(cfg *bookie.Config) { cfg.Dir = "" },
		"address of a metastore node":    func(cfg *bookie.Config) { cfg.Metastore = nil },
		`"nowhere" is not HOST:PORT`:     func(cfg *bookie.Config) { cfg.Metastore = []string{"nowhere"} },
		"must be from 1.0 MiB to 1.0 Gi": func(cfg *bookie.Config) { cfg.SegmentSize = 4096 },
		"must be at least 8.0 MiB":       func(cfg *bookie.Config) { cfg.MaxDisk = 8<<20 - 1 },
		"repair rate is -1":              func(cfg *bookie.Config) { cfg.RepairRate = -1 },
		"scrub interval is -1ns":         func(cfg *bookie.Config) { cfg.ScrubInterval = -1 },
		"address already in use":         func(cfg *bookie.Config) { cfg.Listen = running.Addr() },
		"in use by another Quire server": func(cfg *bookie.Config) { cfg.Env.FS = running.disk.Mount() },
	} {
		d := disktest.New(1)
		cfg := bookie.Config{Dir: testDir, Metastore: []string{c.relay.Addr()}, SegmentSize: bookie.MinSegmentSize}
		cfg.Env.FS = d.Mount()
		spoil(&cfg)
		if _, err := bookie.Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want %q", err, want)
		}
		// A start that fails leaves the directory unlocked.
		c.launch(d, nil)
	}
}

func TestMetricsFollowTheBookieAndLeaveWithIt(t *testing.T) {
	t.Parallel()
	c, d, registry := newCluster(t), disktest.New(1), prometheus.NewPedanticRegistry()
	for run := int64(1); run <= 2; run++ {
		b := c.launch(d, func(cfg *assembly.Config) { cfg.Metrics = registry }).ready()
		must(t, b.append(run, run, 0, 3))
		families, err := registry.Gather()
		must(t, err)
		got := make(map[string]float64)
		for _, f := range families {
			m := f.Metric[0]
			got[f.GetName()] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
		if got["quire_bookie_appended_entries_total"] != 3 || got["quire_bookie_ledgers"] != float64(run) ||
			got["quire_bookie_sync_duration_seconds"] == 0 || got["quire_bookie_disk_used_bytes"] < bookie.MinSegmentSize {
			t.Errorf("metrics are %v", got)
		}
		must(t, b.Close())
	}
}
