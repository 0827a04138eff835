package console

import (
	"context"
	"math"
	"net/http"
	"slices"
	"strconv"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

type partitionRow struct {
	ID       int32  `json:"id"`
	Owner    string `json:"owner"`
	Start    int64  `json:"start,string"`
	End      int64  `json:"end,string"`
	Messages int64  `json:"messages,string"`
	Removed  bool   `json:"removed"`
	// Error says why the owner did not answer. The offsets are then those last recorded.
	Error        string    `json:"error,omitempty"`
	WriteSet     []copyRow `json:"write_set,omitempty"`
	Unwritable   bool      `json:"unwritable"`
	ShortLedgers int       `json:"short_ledgers"`
	Gaps         int       `json:"gaps"`
}

func (p partitionRow) troubled() bool {
	return p.Error != "" || p.Unwritable || p.ShortLedgers > 0 || p.Gaps > 0
}

type gapRow struct {
	First  int64  `json:"first,string"`
	Next   int64  `json:"next,string"`
	Reason string `json:"reason"`
}

func newGapRow(g *brokerapi.Gap) *gapRow {
	return &gapRow{g.FirstOffset, g.NextOffset, g.Reason.String()}
}

type partitionReply struct {
	Partition partitionRow `json:"partition"`
	// Both are newest first, and Gaps has only the newest.
	Gaps    []*gapRow       `json:"gaps,omitempty"`
	Ledgers page[ledgerRow] `json:"ledgers"`
}

func (c *Console) partitionRows(d *brokerapi.TopicDescription) []partitionRow {
	rows := make([]partitionRow, len(d.Partitions))
	c.mirror.View(func(s *meta.State) {
		for i, p := range d.Partitions {
			rows[i] = newPartitionRow(s, d.Topic, p)
		}
	})
	return rows
}

func newPartitionRow(s *meta.State, t *brokerapi.Topic, p *brokerapi.PartitionDescription) partitionRow {
	row := partitionRow{
		ID: p.ID, Owner: p.Owner, Start: p.StartOffset, End: p.EndOffset, Messages: p.EndOffset - p.StartOffset,
		Removed: p.Removed, Gaps: len(p.Gaps),
	}
	if p.Error != nil {
		row.Error = p.Error.Message
	}
	for _, g := range p.Gaps {
		row.Messages -= max(0, min(g.NextOffset, row.End)-max(g.FirstOffset, row.Start))
	}
	for _, l := range s.Chain(meta.PartitionKey{Topic: t.ID, Partition: p.ID}) {
		ledger := newLedgerRow(s, l, t.Settings.Replicas)
		if ledger.Short {
			row.ShortLedgers++
		}
		if l.State == metaapi.LedgerState_OPEN {
			row.WriteSet = ledger.Copies
		}
	}
	row.Unwritable = !p.Removed && sound(row.WriteSet) < t.Settings.Quorum
	return row
}

// locate returns a topic and the owner of one of its partitions, if the caller has a right to them.
func (c *Console) locate(ctx context.Context, r *http.Request) (_ *brokerapi.Topic, _ meta.PartitionKey, owner string, _ error) {
	route, err := c.broker.Route(ctx, r.PathValue("topic"), 0)
	if err != nil {
		return nil, meta.PartitionKey{}, "", err
	}
	id, err := strconv.Atoi(r.PathValue("partition"))
	if err != nil || id < 0 || id >= len(route.Owners) {
		return nil, meta.PartitionKey{}, "", fault.New(fault.Invalid, "topic %q has partitions 0 to %d", route.Topic.Name, len(route.Owners)-1)
	}
	return route.Topic, meta.PartitionKey{Topic: route.Topic.ID, Partition: int32(id)}, route.Owners[id].Address, nil
}

// seek returns a partition's offsets, and that of the first message from a time on, if one is given.
func (c *Console) seek(ctx context.Context, topic string, key meta.PartitionKey, time *int64) (*brokerapi.Offsets, error) {
	ctx, cancel := context.WithTimeout(ctx, ownerTime)
	defer cancel()
	query := &brokerapi.SeekQuery{Topic: topic, TopicID: key.Topic, Partition: key.Partition, Time: time}
	found, err := c.broker.Seek(ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{query}})
	if err != nil {
		return nil, err
	}
	return found[0], nil
}

func (c *Console) partition(ctx context.Context, r *http.Request) (*partitionReply, error) {
	topic, key, owner, err := c.locate(ctx, r)
	if err != nil {
		return nil, err
	}
	offsets, err := c.seek(ctx, topic.Name, key, nil)
	if err != nil {
		return nil, err
	}
	d := &brokerapi.PartitionDescription{
		ID: key.Partition, Owner: owner, StartOffset: offsets.StartOffset, EndOffset: offsets.EndOffset, Error: offsets.Error,
		Removed: key.Partition >= topic.Settings.Partitions, Gaps: c.gaps(ctx, key),
	}
	reply := new(partitionReply)
	for _, g := range slices.Backward(d.Gaps[max(0, len(d.Gaps)-rows):]) {
		reply.Gaps = append(reply.Gaps, newGapRow(g))
	}
	c.mirror.View(func(s *meta.State) {
		if p := s.Partition(key); p != nil && d.Error != nil {
			d.StartOffset, d.EndOffset = p.StartOffset, max(p.StartOffset, p.NextOffset)
		}
		reply.Partition = newPartitionRow(s, topic, d)
		chain := s.Chain(key)
		slices.Reverse(chain)
		reply.Ledgers = pageOf(r, chain, rows, func(l *metaapi.Ledger) ledgerRow { return newLedgerRow(s, l, topic.Settings.Replicas) })
	})
	return reply, nil
}

// gaps does not wait long for the bookies that could narrow a gap.
func (c *Console) gaps(ctx context.Context, key meta.PartitionKey) []*brokerapi.Gap {
	ctx, cancel := context.WithTimeout(ctx, ownerTime)
	defer cancel()
	return c.partitions.Gaps(ctx, key, 0, math.MaxInt64)
}
