package api

import (
	"cmp"
	"context"
	"sync"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// CreateTopic makes a topic, and gives its partitions a moment to open.
func (h *Handler) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if request == nil {
		return nil, errNoRequest()
	}
	topic := h.topicFrom(request)
	if err := cmp.Or(checkRetention(request.Settings), checkTopic(topic)); err != nil {
		return nil, err
	}
	h.await(ctx, func(s *meta.State) bool { return len(s.Nodes(metaapi.Role_BOOKIE)) >= int(topic.Replicas) })
	id, err := h.command(ctx, &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}})
	if err != nil {
		return nil, err
	}
	created, opened := topic, int32(0)
	h.await(ctx, func(s *meta.State) bool {
		created = cmp.Or(s.Topic(id), created)
		for ; opened < topic.Partitions; opened++ {
			if p := s.Partition(meta.PartitionKey{Topic: id, Partition: opened}); p != nil && p.LastLedger == 0 {
				return false
			}
		}
		return true
	})
	return publicTopic(created), nil
}

// AlterTopic changes a topic's settings.
func (h *Handler) AlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if request == nil || request.Settings == nil {
		return nil, errNoRequest()
	}
	locator := locator{Handler: h}
	locator.fresh(ctx)
	topic, err := locator.topic(ctx, request.Topic, request.TopicID)
	if err != nil {
		return nil, err
	}
	alter, err := alteration(topic, request.Settings)
	if err != nil {
		return nil, err
	}
	if _, err := h.command(ctx, &metaapi.Command{AlterTopic: alter}); err != nil {
		return nil, err
	}
	h.spread(ctx, topic.Name)
	if topic, err = locator.topic(ctx, topic.Name, topic.ID); err != nil {
		return nil, err
	}
	return publicTopic(topic), nil
}

// DeleteTopic deletes a topic and its messages.
func (h *Handler) DeleteTopic(ctx context.Context, name string, id int64) error {
	locator := locator{Handler: h}
	if !locator.fresh(ctx) {
		return errNoMetastore()
	}
	if _, deleted := locator.lookUp(name, id); deleted {
		return nil
	}
	topic, err := locator.topic(ctx, name, id)
	if err == nil {
		_, err = h.command(ctx, &metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic.ID}})
	}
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
