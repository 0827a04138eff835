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
	"github.com/quire-mq/quire/internal/xslices"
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
	// CompactIntervalMs is 0 unless the topic is compacted.
	CompactIntervalMs int64 `json:"compact_interval_ms"`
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
		RetentionMs: s.RetentionMs, RetentionBytes: s.RetentionBytes, CompactIntervalMs: s.CompactIntervalMs,
		Buffered: s.Durability == brokerapi.Durability_BUFFERED,
	}
}

func (c *Console) topics(ctx context.Context, r *http.Request) (*namePage[*topicRow], error) {
	reply, err := namePageOf(ctx, r, c.guard.ListTopics, func(*brokerapi.Topic) []string { return nil }, newTopicRow)
	if err != nil {
		return nil, err
	}
	cost := func(row *topicRow) int { return c.countPartitions(row.Name) }
	measureWithin(topicsBudget, reply.Rows, cost, func(row *topicRow) {
		if d, err := c.guard.DescribeTopic(ctx, row.Name); err != nil {
			row.Error = messageOf(err)
		} else {
			row.Summary = summariseTopic(d.Topic.ID, c.partitionRows(d.Topic, d.Partitions...))
		}
	})
	return reply, nil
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
	partitions := c.partitionRows(d.Topic, d.Partitions...)
	topic := newTopicRow(d.Topic)
	topic.Summary = summariseTopic(d.Topic.ID, partitions)

	wanted, troubled := filterOf(r), troubledOnly(r)
	partitions = slices.DeleteFunc(partitions, func(p partitionRow) bool {
		texts := append(xslices.Map(p.WriteSet, func(b copyRow) string { return b.Address }), p.Owner)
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
	// OpenTransaction is set while one holds the partition's readers up.
	OpenTransaction *transactionRow `json:"open_transaction,omitempty"`
}

type transactionRow struct {
	ID        string `json:"id"`
	First     int64  `json:"first,string"`
	AgeMs     int64  `json:"age_ms"`
	TimeoutMs int32  `json:"timeout_ms"`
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
		OpenTransaction: offsets.OpenTransaction,
	}
	reply := new(partitionReply)
	for _, g := range slices.Backward(d.Gaps[max(0, len(d.Gaps)-pageSize):]) {
		reply.Gaps = append(reply.Gaps, newGapRow(g))
	}
	c.mirror.View(func(s *meta.State) {
		if p := s.Partition(key); p != nil && d.Error != nil {
			d.StartOffset, d.EndOffset = p.StartOffset, max(p.StartOffset, p.NextOffset)
		}
		length := s.ChainLength(key)
		reply.Ledgers = pageOfIndexes(r, length, pageSize, func(i int) ledgerRow {
			return newLedgerRow(s, s.LedgerAt(key, length-1-i), topic.Settings.Replicas)
		})
	})
	reply.Partition = c.partitionRows(topic, d)[0]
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

// partitionRows views each partition separately, so that a wide topic does not keep the mirror from its updates.
func (c *Console) partitionRows(t *brokerapi.Topic, partitions ...*brokerapi.PartitionDescription) []partitionRow {
	short := make([]int, len(partitions))
	indexes := make(map[meta.PartitionKey]int, len(partitions))
	for i, p := range partitions {
		indexes[meta.PartitionKey{Topic: t.ID, Partition: p.ID}] = i
	}
	c.mirror.View(func(s *meta.State) { countShortLedgers(s, t.Settings.Replicas, indexes, short) })
	rows := make([]partitionRow, len(partitions))
	for i, p := range partitions {
		c.mirror.View(func(s *meta.State) { rows[i] = newPartitionRow(s, t, p) })
		rows[i].ShortLedgers = short[i]
	}
	return rows
}

// countShortLedgers counts each partition's ledgers that lack a healthy copy, at the partition's index in counts. Being
// short depends only on a ledger's placement, so no chain is read.
func countShortLedgers(s *meta.State, replicas int32, indexes map[meta.PartitionKey]int, counts []int) {
	for placement := range s.Placements() {
		switch {
		case !newLedgerRow(s, placement.Example, replicas).Short:
		case len(indexes) <= len(placement.Partitions):
			for key, i := range indexes {
				counts[i] += int(placement.Partitions[key])
			}
		default:
			for key, ledgers := range placement.Partitions {
				if i, wanted := indexes[key]; wanted {
					counts[i] += int(ledgers)
				}
			}
		}
	}
}

func newPartitionRow(s *meta.State, t *brokerapi.Topic, p *brokerapi.PartitionDescription) partitionRow {
	row := partitionRow{
		ID: p.ID, Owner: p.Owner, Start: p.StartOffset, End: p.EndOffset, Messages: p.EndOffset - p.StartOffset,
		Removed: p.Removed, Gaps: len(p.Gaps),
	}
	if p.Error != nil {
		row.Error = p.Error.Message
	}
	if open := p.OpenTransaction; open != nil {
		row.OpenTransaction = &transactionRow{open.ID, open.FirstOffset, open.AgeMs, open.TimeoutMs}
	}
	for _, g := range p.Gaps {
		row.Messages -= max(0, min(g.NextOffset, row.End)-max(g.FirstOffset, row.Start))
	}
	key := meta.PartitionKey{Topic: t.ID, Partition: p.ID}
	for l := range s.ClosedPrefix(key) {
		if !l.Rewritten {
			break
		}
		// A ledger that is partly below the start is about to be trimmed or rewritten.
		row.Messages -= min(l.Extent.Removed, max(l.Extent.EndOffset-row.Start, 0), row.Messages)
	}
	for _, l := range s.Unclosed(key) {
		if l.State == metaapi.LedgerState_OPEN {
			row.WriteSet = newLedgerRow(s, l, t.Settings.Replicas).Copies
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
