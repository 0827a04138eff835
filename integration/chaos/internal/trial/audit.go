package trial

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

// audit reads every copy of every closed ledger from its bookie, rather than take
// the cluster's word for its health. Copies may be on the move, so it records the
// first pass that finds enough of them, or else the last.
func audit(ctx context.Context, cluster nemesis.Cluster, patience time.Duration, log *history.Recorder) {
	pool := node.Env{Dial: cluster.ClientConfig().Dial}.WithDefaults().NewPool()
	defer pool.Close()
	var addrs []string
	for _, n := range cluster.Nodes() {
		if n.Role == nemesis.Metastore {
			addrs = append(addrs, n.Addr)
		}
	}
	metastore := meta.NewClient(pool, addrs, "")

	var findings []history.Event
	_ = history.Retry(ctx, patience, func(ctx context.Context) error {
		update, err := meta.Call(ctx, metastore, func(api *metaapi.MetastoreClient, _ string) (*metaapi.Update, error) {
			return api.Watch(ctx, "", 0, 0)
		})
		if err != nil {
			return err
		}
		state := meta.NewState()
		state.Merge(update)
		pass, enough := auditLedgers(ctx, pool, state)
		if ctx.Err() == nil {
			findings = pass
		}
		if !enough {
			return errors.New("copies are missing")
		}
		return nil
	})
	for _, e := range findings {
		e.Start = log.Now()
		log.Record(e, nil)
	}
}

func auditLedgers(ctx context.Context, pool *rpc.Pool, state *meta.State) (findings []history.Event, enough bool) {
	enough = true
	for l := range state.Ledgers() {
		if l.Extent == nil || l.Extent.EndOffset == l.Extent.FirstOffset {
			continue
		}
		e := history.Event{
			Op: history.Audit, Ledger: l.ID, Topic: state.Topic(l.Topic).Name, Partition: int(l.Partition),
			Offset: l.Extent.FirstOffset, Next: l.Extent.EndOffset,
		}
		for _, c := range l.Copies {
			if sum, err := readCopy(ctx, pool, state.Node(c.Bookie), l); err != nil {
				e.Note += fmt.Sprintf("bookie %s: %v; ", c.Bookie, err)
			} else {
				e.Copies = append(e.Copies, sum)
			}
		}
		findings, enough = append(findings, e), enough && len(e.Copies) >= replicas
	}
	return findings, enough && len(findings) > 0
}

// readCopy returns the checksum of a ledger as one bookie has it.
func readCopy(ctx context.Context, pool *rpc.Pool, bookie *metaapi.Node, l *metaapi.Ledger) (sum uint32, err error) {
	if bookie == nil || !bookie.Live {
		return 0, errors.New("it is gone")
	}
	api := bookieapi.NewBookieClient(pool.Conn(bookie.Address))
	request := &bookieapi.ReadRequest{Bookie: bookie.ID, Ledger: l.ID, Limit: l.Extent.Length, MaxBytes: 1 << 20}
	for request.First < request.Limit {
		entries, err := api.Read(ctx, request)
		if err != nil {
			return 0, err
		}
		if len(entries) == 0 {
			return 0, fmt.Errorf("it ends at entry %d", request.First)
		}
		for _, entry := range entries {
			sum = crc32.Update(sum, crc32.IEEETable, entry)
		}
		request.First += int64(len(entries))
	}
	return sum, nil
}
