package console

import (
	"cmp"
	"context"
	"encoding/binary"
	"hash/fnv"
	"math"
	"net/http"
	"slices"
	"strconv"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/position"
)

// topicsBudget is how many partitions are measured for one page of topics.
const topicsBudget = 2 * limits.Partitions

type topicRow struct {
	Name           string `json:"name"`
	Partitions     int32  `json:"partitions"`
	Replicas       int32  `json:"replicas"`
	Quorum         int32  `json:"quorum"`
	Buffered       bool   `json:"buffered"`
	RetentionMs    int64  `json:"retention_ms"`
	RetentionBytes int64  `json:"retention_bytes"`
	// Summary is missing if the topic was not measured. Error says why, unless the budget was spent.
	Summary *topicSummary `json:"summary,omitempty"`
	Error   string        `json:"error,omitempty"`
}

type topicReply struct {
	Topic      *topicRow          `json:"topic"`
	Partitions page[partitionRow] `json:"partitions"`
}

func newTopicRow(t *brokerapi.Topic) *topicRow {
	s := t.Settings
	return &topicRow{
		Name: t.Name, Partitions: s.Partitions, Replicas: s.Replicas, Quorum: s.Quorum,
		RetentionMs: s.RetentionMs, RetentionBytes: s.RetentionBytes,
		Buffered: s.Durability == brokerapi.Durability_BUFFERED,
	}
}

func (c *Console) topics(ctx context.Context, r *http.Request) (*page[*topicRow], error) {
	topics, err := c.guard.ListTopics(ctx)
	if err != nil {
		return nil, err
	}
	wanted := filterOf(r)
	topics = slices.DeleteFunc(topics, func(t *brokerapi.Topic) bool { return !wanted.matches(t.Name) })
	reply := pageOf(r, topics, listPageSize, newTopicRow)
	cost := func(row *topicRow) int { return c.countPartitions(row.Name) }
	measureWithin(topicsBudget, reply.Rows, cost, func(row *topicRow) {
		if d, err := c.guard.DescribeTopic(ctx, row.Name); err != nil {
			row.Error = messageOf(err)
		} else {
			row.Summary = summariseTopic(d.Topic.ID, c.partitionRows(d))
		}
	})
	return &reply, nil
}

// countPartitions counts the topics' partitions, including those that a resize has removed.
func (c *Console) countPartitions(topics ...string) (partitions int) {
	c.mirror.View(func(s *meta.State) {
		for _, name := range topics {
			if t := s.TopicNamed(name); t != nil {
				partitions += int(t.Width)
			}
		}
	})
	return partitions
}

func (c *Console) topic(ctx context.Context, r *http.Request) (*topicReply, error) {
	d, err := c.guard.DescribeTopic(ctx, r.PathValue("topic"))
	if err != nil {
		return nil, err
	}
	partitions := c.partitionRows(d)
	topic := newTopicRow(d.Topic)
	topic.Summary = summariseTopic(d.Topic.ID, partitions)

	wanted, troubled := filterOf(r), troubledOnly(r)
	partitions = slices.DeleteFunc(partitions, func(p partitionRow) bool {
		texts := []string{p.Owner}
		for _, b := range p.WriteSet {
			texts = append(texts, b.Address)
		}
		return troubled && !p.troubled() || !wanted.matchesPartition(p.ID, texts...)
	})
	return &topicReply{topic, pageOf(r, partitions, pageSize, func(p partitionRow) partitionRow { return p })}, nil
}

// A topicSummary sums up a topic's partitions.
type topicSummary struct {
	Messages int64 `json:"messages,string"`
	// Written is the sum of the end offsets of the partitions that answered, and may wrap. Basis is a
	// hash of which those were, so the page can work out a rate from two summaries with the same Basis.
	Written uint64 `json:"written,string"`
	Basis   uint64 `json:"basis,string"`
	// These count partitions.
	Answered   int `json:"answered"`
	Unserved   int `json:"unserved"`
	Unwritable int `json:"unwritable"`
	Short      int `json:"short"`
	WithGaps   int `json:"with_gaps"`
}

func summariseTopic(topic int64, partitions []partitionRow) *topicSummary {
	s := new(topicSummary)
	basis := binary.BigEndian.AppendUint64(nil, uint64(topic))
	for _, p := range partitions {
		s.Messages += p.Messages
		if p.Error == "" {
			s.Answered++
			s.Written += uint64(p.End)
			basis = binary.BigEndian.AppendUint32(basis, uint32(p.ID))
		}
		switch {
		case p.Error != "":
			s.Unserved++
		case p.Unwritable:
			s.Unwritable++
		case p.ShortLedgers > 0:
			s.Short++
		}
		if p.Gaps > 0 {
			s.WithGaps++
		}
	}
	digest := fnv.New64a()
	digest.Write(basis)
	s.Basis = digest.Sum64()
	return s
}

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
	// Both lists are newest first, and Gaps has only one page.
	Gaps    []*gapRow       `json:"gaps,omitempty"`
	Ledgers page[ledgerRow] `json:"ledgers"`
}

func (c *Console) partition(ctx context.Context, r *http.Request) (*partitionReply, error) {
	route, key, err := c.locate(ctx, r)
	if err != nil {
		return nil, err
	}
	topic := route.Topic
	offsets, err := c.seek(ctx, topic.Name, key, position.Position{})
	if err != nil {
		return nil, err
	}
	d := &brokerapi.PartitionDescription{
		ID: key.Partition, Owner: route.Owners[key.Partition].Address, Removed: key.Partition >= topic.Settings.Partitions,
		StartOffset: offsets.StartOffset, EndOffset: offsets.EndOffset, Error: offsets.Error, Gaps: c.gaps(ctx, key),
	}
	reply := new(partitionReply)
	for _, g := range slices.Backward(d.Gaps[max(0, len(d.Gaps)-pageSize):]) {
		reply.Gaps = append(reply.Gaps, newGapRow(g))
	}
	c.mirror.View(func(s *meta.State) {
		if p := s.Partition(key); p != nil && d.Error != nil {
			d.StartOffset, d.EndOffset = p.StartOffset, max(p.StartOffset, p.NextOffset)
		}
		reply.Partition = newPartitionRow(s, topic, d)
		chain := s.Chain(key)
		slices.Reverse(chain)
		reply.Ledgers = pageOf(r, chain, pageSize, func(l *metaapi.Ledger) ledgerRow {
			return newLedgerRow(s, l, topic.Settings.Replicas)
		})
	})
	return reply, nil
}

// locate finds the partition that a request names, if the caller has a right on its topic.
func (c *Console) locate(ctx context.Context, r *http.Request) (_ *brokerapi.Route, key meta.PartitionKey, _ error) {
	route, err := c.guard.Route(ctx, r.PathValue("topic"), 0)
	if err != nil {
		return nil, key, err
	}
	id, err := strconv.Atoi(r.PathValue("partition"))
	if err != nil || id < 0 || id >= len(route.Owners) {
		return nil, key, fault.New(fault.Invalid, "topic %q has partitions 0 to %d", route.Topic.Name, len(route.Owners)-1)
	}
	return route, meta.PartitionKey{Topic: route.Topic.ID, Partition: int32(id)}, nil
}

// seek returns a partition's start and end, and the offset of a position if that is a time.
func (c *Console) seek(
	ctx context.Context, topic string, key meta.PartitionKey, at position.Position,
) (*brokerapi.Offsets, error) {
	ctx, cancel := context.WithTimeout(ctx, ownerTimeout)
	defer cancel()
	query := &brokerapi.SeekQuery{Topic: topic, TopicID: key.Topic, Partition: key.Partition}
	if at.Kind == position.AtTime {
		query.Time = new(at.Time.UnixMilli())
	}
	found, err := c.guard.Seek(ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{query}})
	if err != nil {
		return nil, err
	}
	return found[0], nil
}

// gaps returns all of a partition's gaps. It does not wait long for the bookies that could narrow them.
func (c *Console) gaps(ctx context.Context, key meta.PartitionKey) []*brokerapi.Gap {
	ctx, cancel := context.WithTimeout(ctx, ownerTimeout)
	defer cancel()
	return c.findGaps(ctx, key, 0, math.MaxInt64)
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
	row.Unwritable = !p.Removed && countHealthy(row.WriteSet) < t.Settings.Quorum
	return row
}

type ledgerRow struct {
	ID     int64     `json:"id,string"`
	State  string    `json:"state"`
	Copies []copyRow `json:"copies"`
	// Short is true if the ledger has fewer healthy copies than its topic has replicas.
	Short bool `json:"short"`
	// Lossy is true if some of its entries are lost, or may be.
	Lossy  bool       `json:"lossy"`
	Extent *extentRow `json:"extent,omitempty"`
}

type extentRow struct {
	First    int64 `json:"first,string"`
	Next     int64 `json:"next,string"`
	Bytes    int64 `json:"bytes"`
	LastTime int64 `json:"last_time"`
}

type copyRow struct {
	Address string `json:"address"`
	// Fault is empty for a healthy copy.
	Fault string `json:"fault,omitempty"`
}

func newLedgerRow(s *meta.State, l *metaapi.Ledger, replicas int32) ledgerRow {
	row := ledgerRow{ID: l.ID, State: l.State.String(), Copies: []copyRow{}, Lossy: len(l.Lost) > 0}
	e := l.Extent
	if e == nil {
		for _, m := range l.WriteSet {
			n := s.Node(m.Bookie)
			row.Copies = append(row.Copies, newCopyRow(n, n != nil && n.Run == m.Run))
		}
	} else {
		row.Extent = &extentRow{e.FirstOffset, e.EndOffset, e.Bytes, e.LastTime}
		row.Lossy = row.Lossy || e.Doubtful
		for _, held := range l.Copies {
			row.Copies = append(row.Copies, newCopyRow(s.Node(held.Bookie), held.Whole))
		}
	}
	slices.SortFunc(row.Copies, func(a, b copyRow) int { return cmp.Compare(a.Address, b.Address) })
	// A ledger that is empty, or wholly lost, has nothing to copy.
	empty := e != nil && (e.Length == 0 || len(l.Lost) == 1 && l.Lost[0].Limit-l.Lost[0].First == e.Length)
	row.Short = !empty && countHealthy(row.Copies) < replicas
	return row
}

func newCopyRow(bookie *metaapi.Node, whole bool) copyRow {
	switch {
	case bookie == nil:
		return copyRow{Fault: "forgotten"}
	case !bookie.Live:
		return copyRow{bookie.Address, "down"}
	case !whole:
		return copyRow{bookie.Address, "partial"}
	}
	return copyRow{Address: bookie.Address}
}

func countHealthy(copies []copyRow) (count int32) {
	for _, c := range copies {
		if c.Fault == "" {
			count++
		}
	}
	return count
}
