package bookie

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestBookieOutOfSpaceSaysSoStaysReadyAndTurnsBack(t *testing.T) {
	const size = 12 * minSegmentSize
	for name, limit := range map[string]func(*disktest.Disk, *Config){
		"full disk": func(d *disktest.Disk, _ *Config) { d.SetCapacity(size) },
		"max disk":  func(_ *disktest.Disk, cfg *Config) { cfg.MaxDisk = size },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, d := newCluster(t), disktest.New(1)
			cfg := c.config(d)
			limit(d, &cfg)
			b := c.launch(d, cfg).ready()
			topic, goes := c.openLedger()
			source, stays, length := c.add(), goes+1000, int64(0)
			for b.append(1, stays, length, length+1) == nil {
				_ = b.append(1, goes, 4*length, 4*length+4)
				length++
			}
			must(t, source.append(1, stays, 0, length+2))
			eventually(t, "the metastore has the reason", func() bool { return strings.HasPrefix(c.record(b).ReadOnly, "out of space") })
			if report := b.report(nil); d.Used() > size || report.FreeBytes > 2*minSegmentSize {
				t.Errorf("%d bytes are used, and it reports %v", d.Used(), report)
			}
			must(t, b.Ready())
			wantCode(t, b.append(1, stays, length, length+1), bookieapi.Code_READ_ONLY)
			wantCode(t, b.repair(stays, stays+1, length, nil), bookieapi.Code_READ_ONLY)

			b.cutPower()
			if cfg.Env.FS = d.Mount(); cfg.MaxDisk == 0 {
				d.SetCapacity(d.Used())
			}
			b = c.launch(d, cfg).ready()
			b.wantFence(1, stays, length, true)
			must(t, b.copy(stays, stays+1, length+2, source.source()))
			_, err := c.propose(metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
			must(t, err)
			eventually(t, "it has compacted and turned back", func() bool { return b.report(nil).UsedBytes < 8*minSegmentSize && c.record(b).ReadOnly == "" })
			must(t, b.append(2, stays+2, 0, 20))
			wantCode(t, b.append(2, stays, length+2, length+3), bookieapi.Code_FENCED)
			b.wantEntries(stays, length+2)
		})
	}
}
