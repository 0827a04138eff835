package api

import (
	"cmp"
	"context"
	"sync"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// CreateTopic makes a topic, and gives its partitions a moment to open.
func (h *Handler) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if request == nil {
		return nil, errNoRequest()
	}
	topic := h.topicFrom(request)
	if err := cmp.Or(checkRetention(request.Settings), checkDurability(request.Settings, topic.Buffered), checkTopic(topic)); err != nil {
		return nil, err
	}
	h.await(ctx, func(s *meta.State) bool { return len(s.Nodes(metaapi.Role_BOOKIE)) >= int(topic.Replicas) })
	locator := locator{Handler: h}
	receipt, err := locator.change(ctx, topicSubject(topic.Name), func() (*metaapi.Command, *fault.Error) {
		return &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}}, nil
	})
	if err != nil {
		return nil, err
	}
	topic = h.topicAfter(receipt, topic)
	h.awaitPartitions(ctx, topic, func(p *metaapi.Partition) bool { return p.LastLedger != 0 })
	return publicTopic(topic), nil
}

// AlterTopic changes a topic's settings.
func (h *Handler) AlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if request == nil || request.Settings == nil {
		return nil, errNoRequest()
	}
	locator := locator{Handler: h}
	var topic *metaapi.Topic
	receipt, err := locator.change(ctx, topicSubject(request.Topic, "settings"), func() (*metaapi.Command, *fault.Error) {
		var err *fault.Error
		if topic, err = locator.topic(ctx, request.Topic, request.TopicID); err != nil {
			return nil, err
		}
		alter, err := alteration(topic, request.Settings)
		return &metaapi.Command{AlterTopic: alter}, err
	})
	if err != nil {
		return nil, err
	}
	h.spread(ctx, request.Topic)
	return publicTopic(h.topicAfter(receipt, topic)), nil
}

// topicAfter returns a topic as a call left it. At format 1 no receipt has it, so it is read
// afresh by the id that the command gave or named, and may have been deleted since.
func (h *Handler) topicAfter(receipt *metaapi.Receipt, before *metaapi.Topic) (topic *metaapi.Topic) {
	if receipt.Topic != nil {
		return receipt.Topic
	}
	h.Mirror.View(func(s *meta.State) { topic = s.Topic(cmp.Or(receipt.Value, before.ID)) })
	return cmp.Or(topic, before)
}

// ResizeTopic starts a new layout, and waits until every partition has been cut.
func (h *Handler) ResizeTopic(ctx context.Context, name string, id int64, partitions int32) (*brokerapi.Topic, error) {
	if err := checkRange("partitions", partitions, limits.Partitions, "the limit"); err != nil {
		return nil, err
	}
	locator := locator{Handler: h}
	var topic *metaapi.Topic
	receipt, err := locator.change(ctx, topicSubject(name, "partitions"), func() (*metaapi.Command, *fault.Error) {
		var err *fault.Error
		if topic, err = locator.topic(ctx, name, id); err != nil {
			return nil, err
		}
		resize := &metaapi.Resize{Topic: topic.ID, Layout: topic.Layout, Partitions: partitions}
		return &metaapi.Command{Resize: resize}, nil
	})
	if err != nil {
		return nil, err
	}
	topic = h.topicAfter(receipt, topic)
	if !h.awaitPartitions(ctx, topic, func(p *metaapi.Partition) bool { return p.Layout >= topic.Layout }) {
		return nil, fault.Unknown(fault.New(fault.Unavailable, "topic %q is being resized, and some of its partitions have yet to change over", name))
	}
	h.spread(ctx, name)
	return publicTopic(topic), nil
}

// awaitPartitions gives each of a topic's partitions a moment to become ready,
// for good, and reports whether all did.
func (h *Handler) awaitPartitions(ctx context.Context, topic *metaapi.Topic, ready func(*metaapi.Partition) bool) bool {
	next := int32(0)
	h.await(ctx, func(s *meta.State) bool {
		for ; next < topic.Width; next++ {
			if p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: next}); p != nil && !ready(p) {
				return false
			}
		}
		return true
	})
	return next == topic.Width
}

// DeleteTopic deletes a topic and its messages.
func (h *Handler) DeleteTopic(ctx context.Context, name string, id int64) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, topicSubject(name), func() (*metaapi.Command, *fault.Error) {
		if _, deleted := locator.lookUp(name, id); deleted {
			return nil, nil
		}
		topic, err := locator.topic(ctx, name, id)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic.ID}}, nil
	})
	if err != nil {
		return err
	}
	h.spread(ctx, name)
	return nil
}

// spread has the brokers catch up with a change to a topic, so that it is in
// force everywhere when the operator's call returns. One that is slow to answer
// learns of it a little later.
func (h *Handler) spread(ctx context.Context, topic string) {
	ctx, cancel := context.WithTimeout(ctx, syncTime)
	defer cancel()
	var brokers []string
	h.Mirror.View(func(s *meta.State) { brokers = liveBrokers(s) })
	var calls sync.WaitGroup
	for _, addr := range brokers {
		// Routing by name alone makes a consistent reading.
		calls.Go(func() { _, _ = h.peer(addr).Route(ctx, topic, 0) })
	}
	calls.Wait()
}

// ListTopics lists the topics, as last known if the metastore is down.
func (h *Handler) ListTopics(ctx context.Context) ([]*brokerapi.Topic, error) {
	h.sync(ctx)
	topics, known := []*brokerapi.Topic{}, false
	h.Mirror.View(func(s *meta.State) {
		known = s.Version() > 0
		for _, t := range s.Topics() {
			topics = append(topics, publicTopic(t))
		}
	})
	if !known {
		return nil, errNoMetastore()
	}
	return topics, nil
}
