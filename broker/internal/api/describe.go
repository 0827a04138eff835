package api

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Route says who owns each of a topic's partitions.
func (h *Handler) Route(ctx context.Context, name string, id int64) (*brokerapi.Route, error) {
	locator := locator{Handler: h}
	if id == 0 {
		// The client is about to pin the id, so it must not be a deleted namesake's.
		locator.fresh(ctx)
	}
	topic, err := locator.topic(ctx, name, id)
	if err != nil {
		return nil, err
	}
	route := &brokerapi.Route{Topic: publicTopic(topic), OutOfTouch: !h.Mirror.Connected()}
	h.Mirror.View(func(s *meta.State) {
		for i := range topic.Width {
			owner := new(brokerapi.Owner)
			if p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: i}); p != nil {
				owner.Address, owner.Epoch = ownerAddress(s, p), p.Epoch
			}
			route.Owners = append(route.Owners, owner)
		}
		route.Brokers = liveBrokers(s)
	})
	return route, nil
}

func liveBrokers(s *meta.State) (addrs []string) {
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if n.Live && !n.Leaving {
			addrs = append(addrs, n.Address)
		}
	}
	return addrs
}

// DescribeTopic asks each partition's owner for its offsets. It fences nothing,
// so it cannot disturb a writer.
func (h *Handler) DescribeTopic(ctx context.Context, name string) (*brokerapi.TopicDescription, error) {
	locator := locator{Handler: h}
	locator.fresh(ctx)
	topic, err := locator.topic(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	queries := make([]*brokerapi.SeekQuery, topic.Width)
	for i := range queries {
		queries[i] = &brokerapi.SeekQuery{Topic: name, TopicID: topic.ID, Partition: int32(i)}
	}
	offsets := h.seekPatiently(ctx, queries, settleTime)

	description := &brokerapi.TopicDescription{Topic: publicTopic(topic)}
	h.Mirror.View(func(s *meta.State) {
		description.Holds = h.holdsOf(s, topic.ID)
		description.Unwritable = unwritable(s.Shortage(topic.Quorum), offsets[:topic.Partitions])
		for i, o := range offsets {
			d := &brokerapi.PartitionDescription{ID: int32(i), StartOffset: o.StartOffset, EndOffset: o.EndOffset, Error: o.Error}
			if p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: d.ID}); p != nil {
				if d.Removed = meta.Removed(topic, p); meta.Gone(topic, p) {
					continue
				}
				d.Owner, d.Bookies = ownerAddress(s, p), writtenTo(s, s.Ledger(p.LastLedger))
				if o.Error != nil {
					d.StartOffset, d.EndOffset = p.StartOffset, max(p.StartOffset, p.NextOffset)
				}
			}
			description.Partitions = append(description.Partitions, d)
		}
	})
	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for _, d := range description.Partitions {
		d.Gaps = h.Partitions.Gaps(ctx, meta.PartitionKey{Topic: topic.ID, Partition: d.ID}, 0, math.MaxInt64)
	}
	return description, nil
}

// unwritable says which partitions cannot be written and why, given their owners' answers.
func unwritable(shortage string, answers []*brokerapi.Offsets) string {
	if shortage != "" {
		return "no partition can take writes: " + shortage
	}
	count, first := 0, ""
	for _, o := range answers {
		why := o.Stall
		if why == "" && o.Error != nil {
			why = o.Error.Message
		}
		if why != "" {
			count, first = count+1, cmp.Or(first, why)
		}
	}
	if count == 0 {
		return ""
	}
	return fmt.Sprintf("%d of %d partitions cannot take writes: %s", count, len(answers), first)
}

func writtenTo(s *meta.State, l *metaapi.Ledger) (addrs []string) {
	if l == nil || l.State != metaapi.LedgerState_OPEN {
		return nil
	}
	for _, member := range l.WriteSet {
		if n := s.Node(member.Bookie); n != nil {
			addrs = append(addrs, n.Address)
		}
	}
	return addrs
}
